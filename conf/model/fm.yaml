_target_: trainer.models.FactorizationMachine
