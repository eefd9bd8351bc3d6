# @package _global_
defaults:
  - override /data: torch
  - override /optimizer: adam

data:
  train: {_target_: gan.ring}
  val_fraction: 0 # No loss tells a GAN's best weights, so the last ones count.
  batch_size: 128
model: {_target_: gan.GAN}
task: {_target_: gan.Adversarial}

optimizer: {lr: 0.001, betas: [0.5, 0.999]}
optimizers:
  discriminator:
    optimizer: {_target_: trainer.optim.Adam, lr: 0.002, betas: [0.5, 0.999]}
  generator: {} # It takes the optimizer above.

trainer:
  max_epochs: 10
  ema_decay: 0.99
