"""Tables as blocks of rows, whatever they came from. A block gives one column at a time."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.errors import DataError
from trainer.readers.files import describe, shorten
from trainer.readers.table.texts import Texts

# For each block of a column, its texts and how many training rows hold each, which may be none.
Counted = Iterator[tuple[Texts, np.ndarray]]


class Cells(NamedTuple):
    """Row i holds text `codes[i]`, so that work on a text is done once for all of its rows."""

    texts: Texts
    codes: np.ndarray

    @classmethod
    def of(cls, cells: Sequence[str]) -> Self:
        places: dict[str, int] = {}
        codes = [places.setdefault(cell, len(places)) for cell in cells]
        return cls(Texts([text.strip() for text in places]), np.array(codes, np.int32))

    @property
    def strings(self) -> list[str]:
        return self.texts.strings


class StoredBlock(NamedTuple):
    column: Callable[[int], Cells]  # By its position in the header.
    places: np.ndarray  # Each row's line, or its number in a file that has no lines.


@dataclasses.dataclass
class Part:
    """One file of a table."""

    path: Path | str  # Or what the rows came in, if not a file.
    header: list[str]
    blocks: list[StoredBlock]
    unit: str
    separator: str | None = None

    def __post_init__(self) -> None:
        self._positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            self._positions.setdefault(loose(name), []).append(at)

    def has(self, name: str) -> bool:
        return loose(name) in self._positions

    def position(self, name: str) -> int:
        """Where the name is, spelled exactly or else without regard to case and spacing."""
        similar = self._positions.get(loose(name), [])
        found = [at for at in similar if self.header[at] == name] or similar
        if not name:
            raise DataError(f"data.label is not set for {self.path}. {list_columns(self.header)}")
        if not found:
            raise DataError(f"{self.path} has no column {name!r}. {list_columns(self.header)}")
        if len(found) > 1:
            raise DataError(f"{self.path} has {len(found)} columns named {name!r}; rename one")
        return found[0]


@dataclasses.dataclass
class Block:
    """Consecutive rows of one file."""

    part: Part
    stored: StoredBlock
    rows: slice  # Of the table.

    def __len__(self) -> int:
        return len(self.stored.places)

    def cells(self, name: str, optional: Collection[str] = ()) -> Cells:
        """An `optional` column reads as empty where the file lacks it."""
        if name in optional and not self.part.has(name):
            return Cells(Texts([""]), np.zeros(len(self), np.int32))
        return self.stored.column(self.part.position(name))

    def locate(self, row: int | np.integer) -> str:
        return f"{self.part.path}, {self.part.unit} {self.stored.places[row]}"

    def locate_text(self, cells: Cells, code: int | np.integer) -> str:
        return self.locate((cells.codes == code).argmax())


class Table:
    """The rows of one or more files. A column is found by its name in each."""

    def __init__(self, parts: Sequence[Part], size: int = 0) -> None:
        """`size` is the files' bytes, by which progress is shown."""
        self.parts, self.size = parts, size
        self.name = describe([Path(part.path) for part in parts])
        self.blocks: list[Block] = []
        self._rows = 0
        for part in parts:
            for stored in part.blocks:
                first, self._rows = self._rows, self._rows + len(stored.places)
                self.blocks.append(Block(part, stored, slice(first, self._rows)))
        if not self._rows:
            raise DataError(f"{self.name} has no rows; check that it is the right file")

    def __len__(self) -> int:
        return self._rows

    def has(self, name: str) -> bool:
        return all(part.has(name) for part in self.parts)

    def locate(self, row: int) -> str:
        block = next(block for block in self.blocks if row < block.rows.stop)
        return block.locate(row - block.rows.start)

    def cells(self, name: str) -> Iterator[str]:
        """A column, row by row."""
        for block in self.blocks:
            texts, codes = block.cells(name)
            yield from map(texts.strings.__getitem__, codes.tolist())


@dataclasses.dataclass
class Training:
    """The rows of a table that its encoders are fitted on."""

    table: Table
    is_chosen: np.ndarray
    weights: np.ndarray | None = None  # Of every row of the table.
    optional: Collection[str] = ()

    @functools.cached_property
    def rows(self) -> int:
        return int(np.count_nonzero(self.is_chosen))

    def counted(self, name: str) -> Counted:
        from trainer.readers.table.row_kernels import count_chosen

        for block in self.table.blocks:
            texts, codes = block.cells(name, self.optional)
            yield texts, count_chosen(codes, self.is_chosen[block.rows], len(texts))


@functools.lru_cache(maxsize=1 << 12)
def loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def list_columns(header: Sequence[str]) -> str:
    more = f" and {len(header) - 50:,} more" if len(header) > 50 else ""
    return f"The columns found are {', '.join(map(shorten, header[:50]))}{more}."


def connect() -> Any:
    """A DuckDB database in memory. With no extensions to load, it cannot reach the network."""
    import duckdb

    settings = ("autoinstall_known_extensions", "autoload_known_extensions")
    database = duckdb.connect(config=dict.fromkeys(settings, False))
    return database.execute("SET enable_progress_bar = false")
