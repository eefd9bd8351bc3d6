_target_: trainer.readers.TorchData
