"""What a run's checkpoint holds, and putting it back."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainer.checkpoint.folder import Checkpoints, read_newest
from trainer.checkpoint.storage import read_on_host
from trainer.errors import CheckpointError
from trainer.loop.faults import require_finite_weights
from trainer.loop.feed import Feed
from trainer.loop.progress import Progress
from trainer.loop.updater import Updater
from trainer.parallel.strategies import OneDevice
from trainer.placement import map_tensors, randomness, require_on
from trainer.placement.devices import CPU
from trainer.sparse import SparseDataset

log = logging.getLogger("trainer")


def load_weights(module: nn.Module, saved: Mapping[str, Any], what: str = "model") -> None:
    """`load_state_dict`, refusing with the first few differences before anything is changed."""

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: list(getattr(value, "shape", ())) for name, value in state.items()}

    old, new = shapes(saved), shapes(module.state_dict())
    differences = [
        f"{name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if differences:
        more = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise CheckpointError(
            f"the {what} does not fit the checkpoint: {'; '.join(differences[:3])}{more}. "
            f"Build the {what} as it was saved."
        )
    module.load_state_dict(saved)


def load_model_and_task(model: nn.Module, task: nn.Module, content: Mapping[str, Any]) -> None:
    load_weights(model, content["model"])
    load_weights(task, content["task"], "task")


class Snapshots:
    """Saves and restores one run. Only rank 0 touches the disk; the others hear from it."""

    def __init__(
        self,
        strategy: OneDevice,
        updater: Updater,
        feed: Feed,
        val: Any,
        folder: Path | None,
        extra: Mapping[str, Any],
    ) -> None:
        self.strategy, self.updater, self.feed, self.extra = strategy, updater, feed, extra
        self.loaders = {"training": feed.loader, "validation": val}
        self.files = Checkpoints(folder) if folder is not None and strategy.rank == 0 else None
        self.is_on_disk = strategy.broadcast(self.files is not None)
        self._best: dict[str, Any] | None = None  # Kept in memory when there is no folder.

    def start(self, resume: str | Path | None) -> Progress:
        content = self._from_rank_0(functools.partial(self._find, resume))
        if content is None:
            return Progress()
        if "progress" not in content:
            raise CheckpointError(f"{resume} was not saved by a run, so it cannot be resumed")
        for name in sorted(self.fingerprints.keys() & content["fingerprints"].keys()):
            _require_same_data(name, content["fingerprints"][name], self.fingerprints[name])
        strategy = self.strategy
        load_model_and_task(strategy.work.model, strategy.work.task, content)
        require_on(strategy.work, strategy.device)
        self.updater.load_state_dict(content)
        self.feed.load_state_dict(content["loader"])
        if strategy.rank < len(content["random"]):
            randomness.restore(content["random"][strategy.rank], strategy.devices)
        progress = Progress(**content["progress"])
        if progress.scores and not self._from_rank_0(functools.partial(self._bring_best, resume)):
            log.warning("The run's best.pt is not there, so the search for the best starts again.")
            progress.scores.clear()
        return progress

    def _find(self, resume: str | Path | None) -> dict[str, Any] | None:
        files = self.files
        if resume == "auto":
            if files is None:
                raise CheckpointError("resume='auto' needs a folder to look in; pass folder=")
            resume = files.run if files.can_resume() else None
        elif files and not (resume and files.holds(Path(resume))):
            files.require_unused()
        if files:
            files.clear_partial_files()
        if resume is None:
            return None
        is_own = files and files.holds(path := Path(resume)) and path.is_dir()
        return files.newest() if files and is_own else read_newest(Path(resume))

    def _bring_best(self, resume: str | Path | None) -> bool:
        """Fetch the best weights so far from the run being resumed. False if they are lost."""
        source = self.files if resume == "auto" else Checkpoints.around(Path(str(resume)))
        if source is None or not source.best.exists():
            return False
        if self.files is None:
            self._best = read_on_host(source.best)[0]
        elif not self.files.holds(source.best):
            self.files.adopt_best(source.best)
        return True

    @functools.cached_property
    def fingerprints(self) -> dict[str, Any]:
        datasets = {name: getattr(each, "dataset", None) for name, each in self.loaders.items()}
        return {k: v.fingerprint() for k, v in datasets.items() if isinstance(v, SparseDataset)}

    def save(self, progress: Progress, is_best: bool) -> None:
        strategy, work = self.strategy, self.strategy.work
        require_finite_weights(work, progress.step)
        content = {
            "model": work.model.state_dict(),
            "task": work.task.state_dict(),
            "step": progress.step,
            "metrics": progress.metrics,
        }
        if not self.is_on_disk:
            if is_best and progress.metrics and strategy.rank == 0:
                self._best = map_tensors(lambda tensor: tensor.to(CPU, copy=True), content)
            return
        random = strategy.collect(randomness.capture(strategy.devices))
        if self.files:
            content |= self.updater.state_dict() | {
                "progress": dataclasses.asdict(progress),
                "loader": self.feed.state_dict(),
                "random": random,
                "fingerprints": self.fingerprints,
            }
            self.files.save({**self.extra, **content}, is_best)

    def restore_best(self) -> tuple[int, dict[str, float]]:
        """Load the best weights. Returns their step and their validation metrics."""

        def read() -> dict[str, Any]:
            best: Any = read_on_host(self.files.best)[0] if self.files else self._best
            return {name: best[name] for name in ("model", "task", "step", "metrics")}

        best = self._from_rank_0(read)
        load_model_and_task(self.strategy.work.model, self.strategy.work.task, best)
        return best["step"], best["metrics"]

    def _from_rank_0(self, read: Callable[[], Any]) -> Any:
        return self.strategy.broadcast(read() if self.strategy.rank == 0 else None)


def _require_same_data(name: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    if old != new:
        shapes = [" x ".join(f"{size:,}" for size in each["shape"]) for each in (old, new)]
        change = "its values or rows differ" if len(set(shapes)) == 1 else " is now ".join(shapes)
        raise CheckpointError(
            f"the {name} data has changed since the checkpoint ({change}). Resume with the same "
            "data, or start a new run from these weights with checkpoint=."
        )
