"""From a config to a finished run, and from a checkpoint to a model."""

from trainer.experiment.trained import TrainedModel, load_model

__all__ = ["TrainedModel", "load_model"]
