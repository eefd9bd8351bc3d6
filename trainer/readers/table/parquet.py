"""Parquet files."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import DataError
from trainer.readers.table.cells import connect
from trainer.readers.table.frames import cell_text, with_mark
from trainer.readers.table.store import BLOCK_CELLS, Sink

MAX_CELLS = 1 << 40


def parse_parquet(path: Path, sink: Sink, list_separator: str | None, decimal: str) -> None:
    """Every cell as the text that a CSV file would hold. A list is joined, or else is JSON."""
    import duckdb
    import pyarrow as pa

    with tempfile.TemporaryDirectory() as folder, connect() as database:
        # Under its own name, DuckDB could take the file for a glob.
        link = Path(folder, "table.parquet")
        link.symlink_to(path.resolve())
        try:
            rows = database.read_parquet(str(link), hive_partitioning=False)
            _parse(path, rows, sink, list_separator, decimal)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            reason = str(error).splitlines()[0].replace(str(link), str(path))
            raise DataError(
                f"{path} cannot be read as Parquet ({reason}); write it again"
            ) from None


def _parse(path: Path, rows: Any, sink: Sink, list_separator: str | None, decimal: str) -> None:
    kinds, [(count,)] = list(map(str, rows.types)), rows.count("*").fetchall()
    if count * len(kinds) > MAX_CELLS:
        raise DataError(
            f"{path} has {count * len(kinds):,} cells, and the limit for a file is "
            f"{MAX_CELLS:,}; divide it into parts"
        )
    parsed = sink.begin()
    parsed.header, parsed.unit = list(rows.columns), "row"
    cells = [  # By position: no name enters the SQL.
        f"CAST(#{at} AS VARCHAR[])" if _is_list(kind) else f"coalesce(CAST(#{at} AS VARCHAR), '')"
        for at, kind in enumerate(kinds, 1)
    ]
    done = 0
    for batch in rows.project(", ".join(cells)).to_arrow_reader(max(BLOCK_CELLS // len(cells), 1)):
        columns = [
            _as_text(column, kind, list_separator, decimal)
            for column, kind in zip(batch.columns, kinds, strict=True)
        ]
        places = np.arange(len(batch)) + done + 1
        done += len(batch)
        sink.add(columns, places, path.stat().st_size * done // count)


def _is_list(kind: str) -> bool:
    return kind.endswith("]")


def _as_text(column: Any, kind: str, list_separator: str | None, decimal: str) -> Any:
    import pyarrow as pa

    if _is_list(kind):
        texts = [_list_text(cell, list_separator) for cell in column.to_pylist()]
    elif decimal != "." and kind.startswith(("FLOAT", "DOUBLE", "DECIMAL")):
        texts = [with_mark(cell, decimal) for cell in column.to_pylist()]
    else:
        return column
    return pa.array(texts, pa.string())


def _list_text(cell: list[str | None] | None, separator: str | None) -> str:
    if cell is not None and separator is not None:
        return separator.join(item for item in cell if item is not None)
    return cell_text(cell)
