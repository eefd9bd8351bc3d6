_target_: trainer.reporting.MLflow
