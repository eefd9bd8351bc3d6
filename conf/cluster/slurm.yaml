# @package _global_
# Needs the slurm extra. Each job of the sweep is one Slurm task, which starts its own ranks.
defaults:
  - override /hydra/launcher: submitit_slurm

resume: auto # A requeued job continues.

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 240
    cpus_per_task: 4
    gpus_per_node: 1
    mem_gb: 16
    max_num_timeout: 3
