# @package _global_
# Documents with some 100,000 labels, in the extreme-classification format.
defaults:
  - override /data: libsvm
  - override /task: retrieval
  - override /model: two_tower

data:
  train: ${data_dir}/many_labels/train.txt
  test: ${data_dir}/many_labels/test.txt
  batch_size: 1024
  val_fraction: 0 # A rare label needs all its rows. The settings were chosen on further ones.
task:
  negatives: 4096
model:
  width: 256
  scale: 20
trainer:
  max_epochs: 2
