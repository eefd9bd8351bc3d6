# @package _global_
# Ordering web pages for a query, from 46 features and grades of 0 to 2.
defaults:
  - override /data: libsvm
  - override /task: ranking

data:
  train: ${data_dir}/mq2008/train.txt
  test: ${data_dir}/mq2008/test.txt
  batch_size: 16
  val_fraction: 0.3
optimizer:
  lr: 0.03
