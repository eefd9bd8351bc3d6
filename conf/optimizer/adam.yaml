_target_: trainer.optim.Adam
lr: 0.001
