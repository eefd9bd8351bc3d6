"""Parquet files."""

import tempfile
from pathlib import Path

import numpy as np

from trainer.errors import DataError
from trainer.readers.table.cells import Part, connect, pack
from trainer.readers.table.frames import cell_text, with_mark

MAX_CELLS = 1 << 29
_FILE = "FROM read_parquet($path, hive_partitioning = false)"


def read_parquet(path: Path, list_separator: str | None, decimal: str) -> Part:
    """Every cell as the text that a CSV file would hold. A list is joined, or else is JSON."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder, connect() as database:
        # Under its own name, DuckDB could take the file for a glob.
        link = Path(folder, "table.parquet")
        link.symlink_to(path.resolve())
        given = {"path": str(link)}
        try:
            schema = database.execute(f"DESCRIBE SELECT * {_FILE}", given).fetchall()
            [(count,)] = database.execute(f"SELECT count(*) {_FILE}", given).fetchall()
            if count * len(schema) > MAX_CELLS:
                raise DataError(
                    f"{path} has {count * len(schema):,} cells, and the limit for a table is "
                    f"{MAX_CELLS:,}; convert it to LIBSVM"
                )
            are_lists = [kind.endswith("]") for _, kind, *_ in schema]
            cells = [  # By position: no name enters the SQL.
                f"CAST(#{at} AS VARCHAR[])" if is_list else f"coalesce(CAST(#{at} AS VARCHAR), '')"
                for at, is_list in enumerate(are_lists, 1)
            ]
            result = database.execute(f"SELECT {', '.join(cells)} {_FILE}", given)
            records = iter(result.fetchone, None)
            if any(are_lists):
                records = ([_text(cell, list_separator) for cell in row] for row in records)
            rows = pack(records, len(cells))
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(link), str(path))
            raise DataError(
                f"{path} cannot be read as Parquet ({reason}); write it again"
            ) from None
    for at, (_, kind, *_) in enumerate(schema):
        if decimal != "." and kind.startswith(("FLOAT", "DOUBLE", "DECIMAL")) and not are_lists[at]:
            rows[:, at] = [with_mark(cell, decimal) for cell in rows[:, at]]
    return Part(path, [name for name, *_ in schema], rows, np.arange(1, count + 1), "row")


def _text(cell: str | list[str | None] | None, list_separator: str | None) -> str:
    if isinstance(cell, list) and list_separator is not None:
        return list_separator.join(item for item in cell if item is not None)
    return cell_text(cell)
