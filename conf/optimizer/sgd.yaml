_target_: trainer.optim.SGD
lr: 0.1
