# @package _global_
# Census income, from the raw files. They have no header.
defaults:
  - override /data: table
  - override /model: mlp

data:
  train: ${data_dir}/adult/adult.data
  test: ${data_dir}/adult/adult.test.csv
  label: income
  columns:
    [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship,
     race, sex, capital_gain, capital_loss, hours_per_week, native_country, income]
optimizer:
  lr: 0.03
