"""Which line of the user's code is running."""

import enum
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int
    is_users: bool

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class _Owner(enum.Enum):
    USER = enum.auto()
    FALLBACK = enum.auto()  # Named only if no frame is the user's.
    LIBRARY = enum.auto()


_SIMULATION = f"{Path(__file__).parents[1]}{os.sep}"
_TRAINER = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_LIBRARIES = {
    *("torch", "torchmetrics", "numpy", "lightning_utilities", "typing_extensions"),
    # These start a run, so they lie at the bottom of its stack.
    *("hydra", "hydra_plugins", "omegaconf", "optuna", "submitit"),
}
_owners: dict[str, _Owner] = {}


def _owner(frame: FrameType) -> _Owner:
    file = frame.f_code.co_filename
    if file.startswith(_TRAINER):
        return _Owner.LIBRARY if file.startswith(_SIMULATION) else _Owner.FALLBACK
    if file == "<string>":  # `python -c`, which is also how multiprocessing starts a process.
        return _Owner.FALLBACK
    if file.startswith(_STANDARD_LIBRARY) and "-packages" not in file:  # site- or dist-packages
        return _Owner.LIBRARY
    return _Owner.LIBRARY if _package(frame) in _LIBRARIES else _Owner.USER


def _package(frame: FrameType) -> str:
    module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__") or ""
    return module.partition(".")[0]


def is_inside(package: str) -> bool:
    return any(_package(frame) == package for frame, _ in traceback.walk_stack(None))


def current_line() -> Line | None:
    """The user's innermost line, or else the trainer's. Runs for every new tensor."""
    library, user = _Owner.LIBRARY, _Owner.USER
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None:
        file = frame.f_code.co_filename
        owner = _owners.get(file) or _owners.setdefault(file, _owner(frame))
        if owner is user:
            return Line(file, frame.f_lineno, True)
        if fallback is None and owner is not library:
            fallback = frame
        frame = frame.f_back
    return fallback and Line(fallback.f_code.co_filename, fallback.f_lineno, False)
