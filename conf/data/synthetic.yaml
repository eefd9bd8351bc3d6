_target_: trainer.readers.Synthetic
train: train
test: test
rows: 8000
features: 1000
nonzeros: 20
classes: 2
