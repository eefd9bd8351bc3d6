"""Reads tabular files of any format, frames and rows in memory as Arrow batches."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.readers.files import (
    decoding,
    first_bytes,
    open_bytes,
    open_text,
    refuse_other_formats,
    uncompressed_name,
    whole_lines,
)
from trainer.readers.tabular.cells import Batch, Parsed, Part, StoredBlock, coded
from trainer.readers.tabular.delimited import MAX_LINE, DelimitedFile, Dialect
from trainer.readers.tabular.texts import Spelling

PIECE_BYTES = 1 << 24
_KEPT_BY_ARROW = {type(None), str, int, float, list, np.ndarray}
_ENCODING_REPAIR = ", or set data.encoding (Excel on Windows writes cp1252 or utf-16)"
_SUFFIXES = {".parquet": "Parquet", ".pq": "Parquet", ".parq": "Parquet", ".orc": "ORC"}
_STARTS = {
    rb"PAR1\x15": "Parquet",
    rb"ARROW1\0": "Feather",
    rb"\xff{4}": "an Arrow stream",
    rb"(?s)ORC.*\0": "ORC",
}

Report = Callable[[int], None]  # Takes the number of bytes that have been read.


def read_file(path: Path, dialect: Dialect, parsed: Parsed, report: Report) -> Iterator[Batch]:
    start, suffix = first_bytes(path), uncompressed_name(path).suffix.lower()
    kinds = (kind for mark, kind in _STARTS.items() if re.match(mark, start))
    if kind := next(kinds, _SUFFIXES.get(suffix)):
        parsed.unit = "row"
        return _columnar(path, kind, parsed, report)
    texts = _texts(path, dialect.encoding, report)
    is_json = re.match(rb'\s*\{\s*["}]', start) and not dialect.columns
    if is_json or suffix in (".json", ".jsonl", ".ndjson"):
        parsed.has_optional_keys = True
        return _json_lines(path, texts)
    return DelimitedFile(path, dialect, parsed).batches(texts)


def _columnar(path: Path, kind: str, parsed: Parsed, report: Report) -> Iterator[Batch]:
    try:
        with _seekable(path) as file:
            batches, count = _record_batches(file, kind)
            done = 0
            for rows in _in_blocks(batches):
                rows.validate(full=True)
                if not done:
                    parsed.categories = _categories(rows.schema)
                yield Batch(rows, done + 1 + np.arange(len(rows)))
                done += len(rows)
                report(path.stat().st_size * done // count if count else 0)
    except (pa.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(f"{path} cannot be read as {kind} ({reason}); write it again") from None


def _categories(schema: pa.Schema) -> list[str]:
    """List the columns of a categorical type. For numbers, only pandas' notes tell of it."""
    notes = (schema.pandas_metadata or {}).get("columns", ())
    noted = {each.get("name") for each in notes if each.get("pandas_type") == "categorical"}
    return [each.name for each in schema if each.name in noted or pa.types.is_dictionary(each.type)]


def _seekable(path: Path) -> pa.NativeFile:
    if uncompressed_name(path) == path:
        return pa.OSFile(str(path))
    with open_bytes(path) as (content, _):
        return pa.BufferReader(content.read())


def _record_batches(file: pa.NativeFile, kind: str) -> tuple[Iterable[pa.RecordBatch], int]:
    """Return the file's batches and its number of rows, which is 0 if it is not known."""
    if kind == "an Arrow stream":
        return pa.ipc.open_stream(file), 0
    import pyarrow.dataset as ds  # It imports pandas, which text does not wait for.

    parquet = ds.ParquetFileFormat(arrow_extensions_enabled=True, pre_buffer=False)
    formats = {"Parquet": parquet, "Feather": ds.IpcFileFormat(), "ORC": ds.OrcFileFormat()}
    fragment = formats[kind].make_fragment(file)
    batches = fragment.to_batches(batch_size=1 << 13, batch_readahead=1, use_threads=False)
    return batches, fragment.count_rows()


