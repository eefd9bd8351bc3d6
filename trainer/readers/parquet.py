"""Parquet files."""

import tempfile
from pathlib import Path

import numpy as np

from trainer.errors import DataError
from trainer.readers.cells import Part, connect, pack

MAX_CELLS = 1 << 29
_FILE = "FROM read_parquet($path, hive_partitioning = false)"


def read_parquet(path: Path, list_separator: str) -> Part:
    """Every cell as the text that a CSV file would hold. A list's items are joined."""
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
            cells = []
            for at, (_, kind, *_) in enumerate(schema, 1):  # By position: no name enters the SQL.
                cell = f"#{at}"
                if kind.endswith("[]"):
                    cell, given["joint"] = f"array_to_string({cell}, $joint)", list_separator
                cells.append(f"coalesce(CAST({cell} AS VARCHAR), '')")
            result = database.execute(f"SELECT {', '.join(cells)} {_FILE}", given)
            rows = pack(iter(result.fetchone, None), len(cells))
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(link), str(path))
            raise DataError(
                f"{path} cannot be read as Parquet ({reason}); write it again"
            ) from None
    return Part(path, [name for name, *_ in schema], rows, np.arange(1, count + 1), "row")
