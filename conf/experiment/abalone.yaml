# @package _global_
# The age of a shellfish from eight measurements.
defaults:
  - override /data: libsvm
  - override /task: regression
  - override /model: mlp
  - override /optimizer: adam

data:
  train: ${data_dir}/abalone/train.libsvm
  test: ${data_dir}/abalone/test.libsvm
  batch_size: 64
model:
  hidden: [64, 64]
optimizer:
  lr: 0.01
trainer:
  max_epochs: 200
  patience: 20
  ema_decay: 0.9
