_target_: trainer.models.MLP
