"""Parsed tables in the cache. A block is one Arrow batch, with a dictionary for each column."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.readers.cache import Scratch, Writer, cached
from trainer.readers.files import describe
from trainer.readers.progress import progress
from trainer.readers.table.cells import Cells, Part, StoredBlock, Table
from trainer.readers.table.texts import StoredTexts, distinct_texts
from trainer.readers.table.threads import map_columns

log = logging.getLogger("trainer")

BLOCK_CELLS = 1 << 21
UNCACHED_BYTES = 1 << 18  # Less is parsed as quickly as it would be found in the cache.
_REVISION = 2  # Part of the cache key: raise it when a file would be parsed or stored otherwise.


@dataclasses.dataclass
class Parsed:
    """What parsing a file finds, beside its cells."""

    header: list[str] = dataclasses.field(default_factory=list)
    unit: str = "line"
    separator: str | None = None
    notices: list[tuple[int, str]] = dataclasses.field(default_factory=list)  # With their levels.
    sizes: list[int] = dataclasses.field(default_factory=list)  # Of its blocks, in bytes.
    start: int = 0  # Where the first of them is stored.


class Sink:
    """Takes the blocks of one file after another."""

    def __init__(self, write: Callable[[np.ndarray], None], report: Callable[[int], None]) -> None:
        self._write, self._report = write, report
        self._stored = self.bytes_before = 0

    def begin(self) -> Parsed:
        """For a new file, or to drop what has been added of this one."""
        self.parsed = Parsed(start=self._stored)
        return self.parsed

    def add(self, columns: Sequence[Any], places: np.ndarray, position: int) -> None:
        """Arrow arrays of strings, their rows' places, and the bytes read of the file."""
        import pyarrow as pa

        coded = map_columns(_with_dictionary, columns, rows=len(places))
        arrays = [*coded, pa.array(places, pa.int64())]
        batch = pa.record_batch(arrays, names=[""] * len(arrays))
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        content = np.frombuffer(stream.getvalue(), np.uint8)
        self._write(content)
        self.parsed.sizes.append(len(content))
        self._stored += len(content)
        self._report(self.bytes_before + position)


def _with_dictionary(column: Any) -> Any:
    """An Arrow array of strings as its distinct ones and their codes."""
    import pyarrow as pa

    whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    distinct, codes = distinct_texts(whole)
    narrow = codes.astype(np.uint16) if len(distinct) <= 1 << 16 else codes
    return pa.DictionaryArray.from_arrays(narrow, distinct, safe=False)


def open_table(files: list[Path], options: Any, parse: Callable[[Path, Sink], None]) -> Table:
    """`options` are all that `parse` goes by, as plain data."""
    import pyarrow

    size = sum(path.stat().st_size for path in files)

    def parse_all(write: Callable[[np.ndarray], None]) -> dict[str, Any]:
        found = []
        with progress(describe(files), size) as report:
            sink = Sink(write, report)
            for path in files:
                parse(path, sink)
                found.append(dataclasses.asdict(sink.parsed))
                sink.bytes_before += path.stat().st_size
        pyarrow.default_memory_pool().release_unused()
        return {"files": found}

    def build(writer: Writer) -> dict[str, Any]:
        writer.append(blocks=())
        return parse_all(lambda content: writer.append(blocks=content))

    if size < UNCACHED_BYTES:
        scratch = Scratch(np.uint8)
        facts, content = parse_all(scratch.append), scratch.finish()
    else:
        # Arrow checks each column's bounds when it is used.
        entry = cached(files, [_REVISION, options], {"blocks": "uint8"}, build, lambda _: True)
        facts, content = entry.facts, entry.arrays["blocks"]
    parsed = [Parsed(**each) for each in facts["files"]]
    return Table([_part(*each, content) for each in zip(files, parsed, strict=True)], size)


def _part(path: Path, parsed: Parsed, content: np.ndarray) -> Part:
    import pyarrow as pa

    for level, notice in parsed.notices:
        log.log(level, f"{path}{notice}")
    blocks, start = [], parsed.start
    for size in parsed.sizes:
        batch = pa.ipc.open_stream(pa.py_buffer(content[start : start + size])).read_next_batch()
        blocks.append(StoredBlock(functools.partial(_cells, batch), batch.columns[-1].to_numpy()))
        start += size
    return Part(path, parsed.header, blocks, parsed.unit, parsed.separator)


def _cells(batch: Any, position: int) -> Cells:
    column = batch.column(position)
    return Cells(StoredTexts(column.dictionary), column.indices.to_numpy())
