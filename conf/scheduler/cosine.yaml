_target_: trainer.optim.WarmupCosine
warmup_steps: 0
