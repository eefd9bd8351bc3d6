_target_: trainer.models.DeepFM
