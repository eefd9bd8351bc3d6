_target_: trainer.tasks.Retrieval
seed: ${seed}
