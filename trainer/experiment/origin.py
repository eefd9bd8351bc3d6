"""The checkpoint that a run starts from, without its weights."""

from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoint.folder import Checkpoints, best_file, read_newest, read_summary
from trainer.experiment.schema import Config


class Origin(NamedTuple):
    summary: dict[str, Any]
    is_resumed: bool  # If not, the run takes only the weights and what gives them their meaning.


def find_origin(config: Config, folder: Path) -> Origin | None:
    if config.resume not in (None, "auto"):
        return Origin(read_newest(Path(str(config.resume)), read_summary), is_resumed=True)
    if config.resume == "auto" and Checkpoints(folder).can_resume():
        return Origin(read_newest(folder, read_summary), is_resumed=True)
    if config.checkpoint is not None:
        return Origin(read_summary(best_file(Path(config.checkpoint))), is_resumed=False)
    return None
