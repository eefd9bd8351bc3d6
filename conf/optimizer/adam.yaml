_target_: trainer.optim.Adam
