_target_: trainer.readers.MatrixReader
