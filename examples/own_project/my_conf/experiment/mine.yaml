# @package _global_
defaults:
  - override /optimizer: adam

model:
  _target_: my_code.GatedNet
  width: 32
task:
  _target_: my_code.HingeTask
  metrics:
    agreement:
      _target_: my_code.SignAgreement
callbacks:
  good_enough:
    _target_: my_code.StopWhenGood
    goal: 0.88
optimizer:
  lr: 0.005
trainer:
  monitor: agreement
