# @package _global_
# Clicks on advertisements, from 13 counts and 26 categories.
defaults:
  - override /data: table

data:
  train: ${data_dir}/criteo_tiny/train.csv
  test: ${data_dir}/criteo_tiny/test.csv
  label: Label
  roles: {Id: ignore, "I*": log, "C*": categorical}
  keep: [Id]
  batch_size: 64
  val_fraction: 0 # There are few rows. The settings were chosen with 0.3 held out.
optimizer:
  lr: 0.03
  initial_accumulator_value: 0.01
trainer:
  max_epochs: 15
