_target_: trainer.tasks.Classification
