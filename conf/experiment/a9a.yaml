# @package _global_
# Census income, as 123 binary features.
defaults:
  - override /data: libsvm
  - override /model: mlp

data:
  train: ${data_dir}/a9a/a9a
  test: ${data_dir}/a9a/a9a.t
  val_split: random # The settings were chosen on this split.
optimizer:
  weight_decay: 0.0001
  lr: 0.03
trainer:
  ema_decay: 0.99
