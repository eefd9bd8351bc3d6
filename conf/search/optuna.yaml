# @package _global_
# Needs the optuna extra. A range or a value on the command line replaces the range here.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0
      n_startup_trials: 5
    params:
      ++optimizer.lr: tag(log, interval(0.0001, 1))