def _in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small batches into blocks, since each block has some fixed costs."""
    waiting, size = [], 0
    for batch in batches:
        waiting.append(batch)
        size += batch.nbytes
        if size >= PIECE_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _texts(path: Path, encoding: str, report: Report) -> Iterator[bytes]:
    """Yield the file in pieces of UTF-8, in which every line ends in a line feed."""
    with decoding(path, encoding, _ENCODING_REPAIR):
        for text, position in whole_lines(path, PIECE_BYTES, MAX_LINE, encoding):
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not text.isascii():  # Files that were joined may each have had a byte-order mark.
                text = text.decode().removeprefix("\ufeff").replace("\n\ufeff", "\n").encode()
            if b"\0" in text:
                with open_text(path, encoding, _ENCODING_REPAIR) as again:
                    line = next(number for number, each in enumerate(again, 1) if "\0" in each)
                raise DataError(
                    f"{path}, line {line} holds a NUL character, so it is not {encoding} text; "
                    f"save it as CSV in that encoding{_ENCODING_REPAIR}"
                )
            yield text if text.endswith(b"\n") else text + b"\n"
            report(position)


def _json_lines(path: Path, texts: Iterable[bytes]) -> Iterator[Batch]:
    """Parse JSON lines in Python, since Arrow's reader would round long ids and rewrite times."""
    names: dict[str, None] = {}
    number = 1
    for text in texts:
        rows, lines = [], []
        for blank, line in re.findall(rb"(\s*+)(.*)", text):
            number += blank.count(b"\n")
            if line:
                rows.append(_json_row(line, f"{path}, line {number}"))
                lines.append(number)
        if lines == [1] and all(isinstance(value, dict | list) for value in rows[0].values()):
            refuse_other_formats(path, "table")  # pandas saves a whole frame as one such line.
        names |= dict.fromkeys(name for row in rows for name in row)
        columns = [_to_arrow([row.get(name) for row in rows], Spelling()) for name in names]
        yield Batch(pa.table(columns, list(names)), np.array(lines))


def _json_row(line: bytes, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place} is not JSON ({error}); put one object on each line") from None
    if not isinstance(row, dict):
        raise DataError(f"{place} is no JSON object; put one object on each line")
    return row


def has_named_columns(rows: Any) -> bool:
    """Return whether `rows` is a frame, one row of a pandas frame, a list of dicts or a dict."""
    if isinstance(rows, list | tuple):
        return all(isinstance(row, Mapping) for row in rows)
    is_a_dict = isinstance(rows, Mapping) and not hasattr(rows, "tocsr")  # SciPy's DOK is one too.
    return is_a_dict or hasattr(rows, "__arrow_c_stream__") or hasattr(type(rows), "columns")


def read_rows(rows: Any, spelling: Spelling) -> Part:
    """Wrap rows in memory as a `Part`. A column is converted only when it is asked for."""
    found = _columns(rows)
    lengths = {len(column) for _, column in found}
    if len(lengths) > 1:
        raise DataError(f"the columns have {sorted(lengths)} values; give each one for each row")
    count = lengths.pop() if lengths else len(rows)
    block = StoredBlock(lambda at: coded(_to_arrow(found[at][1], spelling)), np.arange(count))
    parsed = Parsed([str(name) for name, _ in found], "row")
    return Part(f"the {type(rows).__name__}", parsed, [block] if count else [])


def _columns(rows: Any) -> list[tuple[Any, Any]]:
    if isinstance(rows, list | tuple):
        names = dict.fromkeys(name for row in rows for name in row)
        return [(name, [row.get(name) for row in rows]) for name in names]
    if isinstance(rows, Mapping) or getattr(rows, "ndim", None) == 1:
        are_columns = all(is_a_column(value) for _, value in rows.items())
        return [(name, value if are_columns else [value]) for name, value in rows.items()]
    if hasattr(rows, "iloc"):  # As a stream, pandas would fail on objects in an unused column.
        levels = [name for name in rows.index.names if name not in (None, *rows.columns)]
        return [*rows.items(), *((name, rows.index.get_level_values(name)) for name in levels)]
    if not hasattr(rows, "__arrow_c_stream__"):
        raise DataError(f"a {type(rows).__name__} holds no rows yet; collect it into a frame first")
    table = pa.RecordBatchReader.from_stream(rows).read_all()
    return list(zip(table.column_names, table.columns, strict=True))


def is_a_column(value: Any) -> bool:
    is_one_value = isinstance(value, str | bytes | set | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_one_value


def _to_arrow(column: Any, spelling: Spelling) -> Any:
    """Convert a column to Arrow. Objects that it cannot hold, such as 7 beside "x", become text."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "to_arrow"):  # polars.
        return column.to_arrow()
    if type(getattr(column, "dtype", None)).__name__ == "SparseDtype":  # Arrow refuses pandas'.
        return _to_arrow(column.sparse.to_dense(), spelling)
    # Intervals and periods are objects too, so that they keep the spelling of their CSV files.
    kind = getattr(getattr(column, "dtype", None), "kind", "O")
    is_pandas_text = str(getattr(column, "dtype", "")) in ("str", "string")
    if (kind in "biufmM" and column.ndim == 1) or is_pandas_text:
        return pa.array(column)
    values = list(column)
    if set(map(type, values)) <= _KEPT_BY_ARROW:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    texts = [spelling.text(value).encode(errors="replace") for value in values]
    return pa.array(texts, pa.large_string())
