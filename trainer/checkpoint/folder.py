"""The checkpoints of a run: `last.pt`, the one before it, and the best."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint import sealed
from trainer.checkpoint.storage import pack, read_on_host
from trainer.errors import CheckpointError

log = logging.getLogger("trainer")


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "checkpoints"
        self.last = self.folder / "last.pt"
        self.previous = self.folder / "previous.pt"
        self.best = self.folder / "best.pt"
        self._last_is_damaged = False

    @classmethod
    def around(cls, path: Path) -> "Checkpoints | None":
        """The run that `path` is, or whose checkpoint or checkpoint folder it is."""
        if not path.exists():
            raise CheckpointError(f"{path} does not exist; give a run's folder or a checkpoint")
        folder = path if path.is_dir() else path.parent
        if folder.resolve().name == "checkpoints":
            return cls(folder.resolve().parent)
        return cls(path) if path.is_dir() else None

    def holds(self, path: Path) -> bool:
        """Whether `path` is this run's folder, or one of its checkpoints."""
        run = self.around(path)
        return run is not None and run.run.resolve() == self.run.resolve()

    def can_resume(self) -> bool:
        return self.last.exists() or self.previous.exists()

    def require_unused(self) -> None:
        if self.can_resume() or self.best.exists():
            raise CheckpointError(
                f"{self.run} holds another run's checkpoints. Continue that run with resume=auto, "
                "or choose another folder."
            )

    def clear_partial_files(self) -> None:
        for leftover in self.folder.glob(f".*{sealed.PARTIAL}"):
            leftover.unlink()

    def save(self, content: Mapping[str, Any], is_best: bool = False) -> None:
        packed = pack(content)
        if is_best:  # First, so that last.pt never tells of a best.pt that is not there.
            sealed.write(packed, self.best)
        sealed.write(packed, self.last, before_replace=self._keep_previous)

    def _keep_previous(self) -> None:
        if self.last.exists() and not self._last_is_damaged:
            self.last.replace(self.previous)
        self._last_is_damaged = False

    def adopt_best(self, source: Path) -> None:
        sealed.write(sealed.read(source), self.best)

    def newest(self) -> dict[str, Any]:
        if not self.can_resume():
            raise CheckpointError(f"{self.run} has no checkpoints/last.pt; start the run afresh")
        try:
            return read_on_host(self.last)[0]
        except CheckpointError as error:
            is_lost = isinstance(error, sealed.DamagedError) or not self.last.exists()
            if not (is_lost and self.previous.exists()):
                raise
            content = read_on_host(self.previous)[0]
            self._last_is_damaged = True
            state = "damaged" if self.last.exists() else "missing"
            log.warning(f"{self.last} is {state}; using {self.previous} instead.")
            return content


def read_newest(path: Path) -> dict[str, Any]:
    """The file at `path`, or a run folder's newest whole checkpoint, on the CPU."""
    run = Checkpoints.around(path)
    return run.newest() if run and path.is_dir() else read_on_host(path)[0]


def best_file(path: Path) -> Path:
    """The file at `path`, or a run folder's `best.pt`."""
    run = Checkpoints.around(path)
    if run is None or not path.is_dir():
        return path
    if not run.best.exists():
        raise CheckpointError(
            f"{path} has no checkpoints/best.pt; let the run reach an evaluation, or name a file"
        )
    return run.best
