# @package _global_
# Films for each user, from a log with the columns user and item.
defaults:
  - override /data: table
  - override /task: retrieval
  - override /model: two_tower

data:
  train: ${data_dir}/movielens/train.csv
  test: ${data_dir}/movielens/test.csv
  label: item
  roles: {user: id}
  batch_size: 4096
  val_fraction: 0 # The settings were chosen on each user's latest training rows.
task:
  negatives: 2048 # There are fewer films, so this is the full softmax.
optimizer:
  lr: 0.2
model:
  width: 256
trainer:
  max_epochs: 6
