"""Where a run's checkpoints are kept. Only rank 0 touches the disk; the others hear from it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint.folder import Checkpoints, read_newest
from trainer.checkpoint.storage import read_on_host
from trainer.errors import CheckpointError
from trainer.parallel.strategies import Strategy
from trainer.placement import map_tensors
from trainer.placement.devices import CPU


class Store:
    """With no folder, it keeps only the best weights, in memory."""

    def __init__(self, strategy: Strategy, folder: Path | None, resume: str | None) -> None:
        self.strategy, self.resume = strategy, resume
        self.files = Checkpoints(folder) if folder is not None and strategy.rank == 0 else None
        self.is_on_disk = strategy.broadcast_object(self.files is not None)
        self._best: Any = None

    def read_resumed(self) -> dict[str, Any] | None:
        """The content to go on from; None for a new run."""
        content = self._from_rank_0(self._find)
        if content is not None and "progress" not in content:
            raise CheckpointError(f"{self.resume} was not saved by a run, so it cannot be resumed")
        return content

    def adopt_best(self) -> bool:
        """Fetch the best weights so far from the run being resumed. False if they are lost."""
        return self._from_rank_0(self._adopt_best)

    def write(self, content: Mapping[str, Any], is_best: bool) -> None:
        if self.files:
            self.files.save(content, is_best)
        elif is_best and self.strategy.rank == 0:
            self._best = map_tensors(lambda tensor: tensor.to(CPU, copy=True), content)

    def read_best(self, keys: list[str]) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            best = read_on_host(self.files.best)[0] if self.files else self._best
            return {key: best[key] for key in keys}

        return self._from_rank_0(read)

    def _find(self) -> dict[str, Any] | None:
        files, resume = self.files, self.resume
        if resume == "auto":
            if files is None:
                raise CheckpointError("resume='auto' needs a folder to look in; pass folder=")
            files.clear_partial_files()
            return files.newest() if files.can_resume() else None
        path = None if resume is None else Path(resume)
        if files is None:
            return None if path is None else read_newest(path)
        is_own = path is not None and files.holds(path)
        if not is_own:
            files.require_unused()
        files.clear_partial_files()
        if path is None:
            return None
        return files.newest() if is_own and path.is_dir() else read_newest(path)

    def _adopt_best(self) -> bool:
        source = self.files if self.resume == "auto" else Checkpoints.around(Path(str(self.resume)))
        if source is None or not source.best.exists():
            return False
        if self.files is None:
            self._best = read_on_host(source.best)[0]
        elif not self.files.holds(source.best):
            self.files.adopt_best(source.best)
        return True

    def _from_rank_0(self, read: Callable[[], Any]) -> Any:
        return self.strategy.broadcast_object(read() if self.strategy.rank == 0 else None)
