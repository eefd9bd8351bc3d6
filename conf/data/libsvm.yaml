_target_: trainer.readers.LibsvmReader
