"""Callbacks that show a run: on the console, in CSV, in TensorBoard and as a picture."""

from trainer.reporting.console import Console
from trainer.reporting.files import History, TensorBoard
from trainer.reporting.plots import LearningCurves

__all__ = ["Console", "History", "LearningCurves", "TensorBoard"]
