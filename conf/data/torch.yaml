_target_: trainer.readers.torch_data.TorchData
num_workers: 0
collate_fn: null
