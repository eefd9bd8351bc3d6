"""Where a run's checkpoints are kept. Only rank 0 touches the disk; the others hear from it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint.folder import Checkpoints, read_newest, read_summary
from trainer.checkpoint.storage import pack, read_on_host
from trainer.errors import CheckpointError
from trainer.loop.progress import Progress
from trainer.loop.state import lineage
from trainer.loop.state.snapshot import OWN_KEYS
from trainer.parallel.strategies import Strategy
from trainer.placement import map_tensors, tensors_in
from trainer.placement.devices import CPU


class Store:
    """With no folder, it keeps only the best weights, in memory."""

    def __init__(self, strategy: Strategy, folder: Path | None, resume: str | None) -> None:
        self.strategy, self.resume = strategy, resume
        self.files = Checkpoints(folder) if folder is not None and strategy.rank == 0 else None
        self.is_on_disk = strategy.broadcast_object(self.files is not None)
        self._best: Any = None
        self._is_in_place = False  # Whether what is resumed is this folder's own run.

    def read_resumed(self) -> dict[str, Any] | None:
        """The content to go on from; None for a new run."""
        content = self._from_rank_0(self._find)
        if content is not None and "progress" not in content:
            raise CheckpointError(f"{self.resume} was not saved by a run, so it cannot be resumed")
        return content

    def take_over(self, resumed: Mapping[str, Any], extra: Mapping[str, Any]) -> int | None:
        """Make the folder that of the resumed state. Returns the step of its best weights."""
        return self._from_rank_0(lambda: self._take_over(resumed, extra))

    def write(self, content: Mapping[str, Any], is_best: bool) -> None:
        if self.files:
            self.files.save(pack(content), is_best)
        elif is_best and self.strategy.rank == 0:
            self._keep_in_memory(content)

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
            self._is_in_place = True
            return files.newest() if files.can_resume() else None
        path = None if resume is None else Path(resume)
        if files is None:
            return None if path is None else read_newest(path)
        self._is_in_place = path is not None and (files.holds(path) or _is_copy_of(files, path))
        if not self._is_in_place:
            files.require_unused()
        files.clear_partial_files()
        if path is None:
            return None
        return files.newest() if self._is_in_place and path.is_dir() else read_newest(path)

    def _take_over(self, resumed: Mapping[str, Any], extra: Mapping[str, Any]) -> int | None:
        files = self.files
        path = files.run if files and self.resume == "auto" else Path(str(self.resume))
        extra = {key: value for key, value in extra.items() if key not in OWN_KEYS}
        if files is not None and self._is_in_place:
            best = lineage.find_best(resumed, files)
            lineage.set_future_aside(resumed, files, best, is_rewound=path.is_file())
            is_last = path.is_dir() and files.has_whole_last
        else:
            best = lineage.find_best(resumed, Checkpoints.around(path))
            is_last = False

        self._install_best(best)
        if files is not None and (not is_last or _has_changed(extra, resumed)):
            files.save(pack({**resumed, **extra}))
        return best.content["step"] if best else None

    def _install_best(self, best: lineage.Best | None) -> None:
        if self.files is None:
            self._keep_in_memory(best.content if best else {})
        elif best is None:  # Any that is left is damaged.
            self.files.best.unlink(missing_ok=True)
        elif best.file != self.files.best:
            self.files.save_best(pack(best.content))

    def _keep_in_memory(self, content: Mapping[str, Any]) -> None:
        self._best = map_tensors(lambda tensor: tensor.to(CPU, copy=True), content)

    def _from_rank_0(self, read: Callable[[], Any]) -> Any:
        return self.strategy.broadcast_object(read() if self.strategy.rank == 0 else None)


def _is_copy_of(files: Checkpoints, path: Path) -> bool:
    """Whether a file that lies elsewhere holds an evaluated part of this run's past."""
    if not path.is_file() or not files.can_resume():
        return False
    copy, newest = read_summary(path), files.newest(read_summary)
    if "progress" not in copy or "progress" not in newest:
        return False
    return bool(Progress.of(copy).history) and lineage.is_past(copy, Progress.of(newest))


def _has_changed(extra: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    plain = {key: value for key, value in extra.items() if not tensors_in([value, saved.get(key)])}
    return any(saved.get(key) != value for key, value in plain.items())
