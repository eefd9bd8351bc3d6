_target_: trainer.optim.SGD
