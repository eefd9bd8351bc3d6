_target_: trainer.tasks.Regression
