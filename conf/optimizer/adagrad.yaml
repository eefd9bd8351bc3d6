_target_: trainer.optim.Adagrad
lr: 0.1
