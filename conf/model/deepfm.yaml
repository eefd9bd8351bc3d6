_target_: trainer.models.DeepFM
factors: 16
hidden: [256, 256]
dropout: 0.3
