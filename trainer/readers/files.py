"""Finding and opening data files."""

import bz2
import collections
import contextlib
import glob
import gzip
import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from trainer.errors import DataError

log = logging.getLogger("trainer")

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def find_files(source: Source) -> list[Path]:
    """The files that a path, a glob or a list of them names, with part-2 before part-10."""
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    if not (
        isinstance(patterns, Sequence)
        and patterns
        and all(isinstance(pattern, str | os.PathLike) for pattern in patterns)
    ):
        raise DataError(f"expected a path, a glob or a list of them, but found {source!r}")
    files = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else _glob(pattern)
        if not matches:
            raise DataError(f"no file matches {os.path.abspath(pattern)}; check the path")
        for match in map(Path, sorted(matches, key=_natural_order)):
            files += _parts_in(match) or [match]
    for path, count in collections.Counter(map(Path.resolve, files)).items():
        if count > 1:
            log.warning(f"{path} is named {count} times, so its rows are repeated")
    for path in files:
        if path.is_dir():
            raise DataError(
                f"{path} is a folder; name a file, or its parts as in '{path}/**/*.parquet'"
            )
        if not path.is_file():
            raise DataError(f"{path} is not a regular file; save the data to a file first")
    return files


def _glob(pattern: str) -> list[str]:
    """The folders that it starts with are what they are called, be that br[1]."""
    folder = next((each for each in Path(pattern).parents if each.is_dir()), Path())
    rest = str(Path(pattern).relative_to(folder))
    matches = [str(folder / match) for match in glob.glob(rest, root_dir=folder, recursive=True)]
    return matches or glob.glob(pattern, recursive=True)


def _parts_in(folder: Path) -> list[Path]:
    """Those of a table that Spark or Dask wrote. A partition with no rows is an empty file."""
    parts = [p for p in folder.glob("part[-.]*") if p.is_file() and p.stat().st_size]
    return sorted(parts, key=lambda path: _natural_order(path.name))


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def describe(files: Sequence[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (and {len(files) - 1:,} more)"


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """The file's content, decompressed as its suffix says, and its position on the disk."""
    decompress = _DECOMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)
    try:
        with path.open("rb") as stored, decompress(stored) as content:
            yield content, stored.tell
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read ({error}); check its permissions, that it is complete, and "
            "that its name ends in .gz, .bz2 or .xz only if it is compressed that way"
        ) from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "utf-8", repair: str = "") -> Iterator[IO[str]]:
    with open_text_with_position(path, encoding, repair) as (text, _):
        yield text


@contextlib.contextmanager
def open_text_with_position(
    path: Path, encoding: str, repair: str
) -> Iterator[tuple[IO[str], Callable[[], int]]]:
    """The file's text, with no byte-order mark and with every line end as a line feed."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with open_bytes(path) as (content, position), io.TextIOWrapper(content, codec) as text:
            yield text, position
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text ({error}); save it as {encoding}{repair}"
        ) from None


def shorten(text: str) -> str:
    """Text from a file, quoted so that it is safe and short enough to print."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
