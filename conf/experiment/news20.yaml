# @package _global_
# Twenty newsgroups as word counts, trained on a sample of 2,000 rows.
defaults:
  - override /data: libsvm

data:
  train: ${data_dir}/news20/news20-multiclass.gz
  test: ${data_dir}/news20/news20.t.dat
  weighting: [tfidf]
  batch_size: 64
  val_fraction: 0 # The settings come from cross-validation, so every row can train.
optimizer:
  lr: 3.0
  initial_accumulator_value: 0.001 # Or a word seen once would take a full-sized step.
trainer:
  max_epochs: 30
