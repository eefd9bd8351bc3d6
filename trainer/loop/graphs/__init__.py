"""`trainer.cuda_graph`: a step that is captured once, and then replayed with new inputs."""

from trainer.loop.graphs.step import StepGraph

__all__ = ["StepGraph"]
