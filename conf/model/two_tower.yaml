_target_: trainer.models.TwoTower
