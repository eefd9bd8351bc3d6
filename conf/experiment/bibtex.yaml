# @package _global_
# 159 tags for bibliography entries, in the extreme-classification format.
defaults:
  - override /data: libsvm
  - override /task: multilabel
  - override /model: mlp
  - override /optimizer: adam

data:
  train: ${data_dir}/bibtex/train.txt.gz
  test: ${data_dir}/bibtex/test.txt.gz
  batch_size: 128
model:
  hidden: [1024]
  dropout: 0.8
optimizer:
  lr: 0.003
trainer:
  max_epochs: 60
  patience: 10
  monitor: precision_at_3 # Steadier than precision at 1 on 488 validation rows.
