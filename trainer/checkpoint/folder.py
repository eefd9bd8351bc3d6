"""A run's folder: its lock, and its checkpoints, which are the latest two and the best few."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor, nn

from trainer.checkpoint import archive, companions, frozen, share_sets
from trainer.checkpoint.shares import ShareSet
from trainer.checkpoint.storage import pack, read_on_host
from trainer.errors import CheckpointError, ConfigError
from trainer.placement import map_tensors
from trainer.utils.output import PARTIAL, partial_name, writing

log = logging.getLogger("trainer")
Content = dict[str, Any]
_RECORDS = ("config.yaml", "run.json", "history.csv", "metrics.json", "curves.png")
_KEPT = re.compile(r"best-at-step-([1-9][0-9]*)\.pt")
_SUMMARY = (
    *("config", "reader", "sizes", "split_ends", "changes", "balanced_weights"),
    *("step", "progress"),
)
_SUBFOLDERS = "checkpoints", "abandoned", "tensorboard"


def read_mapped(path: Path) -> Content:
    """Open a checkpoint to look at it or to copy from it. Its tensors stay in the file."""
    return read_on_host(path, mapped=True)[0]


def read_summary(path: Path) -> Content:
    """Read what a checkpoint says of its run, without the weights. The latest one is cached."""
    try:
        stamp = archive.stamp_of(path.stat())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    return _summary(path) if stamp is None else _cached_summary(path.resolve(), stamp)


def _summary(path: Path) -> Content:
    summary = {key: value for key, value in read_mapped(path).items() if key in _SUMMARY}
    return map_tensors(Tensor.clone, summary)


@functools.lru_cache(maxsize=1)
def _cached_summary(path: Path, stamp: archive.Stamp) -> Content:
    return _summary(path)


def read_if_whole(path: Path, read: Callable[[Path], Content] = read_mapped) -> Content | None:
    """Read a checkpoint, or return None if it is missing or damaged."""
    try:
        return read(path) if path.exists() else None
    except archive.DamagedError:
        return None


class Checkpoints:
    """The checkpoint files of the run in the folder `run`."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "checkpoints"
        self.last = self.folder / "last.pt"
        self.previous = self.folder / "previous.pt"
        self.best = self.folder / "best.pt"
        self.start = self.folder / "start.pt"  # Only until the first evaluation.
        self.has_whole_last = True  # As far as is known.
        self._has_saved = False

    @classmethod
    def around(cls, path: Path) -> "Checkpoints | None":
        """Find the run whose folder, checkpoint folder or checkpoint `path` is, if there is one."""
        if not path.exists():
            raise CheckpointError(f"{path} does not exist; give a run's folder or a checkpoint")
        if (path / "checkpoints").is_dir():  # Be its own name checkpoints too.
            return cls(path)
        folder = path if path.is_dir() else path.parent
        if folder.resolve().name == "checkpoints":
            return cls(folder.resolve().parent)
        return cls(path) if path.is_dir() else None

    def holds(self, path: Path) -> bool:
        """Whether `path` is this run's folder, or one of its checkpoints."""
        run = self.around(path)
        return run is not None and run.run.resolve() == self.run.resolve()

    def can_resume(self) -> bool:
        return any(path.exists() for path in (self.last, self.previous, self.best))

    def require_unused(self) -> None:
        if self.can_resume():
            raise CheckpointError(
                f"{self.run} holds another run's checkpoints. Choose another folder or, to go on "
                "training that run, use resume=auto."
            )

    def clear_partial_files(self) -> None:
        leftovers = [*self.folder.glob(f".*{PARTIAL}"), *self.folder.glob(f"frozen/.*{PARTIAL}")]
        leftovers += [each for name in _RECORDS for each in self.run.glob(f".{name}.*{PARTIAL}")]
        for leftover in leftovers:
            leftover.unlink()
        for pattern in (".abandoned.*", "abandoned/.*"):
            for leftover in self.run.glob(pattern + PARTIAL):
                shutil.rmtree(leftover)

    def keep_earlier_results(self) -> None:
        """Copy the results of a run whose checkpoints are gone, before a new run replaces them."""
        if any((self.run / name).is_file() for name in ("metrics.json", "history.csv")):
            folder = self.set_aside([], "results")
            log.info(f"{self.run} held the results of another run. They are now in {folder}.")

    def kept_file(self, step: int) -> Path:
        return self.folder / f"best-at-step-{step}.pt"

    def kept(self) -> dict[int, Path]:
        """The files of `trainer.keep_best`, by step."""
        found = (_KEPT.fullmatch(file.name) for file in self.folder.glob("*.pt"))
        return {int(each[1]): self.folder / each[0] for each in found if each}

    def save(self, packed: Content, is_best: bool = False, keep: Collection[int] = ()) -> None:
        """Write what `pack` has made. `keep` has the steps of the best few, if those are kept."""
        self._require_in_place()
        # The first evaluation settles whether the starting weights are the best.
        progress = packed.get("progress", {})
        settles_start = bool(progress.get("history")) and self.start.exists()
        if settles_start and progress["best_step"] == 0:
            archive.copy(self.start, self.best)
        files = [self.best] if is_best else []
        if keep and packed["step"] in keep:
            files.append(self.kept_file(packed["step"]))
        try:
            # last.pt comes last, so that it never tells of a file that is not there.
            if files:
                archive.write(packed, files[0])
                for file in files[1:]:
                    archive.copy(files[0], file)
                archive.copy(files[0], self.last, before_replace=self._keep_previous)
            else:
                archive.write(packed, self.last, before_replace=self._keep_previous)
        except CheckpointError:
            self._require_in_place()  # It may have gone in mid-write.
            raise
        self._has_saved = True
        if settles_start:
            self.start.unlink()
        for step in self.kept().keys() - keep if keep else ():
            self.kept_file(step).unlink()
        companions.remove_unused(self.folder)

    def new_share_sets(self, ranks: int, is_best: bool) -> list[ShareSet]:
        """Make folders for the ranks' shares: `best.pt` gets its own, so that damage spares one."""
        self._require_in_place()
        first = share_sets.create(self.folder, ranks)
        return [first, share_sets.create(self.folder, ranks, first.save)] if is_best else [first]

    def save_sharded(
        self, content: Mapping[str, Any], sets: Sequence[ShareSet], keep: Collection[int]
    ) -> None:
        """Write the files that name the `new_share_sets`, once every rank has filled those."""
        for best in sets[1:]:
            self.save_best(pack(share_sets.naming(content, best)))
        self.save(pack(share_sets.naming(content, sets[0])), keep=keep)

    def pack_copy(self, content: Mapping[str, Any]) -> Content:
        """As `pack`, for content that was read from a checkpoint and is to be saved here."""
        return pack(share_sets.with_own_copy(content, self.folder))

    def without_frozen(
        self, content: Mapping[str, Any], modules: Mapping[str, nn.Module]
    ) -> Mapping[str, Any]:
        self._require_in_place()
        return frozen.write_apart(content, modules, self.folder)

    def _require_in_place(self) -> None:
        for folder in (self.run, self.folder):
            if self._has_saved and not folder.exists():  # Going on would leave two half runs.
                raise CheckpointError(
                    f"{folder} is gone. If it was moved, resume from its new place."
                )

    def _keep_previous(self) -> None:
        if self.last.exists() and self.has_whole_last:
            self.last.replace(self.previous)
        self.has_whole_last = True

    def save_best(self, packed: Content) -> None:
        archive.write(packed, self.best)

    def save_start(self, packed: Content) -> None:
        archive.write(packed, self.start)

    def remove_start(self) -> None:
        if self.start.exists():
            self.start.unlink()
            companions.remove_unused(self.folder)

    def set_aside(self, files: Sequence[Path], name: str) -> Path:
        """Move these into a run folder of their own, under `abandoned`, and return that."""
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folders = (self.run / "abandoned" / each for each in names)
        target = next(folder for folder in folders if not folder.exists())
        # It is built under another name, so that it appears whole or not at all.
        other = Checkpoints(partial_name(target if target.parent.exists() else target.parent))
        with writing(target):
            other.folder.mkdir(parents=True)
            for record in filter(Path.is_file, (self.run / each for each in _RECORDS)):
                shutil.copy2(record, other.run, follow_symlinks=False)
            for file in filter(Path.exists, {self.best, self.start, *files}):
                companions.copy_companions(file, other.folder)
                shutil.copy2(file, other.folder)
            target.parent.mkdir(exist_ok=True)
            other.run.rename(target)
            for file in files:
                file.unlink()
        return target

    def newest(self) -> Path:
        """Choose the latest whole checkpoint: `last.pt`, or else the later of the other two."""
        if not self.can_resume():
            raise CheckpointError(f"{self.run} has no checkpoints/last.pt; start the run afresh")
        self.has_whole_last = read_if_whole(self.last, read_summary) is not None
        if self.has_whole_last:
            return self.last
        others = {path: read_if_whole(path) for path in (self.previous, self.best)}
        steps = {path: each.get("step", 0) for path, each in others.items() if each is not None}
        if not steps:  # Reading it will say what is wrong.
            return next(filter(Path.exists, (self.last, *others)))
        return max(steps, key=steps.__getitem__)


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a `resume=` stands for. The command chooses it, and hands it on."""

    named: Path  # The file or the run's folder that the user gave.
    file: Path

    @classmethod
    def at(cls, path: Path) -> "ResumePoint":
        """Take the file itself, or the newest whole checkpoint of a run's folder."""
        named = path.absolute()
        source = Checkpoints.around(named)
        return cls(named, source.newest() if source and named.is_dir() else named)

    def __fspath__(self) -> str:
        return str(self.named)

    @property
    def is_newest(self) -> bool:
        """Whether the run goes on from its end. A file that the user names may lie before that."""
        return self.named != self.file


