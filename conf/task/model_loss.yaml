_target_: trainer.tasks.ModelLoss
