_target_: trainer.reporting.TensorBoard
every: 50
