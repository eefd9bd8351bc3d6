_target_: trainer.tasks.Multilabel
