"""Holds tabular data from any source as blocks of rows, which are read one column at a time."""

import dataclasses
import functools
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.readers.files import describe, shorten
from trainer.readers.tabular.row_kernels import count_chosen
from trainer.readers.tabular.texts import Spelling, Texts, distinct_texts

# For each block of a column, its texts and how many training rows hold each, which may be none.
Counted = Iterator[tuple[Texts, np.ndarray]]
Coded = tuple[pa.Array, np.ndarray]  # Some values, and each row's place among them.
_LARGE_BYTES = 1 << 30


class Batch(NamedTuple):
    rows: pa.Table
    places: np.ndarray  # Each row's line, or its number in a file that has no lines.


@dataclasses.dataclass
class Parsed:
    """What parsing a file finds apart from its cells, such as its header and separator."""

    header: list[str] = dataclasses.field(default_factory=list)
    unit: str = "line"
    separator: str | None = None
    has_optional_keys: bool = False  # Whether a row may lack columns, as in JSON lines.
    categories: list[str] = dataclasses.field(default_factory=list)  # Columns of such a type.
    notices: list[str] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)  # The bytes of each stored block.


class Cells(NamedTuple):
    """A block's column, in which row i holds `texts[codes[i]]`, so each text is handled once."""

    texts: Texts
    codes: np.ndarray


def coded(column: Any) -> Coded:
    """Dictionary-encode a column of any Arrow type. Equal lists and records are not merged."""
    whole = _plain(column)
    is_text = pa.types.is_string(whole.type) or pa.types.is_large_string(whole.type)
    if is_text and not whole.null_count:
        if len(whole) > 1:  # A served row needs no kernel.
            return distinct_texts(whole)
    elif (is_text or pa.types.is_primitive(whole.type)) and whole.null_count < len(whole):
        encoded = whole.dictionary_encode("encode")
        return encoded.dictionary, encoded.indices.to_numpy()
    return whole, np.arange(len(whole), dtype=np.int32)


def _plain(column: Any) -> pa.Array:
    """Return the column as one array, of a type that all of Arrow's functions take."""
    kind, types = column.type, pa.types
    if types.is_float16(kind):
        column = column.cast(pa.float32())
    elif types.is_binary(kind) or types.is_binary_view(kind):
        column = column.cast(pa.large_binary())
    elif types.is_string_view(kind) or (
        types.is_string(kind) and column.get_total_buffer_size() > _LARGE_BYTES
    ):
        column = column.cast(pa.large_string())
    whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(kind, pa.DictionaryType):
        values = _plain(whole.dictionary)
        # Repeated, even a few long texts may outgrow offsets of 32 bits.
        large = values.cast(pa.large_string()) if types.is_string(values.type) else values
        return large.take(whole.indices)
    if isinstance(kind, pa.UuidType):
        return pa.array([each and str(each) for each in whole.to_pylist()], pa.string())
    return _plain(whole.storage) if isinstance(kind, pa.BaseExtensionType) else whole


def constant(text: str, rows: int) -> Coded:
    return pa.array([text], pa.string()), np.zeros(rows, np.int32)


class StoredBlock(NamedTuple):
    column: Callable[[int], Coded]  # Reads the column at a position in the header.
    places: np.ndarray

    def only(self, rows: np.ndarray) -> "StoredBlock":
        if rows.all():
            return self

        def column(position: int) -> Coded:
            values, codes = self.column(position)
            return coded(values.take(codes[rows]))

        return StoredBlock(column, self.places[rows])


