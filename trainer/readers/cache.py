"""The disk cache of parsed arrays, which later runs map into memory.

An entry is a folder of raw arrays, named by a digest of its source files' state and the options.
Its manifest is written last, so a folder without one was left by a killed run.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.readers.files import describe
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

IN_MEMORY_BYTES = 16 << 20
_MANIFEST = "manifest.json"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
_own_folder: ContextVar[Path | None] = ContextVar("cache_folder", default=None)


class Entry(NamedTuple):
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]


class Writer:
    """Appends to the arrays of an entry."""

    def __init__(self, folder: Path, dtypes: Mapping[str, str]) -> None:
        self._folder, self._dtypes = folder, dtypes
        self.clear()

    def clear(self) -> None:
        self.checksums = dict.fromkeys(self._dtypes, 0)
        with _writing():
            # Unlinked, never truncated: another run may have the old files mapped.
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(exist_ok=True)

    def append(self, **arrays: Any) -> None:
        with _writing():
            for name, array in arrays.items():
                data = np.ascontiguousarray(array, self._dtypes[name]).data
                self.checksums[name] = zlib.crc32(data, self.checksums[name])
                with (self._folder / name).open("ab") as file:
                    file.write(data)


@contextlib.contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Keep this thread's entries in `folder`, as for files that no later run will read."""
    token = _own_folder.set(folder)
    try:
        yield
    finally:
        _own_folder.reset(token)


def cache_folder() -> Path:
    if chosen := _own_folder.get() or os.environ.get("TRAINER_CACHE"):
        return Path(chosen).expanduser()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "placed-trainer")


def cached(
    files: Sequence[Path],
    options: Any,
    dtypes: Mapping[str, str],
    build: Callable[[Writer], dict[str, Any]],
    is_sound: Callable[[Entry], bool] = bool,
    variant: str = "",
) -> Entry:
    """Return the entry for these files and options, calling `build` if it is missing or damaged.

    Only one `variant` of an entry is kept, so that trying many does not fill the disk.
    """
    stamps = [_stamp(path) for path in files]
    key = hashlib.sha256(json.dumps([stamps, options]).encode()).hexdigest()[:32]
    folder = cache_folder() / "parsed" / key
    with contextlib.ExitStack() as stack:
        with _writing():
            _make_private(folder.parent)
            if not folder.exists():
                _remove_stale(folder.parent)
            stack.enter_context(_lock(folder))
        manifest_file = folder / f"{variant}{_MANIFEST}"
        if manifest_file.exists():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if is_sound(entry := _open(manifest_file, dtypes)):
                    return entry
            log.warning(f"The cached copy of {describe(files)} is damaged; parsing it again")
        try:
            writer = Writer(folder, dtypes)
            facts = build(writer)
            if stamps != [_stamp(path) for path in files]:
                raise DataError(f"{describe(files)} changed while it was being read; run again")
            checksums = writer.checksums | {"facts": _checksum(facts)}
            manifest = {"sources": stamps, "facts": facts, "checksums": checksums}
            with _writing():
                manifest_file.write_text(json.dumps(manifest))
                return Entry({name: _map(folder / name, dtypes[name]) for name in dtypes}, facts)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


class Scratch:
    """An array built piece by piece. A large one is kept in a mapped temporary file."""

    def __init__(self, dtype: type) -> None:
        self._pieces: list[np.ndarray] = [np.empty(0, dtype)]
        self._dtype, self._bytes = dtype, 0
        self._file: IO[bytes] | None = None

    def append(self, piece: np.ndarray) -> None:
        self._pieces.append(np.ascontiguousarray(piece, self._dtype))
        self._bytes += self._pieces[-1].nbytes
        if self._bytes <= IN_MEMORY_BYTES:
            return
        with _writing():
            if self._file is None:
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.writelines(each.data for each in self._pieces)
            self._file.flush()
        self._pieces.clear()

    def finish(self) -> np.ndarray:
        if self._file is None:
            return np.concatenate(self._pieces)
        return np.asarray(np.memmap(self._file, self._dtype, "r+"))


def scratch_rows(blocks: Iterable[SparseRows], width: int) -> SparseRows:
    """Concatenate blocks of rows, holding only one block in memory at a time."""
    offsets, columns, values = Scratch(np.int64), Scratch(np.int32), Scratch(np.float32)
    offsets.append(np.zeros(1))
    entries = 0
    for block in blocks:
        offsets.append(block.offsets[1:] + entries)
        columns.append(block.columns)
        values.append(block.values)
        entries += len(block.values)
    return SparseRows(offsets.finish(), columns.finish(), values.finish(), width)


def _make_private(folder: Path) -> None:
    """Make the folder private, since it holds copies of the user's data and runs trust it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid() or folder.stat().st_uid != os.geteuid():
        raise ConfigError(
            f"the cache in {folder} belongs to another user; set the environment variable "
            "TRAINER_CACHE to a folder of your own"
        )
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"the cache in {cache_folder()} cannot be written ({error}); set the environment "
            "variable TRAINER_CACHE to a folder that you can write to and that has room"
        ) from None


def _stamp(path: Path) -> list[Any]:
    # No program can restore the change time. The first bytes tell apart two versions of a small
    # file that were written within one tick of the file system's clock.
    try:
        with path.open("rb") as file:
            status, head = os.fstat(file.fileno()), zlib.crc32(file.read(1 << 16))
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}); check that file") from None
    times = status.st_mtime_ns, status.st_ctime_ns
    return [str(path.resolve()), status.st_ino, status.st_size, *times, head]


def _lock(folder: Path, timeout: float = -1) -> filelock.BaseFileLock:
    # A lock file cannot be deleted safely, so entries share a fixed set of them.
    return filelock.FileLock(folder.with_name(f"{folder.name[:2]}.lock"), timeout=timeout)


def _checksum(facts: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(facts).encode())


def _map(path: Path, dtype: str) -> np.ndarray:
    """Map a file copy-on-write, so that numba sees the writable array type it has compiled for."""
    if not path.stat().st_size:
        return np.empty(0, dtype)
    if sys.platform != "linux":
        return np.asarray(np.memmap(path, dtype, "c"))
    # Linux would reserve room for copying every page, and so refuse a file larger than memory.
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE), dtype)


def _open(manifest_file: Path, dtypes: Mapping[str, str]) -> Entry:
    folder, manifest = manifest_file.parent, json.loads(manifest_file.read_text())
    arrays = {name: _map(folder / name, dtype) for name, dtype in dtypes.items()}
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    if checksums | {"facts": _checksum(manifest["facts"])} != manifest["checksums"]:
        raise ValueError("the checksums differ")
    return Entry(arrays, manifest["facts"])


def _remove_stale(root: Path) -> None:
    for folder in filter(_is_stale, root.glob("[0-9a-f]" * 32)):
        with contextlib.suppress(filelock.Timeout), _lock(folder, timeout=0):
            if _is_stale(folder):  # Another run may have just finished it.
                shutil.rmtree(folder, ignore_errors=True)


def _is_stale(folder: Path) -> bool:
    """Return whether the entry is unfinished, or one of its source files has changed or gone."""
    try:
        [manifest_file] = folder.glob(f"*{_MANIFEST}")
        stamps = json.loads(manifest_file.read_text())["sources"]
        return any(_stamp(Path(stamp[0])) != stamp for stamp in stamps)
    except (OSError, ValueError, LookupError, TypeError, DataError):
        return True
