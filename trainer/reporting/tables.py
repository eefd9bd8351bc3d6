"""Tables on the screen, as CSV files that are safe to open in a spreadsheet, and as Parquet."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.box
import rich.console
import rich.table

from trainer.utils.output import printable, replacing, writing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def screen() -> rich.console.Console:
    """Return a console that prints users' text as it is, and never wraps lines in a log."""
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-2 <= abs(value) < 1e5 or value == 0 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def columns_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def show_table(rows: Sequence[Mapping[str, Any]]) -> None:
    names = columns_of(rows)
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for name in names:
        is_number = any(isinstance(row.get(name), int | float) for row in rows)
        table.add_column(printable(name), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(short(row.get(name))) for name in names))
    screen().print(table)


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def write_records(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Write a CSV file with a row for each record. It appears whole or not at all."""
    names = columns_of(records)
    rows: list[list[Any]] = [names, *([record.get(name) for name in names] for record in records)]
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def write_columns(path: Path, blocks: Iterable[Mapping[str, Any]]) -> None:
    """Write millions of rows as `write_records` would. A block maps names to arrays or lists."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def lines(columns: Iterable[Any]) -> Any:
        *first, last = (_cells(pa.array(each)) for each in columns)
        ended = pc.binary_join_element_wise(last, "\r\n", "")
        rows = pc.binary_join_element_wise(*first, ended, ",")
        return pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")[0].as_buffer()

    with replacing(path) as partial, partial.open("wb") as file:
        for position, block in enumerate(blocks):
            if position == 0:
                file.write(lines([name] for name in block))
            file.write(lines(block.values()))


def write_parquet(path: Path, blocks: Iterable[Mapping[str, Any]]) -> None:
    """Write the same blocks as Parquet, in which every value stays as it is."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with replacing(path) as partial, contextlib.ExitStack() as stack:
        writer = None
        for rows in map(pa.table, blocks):
            writer = writer or stack.enter_context(pq.ParquetWriter(partial, rows.schema))
            writer.write_table(rows)
        if writer is None:  # An empty file would be no Parquet.
            pq.write_table(pa.table({}), partial)


def _cells(column: Any) -> Any:
    """Convert an Arrow array to the cells of a CSV file, quoted and safe from formulas."""
    import pyarrow as pa
    import pyarrow.compute as pc

    texts = column.cast(pa.string())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return texts
    is_special = pc.match_substring_regex(texts, f'^[{re.escape("".join(_FORMULA))}]|[",\r\n]')
    special = [_quoted(_as_text(text)) for text in texts.filter(is_special).to_pylist()]
    return pc.replace_with_mask(texts, is_special, pa.array(special, pa.string()))


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace('"', '""')) if re.search('[",\r\n]', text) else text


def append_row(path: Path, cells: Iterable[Any]) -> None:
    """Append a row to a CSV file. It appears whole or not at all."""
    line = io.StringIO()
    csv.writer(line).writerow(map(_as_text, cells))
    with writing(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        length = os.fstat(descriptor).st_size
        try:
            with open(descriptor, "a", newline="", encoding="utf-8", closefd=False) as file:
                file.write(line.getvalue())
        except OSError:
            os.ftruncate(descriptor, length)
            raise
        finally:
            os.close(descriptor)
