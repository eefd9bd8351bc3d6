_target_: trainer.reporting.MLflow
uri: null
experiment: placed-trainer
name: null
every: 50
