_target_: trainer.reporting.TensorBoard
