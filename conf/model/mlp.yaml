_target_: trainer.models.MLP
hidden: [64]
dropout: 0.0
