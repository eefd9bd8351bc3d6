"""Writing a run's files, and printing text that came from a user's."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import OutputError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        repair = "Make room there, or choose another folder with hydra.run.dir."
        if isinstance(error, FileNotFoundError):
            repair = "If its folder was moved, resume the run from its new place."
        raise OutputError(f"cannot write {path}: {error.strerror or error}. {repair}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to. The file then appears at `path` whole, or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield partial
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def size_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count} bytes" if unit == "bytes" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"
