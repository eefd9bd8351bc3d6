_target_: trainer.readers.Synthetic
train: train
test: test
