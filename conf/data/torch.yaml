_target_: trainer.readers.TorchData
num_workers: 0
collate_fn: null