@dataclasses.dataclass
class Part:
    """One file of a `Frame`."""

    path: Path | str  # For rows in memory, a description such as "the DataFrame".
    parsed: Parsed
    blocks: list[StoredBlock]
    partitions: dict[str, str] = dataclasses.field(default_factory=dict)  # From its folders' names.

    def __post_init__(self) -> None:
        own = set(map(loose, self.parsed.header))
        self.partitions = {k: v for k, v in self.partitions.items() if loose(k) not in own}
        self.header = [*self.parsed.header, *self.partitions]
        self._positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            self._positions.setdefault(loose(name), []).append(at)

    def __len__(self) -> int:
        return sum(len(block.places) for block in self.blocks)

    def has(self, name: str) -> bool:
        return loose(name) in self._positions

    def position(self, name: str) -> int:
        """Return a column's index by its exact name, or else ignoring case and spacing."""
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
    rows: slice  # Its rows within the frame.
    spelling: Spelling

    def __len__(self) -> int:
        return len(self.stored.places)

    def cells(self, name: str, optional: Collection[str] = ()) -> Cells:
        """Return a column's cells. An `optional` column reads as empty if the file lacks it."""
        if name in optional and not self.part.has(name):
            values, codes = constant("", len(self))
        elif (at := self.part.position(name)) >= len(self.part.parsed.header):
            values, codes = constant(self.part.partitions[self.part.header[at]], len(self))
        else:
            values, codes = self.stored.column(at)
        return Cells(Texts(values, self.spelling), codes)

    def locate(self, row: int | np.integer) -> str:
        return f"{self.part.path}, {self.part.parsed.unit} {self.stored.places[row]}"

    def locate_text(self, cells: Cells, code: int | np.integer) -> str:
        return self.locate((cells.codes == code).argmax())

    def fault(self, cells: Cells, code: int | np.integer, problem: str) -> DataError:
        text = shorten(cells.texts.string(int(code)))
        return DataError(f"{self.locate_text(cells, code)}: {text} {problem}")

    def refuse_rounded(self, cells: Cells, column: str) -> None:
        if (is_rounded := cells.texts.rounded()).any():
            raise self.fault(
                cells,
                is_rounded.argmax(),
                f"in {column!r} is an identifier that has been through a float or a spreadsheet, "
                "and has lost digits; export the column again, as text",
            )


class Frame:
    """The rows of one or more tabular files. A column is found by its name in each."""

    def __init__(self, parts: Sequence[Part], spelling: Spelling, size: int = 0) -> None:
        """`size` is the files' total size in bytes, which is used to show progress."""
        self.parts, self.spelling, self.size = parts, spelling, size
        self.name = describe([Path(part.path) for part in parts])
        self.blocks: list[Block] = []
        self._rows = 0
        for part in parts:
            for stored in part.blocks:
                first, self._rows = self._rows, self._rows + len(stored.places)
                self.blocks.append(Block(part, stored, slice(first, self._rows), spelling))
        if not self._rows:
            raise DataError(f"{self.name} has no rows; check that it is the right file")
        self.first = self.blocks[0].part

    def __len__(self) -> int:
        return self._rows

    def has(self, name: str) -> bool:
        return all(block.part.has(name) for block in self.blocks)

    def locate(self, row: int) -> str:
        block = next(block for block in self.blocks if row < block.rows.stop)
        return block.locate(row - block.rows.start)

    def column(self, name: str) -> Iterator[Cells]:
        return (block.cells(name) for block in self.blocks)


@dataclasses.dataclass
class Training:
    """The rows of a frame that its encoders are fitted on."""

    frame: Frame
    is_chosen: np.ndarray
    weights: np.ndarray | None = None  # One for every row of the frame.
    optional: Collection[str] = ()

    @functools.cached_property
    def rows(self) -> int:
        return int(np.count_nonzero(self.is_chosen))

    def weigh(self, block: Block, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each text, how many training rows hold it and their total weight."""
        is_chosen = self.is_chosen[block.rows]
        rows = count_chosen(cells.codes, is_chosen, len(cells.texts))
        if self.weights is None:
            return rows, rows
        return rows, np.bincount(cells.codes, self.weights[block.rows] * is_chosen, len(rows))

    def counted(self, name: str) -> Counted:
        for block in self.frame.blocks:
            texts, codes = block.cells(name, self.optional)
            yield texts, count_chosen(codes, self.is_chosen[block.rows], len(texts))


@functools.lru_cache(maxsize=1 << 12)
def loose(name: str) -> str:
    """Normalise a column's name, so that case, spacing and underscores do not matter."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def list_columns(header: Sequence[str]) -> str:
    more = f" and {len(header) - 50:,} more" if len(header) > 50 else ""
    return f"The columns found are {', '.join(map(shorten, header[:50]))}{more}."


def override(name: str, role: str) -> str:
    """Return the override that gives a column a role, quoted for the shell."""
    pattern = re.sub(r"[^\w.]", "?", name, flags=re.ASCII)
    return shlex.quote(f"data.roles={{{pattern}:{role}}}")
