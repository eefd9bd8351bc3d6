_target_: trainer.tasks.Retrieval
