defaults:
  - _self_
  - data: synthetic
  - task: classification
  - model: linear
  - optimizer: adagrad
  - scheduler: null
  - logger: null
  - experiment: null
  - search: null
  - cluster: null
  - override hydra/job_logging: none

mode: train
device_ids: null
strategy: dp
shard: null
shard_blocks: null
processes: null
simulate: false
seed: 0
checkpoint: null
resume: null
data_dir: data
allow: []
top_labels: null

data:
  train: null
  val: null
  test: null
  batch_size: 256
  shuffle: true
  drop_last: false
  layout: csr
  resident: null
  val_fraction: 0.1
  val_split: stratified
  refit: false
  grow: false
  rules: 2

trainer:
  max_epochs: null
  max_steps: null
  accumulate: 1
  clip_norm: null
  precision: fp32
  checkpoint_every: null
  eval_every: null
  monitor: loss
  direction: null
  patience: 5
  compile: false
  backend: auto
  collective_timeout: null
  shutdown_timeout: null
  max_time: null
  limit_batches: null
  sanity_batches: 2
  keep_best: 1
  save_frozen_once: false
  ema_decay: null
  deterministic: false

param_groups: []
optimizers: {}
callbacks: {}

hydra:
  run:
    dir: runs/${oc.env:TRAINER_RUN_NAME,run}
  sweep:
    dir: runs/${oc.env:TRAINER_RUN_NAME,sweep}
  # Hydra would write its copy of the config before a folder in use could be refused.
  output_subdir: null
  callbacks:
    summary:
      _target_: trainer.cli.sweep.Summary
  help:
    template: |
      placed-trainer: train PyTorch models on the devices you name.

      Usage: python -m trainer [key=value ...] [-m] [--config-dir DIR] [--cfg job]

        python -m trainer                                  built-in synthetic data
        python -m trainer data=libsvm data.train=FILE data.test=FILE model=mlp
        python -m trainer data=table data.train=FILE.csv data.label=COLUMN
        python -m trainer '+device_ids=[1,0]'              model on cuda:1, a replica on cuda:0
        python -m trainer '+device_ids=[1,0]' simulate=true    the same, without the GPUs
        python -m trainer model._target_=my_models.Net     my_models.py in this folder
        python -m trainer resume=RUN_DIR                   continue exactly
        python -m trainer mode=evaluate checkpoint=RUN_DIR data.test=FILE
        python -m trainer mode=predict checkpoint=RUN_DIR data.test=FILE
        python -m trainer mode=inspect checkpoint=RUN_DIR
        python -m trainer -m optimizer.lr=0.01,0.1         a sweep

      Choices (group=choice):
      $APP_CONFIG_GROUPS
      Keys and their present values (docs/config.md explains each):
      $CONFIG
      Runs are written under runs/, or to hydra.run.dir=DIR. --hydra-help lists Hydra's own flags.
