_target_: trainer.models.FactorizationMachine
factors: 8
