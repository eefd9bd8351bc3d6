_target_: trainer.tasks.Ranking
