"""Writes rows from memory as the files that the command reads, so both train through one reader."""

import collections
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import scipy.sparse

from trainer.errors import DataError
from trainer.readers.tabular.cells import loose
from trainer.readers.tabular.sources import has_named_columns, read_rows
from trainer.readers.tabular.texts import Spelling, Texts
from trainer.utils.output import writing


class Examples(NamedTuple):
    features: Any  # An Arrow table, a SciPy matrix or an array.
    labels: np.ndarray
    weights: np.ndarray | None


def column_names(rows: Any) -> list[str] | None:
    """Return a frame's column names, or None for a matrix or a frame that only numbers them."""
    names = list(rows.column_names if _is_arrow(rows) else getattr(rows, "columns", ()))
    if isinstance(rows, list | tuple) and has_named_columns(rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def as_table(frame: Any, names: list[str], decimal: str) -> pa.Table:
    """Convert the named columns just as served rows are. A pandas index comes after those."""
    if len(set(names)) < len(names):
        [(name, count)] = collections.Counter(names).most_common(1)
        raise DataError(f"X has {count} columns named {name!r}; rename one")
    blocks = read_rows(frame, Spelling(decimal)).blocks
    if not blocks:
        raise DataError("X has no rows; give some to train on")
    kinds = frame.schema.types if _is_arrow(frame) else list(getattr(frame, "dtypes", ()))
    columns = []
    for at in range(len(names)):
        values, codes = blocks[0].column(at)
        if kinds and str(kinds[at]).lower().startswith(("categor", "dictionary", "enum")):
            # Parquet keeps that type only for texts.
            columns.append(Texts(values, Spelling(decimal)).array.take(codes).dictionary_encode())
        else:
            columns.append(values.take(codes))
    return pa.table(columns, names)


def _is_arrow(rows: Any) -> bool:
    return isinstance(rows, pa.Table | pa.RecordBatch)


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return the name, with a number after it if a reader would confuse it with another."""
    known = set(map(loose, taken))
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if loose(each) not in known)


def write(examples: Examples, folder: Path, label: str | None, weight: str | None) -> Path:
    """Write the examples, and return the path for `data.train`. A table takes the two names."""
    features, labels, weights = examples
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(features, pa.Table):
            table = features.append_column(label, pa.array(labels))
            if weights is not None:
                table = table.append_column(weight, pa.array(weights))
            pyarrow.parquet.write_table(table, folder / "train.parquet")
            return folder / "train.parquet"
        matrix = scipy.sparse.csr_array(features)
        scipy.sparse.save_npz(folder / "train.npz", matrix, compressed=False)
        np.save(folder / "train.labels.npy", labels)
        if weights is not None:
            np.savetxt(folder / "train.npz.weight", weights)
        return folder / "train.npz"
