# @package _global_
# Census income, from files with no header. adult.test.csv is adult.test without its first line
# and without the full stop after each label.
defaults:
  - override /data: table
  - override /model: mlp

data:
  train: ${data_dir}/adult/adult.data
  test: ${data_dir}/adult/adult.test.csv
  label: income
  val_split: random # The settings were chosen on this split.
  columns:
    [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship,
     race, sex, capital_gain, capital_loss, hours_per_week, native_country, income]
optimizer:
  lr: 0.03
  weight_decay: 0.0003
trainer:
  ema_decay: 0.99
