_target_: trainer.optim.WarmupCosine
