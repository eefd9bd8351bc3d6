_target_: trainer.models.Linear
