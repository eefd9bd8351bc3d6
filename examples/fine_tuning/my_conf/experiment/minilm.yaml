# @package _global_
defaults:
  - override /data: torch
  - override /task: model_loss
  - override /optimizer: adam

model:
  _target_: texts.classifier
  name: sentence-transformers/all-MiniLM-L6-v2
task: {classifier: true}

data:
  train: {_target_: texts.Texts, path: train.csv, classes: [ham, spam]}
  test: {_target_: texts.Texts, path: test.csv, classes: "${data.train.classes}"}
  collate_fn: {_target_: texts.Tokenise, name: "${model.name}"}
  batch_size: 32

optimizer: {lr: 0.002}
trainer:
  max_epochs: 3
  save_frozen_once: true
