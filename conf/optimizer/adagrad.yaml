_target_: trainer.optim.Adagrad
