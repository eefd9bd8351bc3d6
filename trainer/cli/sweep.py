"""Hydra's callback for the end of a sweep. Every command loads it, so it imports little."""

from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig


class Summary(Callback):
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from trainer.cli.sweep_table import summarise

        summarise(Path(config.hydra.sweep.dir))
