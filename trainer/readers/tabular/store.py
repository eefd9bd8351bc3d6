"""Caches the parsed cells of tabular files, and the training rows as they were last encoded."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from trainer.readers.cache import Scratch, Writer, cached
from trainer.readers.files import describe, naming_other_formats
from trainer.readers.folders import partitions_of
from trainer.readers.progress import progress
from trainer.readers.tabular.cells import (
    Batch,
    Coded,
    Parsed,
    Part,
    StoredBlock,
    Training,
    coded,
    constant,
)
from trainer.readers.tabular.delimited import Dialect
from trainer.readers.tabular.encoding import Encoding
from trainer.readers.tabular.sources import read_file
from trainer.readers.tabular.threads import in_threads
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

UNCACHED_BYTES = 1 << 18  # Smaller files are parsed as quickly as the cache would find them.
_REVISION = 5  # Part of the cache key: raise it when a file would be parsed or encoded otherwise.
_ENCODED = {"offsets": "int64", "columns": "int32", "values": "float32", "state": "uint8"}


def parts_of(files: list[Path], dialect: Dialect) -> list[Part]:
    """Parse the files, storing each block as an Arrow batch with a dictionary for each column."""

    def build(writer: Writer) -> dict[str, Any]:
        writer.append(blocks=())
        return _parse(files, dialect, lambda content: writer.append(blocks=content))

    if sum(path.stat().st_size for path in files) < UNCACHED_BYTES:
        scratch = Scratch(np.uint8)
        facts, content = _parse(files, dialect, scratch.append), scratch.finish()
    else:
        entry = cached(files, [_REVISION, dataclasses.astuple(dialect)], {"blocks": "uint8"}, build)
        facts, content = entry.facts, entry.arrays["blocks"]
    stream, parts = pa.BufferReader(pa.py_buffer(content)), []
    found = [Parsed(**own) for own in facts["files"]]
    keys = dict.fromkeys(name for parsed in found for name in parsed.header)
    for path, parsed in zip(files, found, strict=True):
        if parsed.has_optional_keys:  # A key that only other files have is empty here.
            parsed.header = list(dict.fromkeys(parsed.header) | keys)
        for notice in parsed.notices:
            log.warning(f"{path}: {notice}")
        blocks = [_unpack_block(stream.read_buffer(size)) for size in parsed.sizes]
        parts.append(Part(path, parsed, blocks, partitions_of(path)))
    return parts


def _parse(files: list[Path], dialect: Dialect, write: Callable[[Any], None]) -> dict[str, Any]:
    found, done = [], 0
    with progress(describe(files), sum(path.stat().st_size for path in files)) as report:

        def report_within_file(position: int) -> None:
            report(done + position)

        for path in files:
            parsed = Parsed()
            with naming_other_formats(path, "table"):
                batches = read_file(path, dialect, parsed, report_within_file)
                filled = (batch for batch in batches if len(batch.places))
                for parsed.header, content in in_threads(_pack_block, filled):
                    write(content)
                    parsed.sizes.append(len(content))
            found.append(dataclasses.asdict(parsed))
            done += path.stat().st_size
    pa.default_memory_pool().release_unused()
    return {"files": found}


def _pack_block(batch: Batch) -> tuple[list[str], np.ndarray]:
    arrays = [pa.array(batch.places, pa.int64())]
    for values, codes in map(coded, batch.rows.columns):
        narrow = codes.astype(np.uint16) if len(values) <= 1 << 16 else codes
        arrays.append(pa.DictionaryArray.from_arrays(narrow, values, safe=False))
    return batch.rows.column_names, _serialised(arrays)


def _unpack_block(content: pa.Buffer) -> StoredBlock:
    places, *columns = _deserialised(content)

    def column(position: int) -> Coded:
        if position >= len(columns):  # In JSON lines, a key may first come up in a later block.
            return constant("", len(places))
        return columns[position].dictionary, columns[position].indices.to_numpy()

    return StoredBlock(column, places.to_numpy())


def fit_and_encode(
    encoding: Encoding, training: Training, dialect: Dialect
) -> tuple[Encoding, SparseRows]:
    """Fit the encoding and encode all rows, or map the cached result of the same work."""
    frame = training.frame
    if frame.size < UNCACHED_BYTES:
        encoding.fit(training)
        return encoding, encoding.encode(frame)

    def build(writer: Writer) -> dict[str, Any]:
        encoding.fit(training)
        writer.append(offsets=[0], state=())
        entries = 0
        for rows in encoding.blocks(frame):
            offsets = rows.offsets[1:] + entries
            writer.append(offsets=offsets, columns=rows.columns, values=rows.values)
            entries += len(rows.values)

        def store_array(array: torch.Tensor | pa.Array) -> dict[str, Any]:
            values = array if isinstance(array, pa.Array) else pa.array(array.numpy())
            content = _serialised([values])
            writer.append(state=content)
            return {"bytes": len(content)}

        return {"state": json.dumps(encoding.state(), default=store_array)}

    plan = [dialect, frame.spelling, [part.partitions for part in frame.parts], len(frame)]
    plan += [encoding.options, [(type(each), each.state()) for each in encoding.encoders]]
    recipe = hashlib.sha256(json.dumps(plan, default=str).encode())
    for by_row in (training.is_chosen, training.weights):
        recipe.update(b"" if by_row is None else by_row.data)
    files = [Path(part.path) for part in frame.parts]
    arrays, facts = cached(files, [_REVISION], _ENCODED, build, variant=recipe.hexdigest())
    stream = pa.BufferReader(pa.py_buffer(arrays["state"]))

    def fetch(item: dict[str, Any]) -> Any:
        if "bytes" not in item:
            return item
        [array] = _deserialised(stream.read_buffer(item["bytes"]))
        return (
            array if array.type == pa.large_string() else torch.from_numpy(array.to_numpy().copy())
        )

    if not encoding.is_fitted:
        state = json.loads(facts["state"], object_hook=fetch)
        encoding = Encoding.from_state(state, encoding.options)
    entries = arrays["offsets"], arrays["columns"], arrays["values"]
    return encoding, SparseRows(*entries, encoding.width)


def _serialised(arrays: list[pa.Array]) -> np.ndarray:
    batch, stream = pa.record_batch(arrays, names=[""] * len(arrays)), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(stream.getvalue(), np.uint8)


def _deserialised(content: pa.Buffer) -> list[pa.Array]:
    return pa.ipc.open_stream(content).read_next_batch().columns