def find_resume_point(
    resume: str | os.PathLike[str] | None, run: Path | None
) -> ResumePoint | None:
    """Choose the checkpoint for the run whose folder is `run`. None means that it starts anew."""
    if resume is None or isinstance(resume, ResumePoint):
        return resume
    if os.fspath(resume) == "auto":
        if run is None:
            raise CheckpointError("resume='auto' needs a folder to look in; pass folder=")
        return ResumePoint.at(run) if Checkpoints(run).can_resume() else None
    return ResumePoint.at(Path(resume))


def best_file(path: Path) -> Path:
    """Return `path` if it is a file, or the `best.pt` of the run whose folder it is."""
    run = Checkpoints.around(path)
    if run is None or not path.is_dir():
        return path
    if not run.best.exists():
        repair = "let the run reach an evaluation, or name a file"
        if run.can_resume():
            repair = (
                f"name another file, such as its last.pt, or have resume={path} choose the best "
                "of those left, or go on to a first evaluation"
            )
        raise CheckpointError(f"{path} has no checkpoints/best.pt; {repair}")
    return run.best


@dataclasses.dataclass(frozen=True)
class LockedFolder:
    """A folder whose lock the caller holds, so that a `Trainer` need not take it."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[LockedFolder]:
    """Lock the folder. The lock dies with the process, so a killed run never blocks its resume."""
    lock = folder / ".lock"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_links(folder, lock)
        lock.touch()  # filelock would take a refusal for another run's lock.
        try:
            held = filelock.FileLock(lock).acquire(timeout=2)
        except filelock.Timeout:
            raise ConfigError(
                f"another run is writing to {folder}; wait for it, or choose another folder with "
                "hydra.run.dir, or in Python with folder="
            ) from None
    with held:
        yield LockedFolder(folder)


def _refuse_links(folder: Path, lock: Path) -> None:
    """Refuse symbolic links, except the user's own to a subfolder, as to one on another disk."""
    for link in filter(Path.is_symlink, [lock, *(folder / name for name in _SUBFOLDERS)]):
        if link == lock or link.lstat().st_uid != os.geteuid():
            raise ConfigError(
                f"{link} is a link to {link.readlink()}, which the run will not write through; "
                "remove it, or choose another folder"
            )
