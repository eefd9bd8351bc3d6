"""A `torch.save` file that is written atomically and ends in a SHA-256 of itself.

The digest is the zip archive's comment, which `torch.load` skips.
"""

import contextlib
import hashlib
import os
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trainer.errors import CheckpointError

_LABEL = b"placed-trainer sha256:"
_DIGITS = 64
PARTIAL = ".partial"


class DamagedError(CheckpointError):
    """The file is not as it was written."""


def write(content: Any, path: Path, before_replace: Callable[[], None] | None = None) -> None:
    # Beside the target, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("x+b") as file:
            _save(content, file)
            file.seek(-2, os.SEEK_END)  # The length of the comment, so far empty.
            file.write((len(_LABEL) + _DIGITS).to_bytes(2, "little") + _LABEL)
            file.write(_digest(file, file.tell()))
            file.flush()
            os.fsync(file.fileno())
        if before_replace:
            before_replace()
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {path}: {error.strerror}. Earlier checkpoints are untouched; "
            "make room or choose another folder."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _save(content: Any, file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # After a failed write torch fails again in closing the archive, and hides the cause.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _digest(file: BinaryIO, length: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    while length > 0 and (block := file.read(min(length, 1 << 20))):
        digest.update(block)
        length -= len(block)
    return digest.hexdigest().encode()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Elsewhere a folder cannot be opened.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: Path) -> Any:
    """The content, on the CPU. Nothing is unpickled until the digest has matched."""
    try:
        with path.open("rb") as file:
            body = file.seek(0, os.SEEK_END) - _DIGITS
            file.seek(max(body - len(_LABEL), 0))
            if file.read(len(_LABEL)) != _LABEL:
                raise DamagedError(
                    f"{path} does not end in a checksum: it is cut short, damaged, or was not "
                    "written by save_checkpoint. Use another checkpoint."
                )
            if file.read() != _digest(file, body):
                raise DamagedError(
                    f"{path} is damaged: it does not match its checksum. Use another checkpoint."
                )
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds more than tensors and plain data, so it is not opened"
        ) from None
