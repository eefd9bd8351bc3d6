_target_: trainer.models.DCN
factors: 16
crosses: 2
hidden: [256, 256]
dropout: 0.3
