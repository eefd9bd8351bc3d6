# @package _global_
# 159 tags for bibliography entries, in the extreme-classification format.
defaults:
  - override /data: libsvm
  - override /task: multilabel
  - override /model: mlp
  - override /optimizer: adam
  - override /scheduler: cosine

data:
  train: ${data_dir}/bibtex/train.txt.gz
  test: ${data_dir}/bibtex/test.txt.gz
  batch_size: 128
  val_fraction: 0 # The settings come from cross-validation, so every row can train.
model:
  hidden: [1024]
  dropout: 0.8
optimizer:
  lr: 0.003
trainer:
  max_epochs: 30
  start_at_constant: false # Under so much dropout, it overfits sooner from there.
