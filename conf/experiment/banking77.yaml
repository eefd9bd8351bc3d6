# @package _global_
# 77 intents of short banking questions, from the raw CSV files.
defaults:
  - override /data: table

data:
  train: ${data_dir}/banking77/train.csv
  test: ${data_dir}/banking77/test.csv
  label: category
  val_split: random # The settings were chosen on this split.
  text: [text]
  ngrams: 2
  char_ngrams: [2, 5]
  min_count: 2
optimizer:
  lr: 0.3
  initial_accumulator_value: 0.00001 # Or a term seen once would take a full-sized step.
