_target_: trainer.models.DCN
