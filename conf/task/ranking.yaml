_target_: trainer.tasks.Ranking
loss: listwise
k: 10
