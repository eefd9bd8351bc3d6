_target_: trainer.models.FactorizationMachine
factors: 8
normalise: true
