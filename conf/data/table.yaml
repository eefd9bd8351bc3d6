_target_: trainer.readers.TableReader
