"""Encodes one served row in plain Python, as arrays would cost it far more than its cells do.

An encoder's `encode_one` takes an ordinary cell. For any other it returns None, and that cell goes
through `encode`, which also owns every error. Both give the same bits.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trainer.readers.columns import sum_repeats
from trainer.readers.tabular.cells import Frame
from trainer.readers.tabular.drift import BlockStats, Drift
from trainer.readers.tabular.encoding import Encoding
from trainer.readers.tabular.sources import is_a_column, read_rows
from trainer.readers.tabular.texts import Spelling
from trainer.sparse import SparseRows

_SCALARS = {type(None), bool, int, float, np.int32, np.int64, np.float64}


def only_row(rows: Any) -> Mapping[str, Any] | None:
    """Return the row, if `rows` with named columns is one dict of values or a list of one."""
    if isinstance(rows, list | tuple):
        return rows[0] if len(rows) == 1 else None
    is_a_row = isinstance(rows, Mapping) and not all(map(is_a_column, rows.values()))
    return rows if is_a_row else None


def encode(
    encoding: Encoding,
    row: Mapping[str, Any],
    given: Any,
    spelling: Spelling,
    optional: Collection[str],
    drift: Drift,
) -> SparseRows:
    """Encode the `only_row` of `given`, and record in `drift` what each column held."""
    columns, values, block = list[int](), list[float](), None
    for encoder, start in zip(encoding.encoders, encoding.starts(), strict=True):
        name, seen = encoder.column, BlockStats(is_wanted=True)
        text = _text(row[name], spelling) if name in row else None
        found = None if text is None else encoder.encode_one(text, spelling.decimal, seen)
        if found is None:
            block = block or Frame([read_rows(given, spelling)], spelling).blocks[0]
            own = encoder.encode(block, block.cells(name, optional), seen)
            found = own.columns.tolist(), own.values.tolist()
        columns += [start + column for column in found[0]]
        values += found[1]
        drift.note_one(name, seen, encoder.empty)
    arrays = np.array([0, len(columns)]), np.array(columns, np.int32), np.array(values, np.float32)
    make = sum_repeats if encoding.is_mixed else SparseRows
    return make(*arrays, encoding.width)


def _text(value: Any, spelling: Spelling) -> str | None:
    """Return the value's text, or None unless it is sure to be the one that Arrow would give."""
    kind = type(value)
    if kind is str:
        text = value
    elif isinstance(value, float) and math.isinf(value):  # It is refused where "inf" is not.
        return None
    elif kind in _SCALARS or (kind is list and set(map(type, value)) in (set(), {str}, {int})):
        text = spelling.text(value)
    else:
        return None
    # This leaves out lone surrogates, which Arrow cannot hold.
    return text.strip() if text.isascii() or text.isprintable() else None
