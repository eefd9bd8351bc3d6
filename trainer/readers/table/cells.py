"""Tables as columns of strings, whatever files they came from."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import DataError
from trainer.readers.columns import row_of
from trainer.readers.files import describe, shorten

_BATCH = 10_000


@dataclasses.dataclass
class Part:
    """One file of a table."""

    path: Path | str  # Or what the rows came in, if not a file.
    header: list[str]
    cells: np.ndarray  # (rows, columns) of strings.
    places: np.ndarray  # Each row's line, or its number in a file that has no lines.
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


class Table:
    """The rows of one or more files. A column is found by its name in each."""

    def __init__(self, parts: Sequence[Part], optional: Collection[str] = ()) -> None:
        self.optional = optional  # Columns that read as empty where a file lacks them.
        self.parts, self.name = parts, describe([Path(part.path) for part in parts])
        self._first_rows = np.cumsum([0, *(len(part.places) for part in parts)])
        if not len(self):
            raise DataError(f"{self.name} has no rows; check that it is the right file")

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def column(self, name: str) -> list[str]:
        return [cell.strip() for part in self.parts for cell in self._cells(part, name)]

    def _cells(self, part: Part, name: str) -> list[str]:
        if name in self.optional and not part.has(name):
            return [""] * len(part.places)
        return part.cells[:, part.position(name)].tolist()

    def locate(self, row: int) -> str:
        number = row_of(self._first_rows, row)
        part = self.parts[number]
        return f"{part.path}, {part.unit} {part.places[row - self._first_rows[number]]}"


def loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def list_columns(header: Sequence[str]) -> str:
    more = f" and {len(header) - 50:,} more" if len(header) > 50 else ""
    return f"The columns found are {', '.join(map(shorten, header[:50]))}{more}."


def pack(rows: Iterable[Sequence[str]], width: int) -> np.ndarray:
    """Packed a batch at a time, because Python's strings take several times the room."""
    rows, dtype = iter(rows), np.dtypes.StringDType()
    batches = iter(lambda: list(itertools.islice(rows, _BATCH)), [])
    return np.concatenate([np.empty((0, width), dtype), *(np.array(b, dtype) for b in batches)])


def connect() -> Any:
    """A DuckDB database in memory. With no extensions to load, it cannot reach the network."""
    import duckdb

    settings = ("autoinstall_known_extensions", "autoload_known_extensions")
    database = duckdb.connect(config=dict.fromkeys(settings, False))
    return database.execute("SET enable_progress_bar = false")
