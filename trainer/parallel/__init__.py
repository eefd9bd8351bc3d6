"""Running one batch on several devices: threads in one process, or a process for each."""

from trainer.parallel.data_parallel import DataParallel, parallelize

__all__ = ["DataParallel", "parallelize"]
