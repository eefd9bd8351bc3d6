_target_: trainer.optim.auto
