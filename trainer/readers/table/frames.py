"""Rows in memory, as the cells that a file of them would hold. No frame library is imported."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from trainer.errors import DataError
from trainer.readers.table.cells import Cells, Part, StoredBlock


def has_named_columns(rows: Any) -> bool:
    """Whether it is a frame of pandas, polars or Arrow, a list of dicts, or a dict."""
    if isinstance(rows, list | tuple):
        return all(isinstance(row, Mapping) for row in rows)
    if hasattr(rows, "to_dict") and getattr(rows, "ndim", None) == 1:  # One row of a pandas frame.
        return True
    is_a_dict = isinstance(rows, Mapping) and not hasattr(rows, "tocsr")  # SciPy's DOK is one too.
    return is_a_dict or hasattr(rows, "columns") or hasattr(rows, "column_names")


def read_frame(rows: Any, decimal: str) -> Part:
    """A column is converted only when it is asked for."""
    found = _columns(rows)
    lengths = {len(column) for _, column in found}
    if len(lengths) > 1:
        raise DataError(f"the columns have {sorted(lengths)} values; give each one for each row")
    count = lengths.pop() if lengths else len(rows)

    def column(position: int) -> Cells:
        return Cells.of([cell_text(value, decimal) for value in _values(found[position][1])])

    blocks = [StoredBlock(column, np.arange(count))] if count else []
    return Part(f"the {type(rows).__name__}", [name for name, _ in found], blocks, "row")


def _columns(rows: Any) -> list[tuple[str, Any]]:
    if isinstance(rows, Mapping) or getattr(rows, "ndim", None) == 1:
        are_columns = all(_is_a_column(value) for _, value in rows.items())
        return [(str(name), value if are_columns else [value]) for name, value in rows.items()]
    if isinstance(rows, list | tuple):
        names = dict.fromkeys(name for row in rows for name in row)
        return [(str(name), [row.get(name) for row in rows]) for name in names]
    if hasattr(rows, "column_names"):  # Arrow.
        return [(name, rows[name]) for name in rows.column_names]
    if hasattr(rows, "get_columns"):  # polars.
        return [(column.name, column) for column in rows.get_columns()]
    if not hasattr(rows, "items"):
        raise DataError(f"a {type(rows).__name__} holds no rows yet; collect it into a frame first")
    levels = [name for name in rows.index.names if name is not None and name not in rows.columns]
    indices = [(str(name), rows.index.get_level_values(name)) for name in levels]
    return [(str(name), column) for name, column in rows.items()] + indices


def _is_a_column(value: Any) -> bool:
    is_one_value = isinstance(value, str | bytes | set | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_one_value


def _values(column: Any) -> Any:
    if type(column) is list:
        return column
    methods = [name for name in ("to_pylist", "to_list", "tolist") if hasattr(column, name)]
    values = getattr(column, methods[0])() if methods else column
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    if str(dtype).lower() in ("float32", "float", "float[pyarrow]"):  # Or 0.1 would gain digits.
        return [np.float32(each) if isinstance(each, float) else each for each in values]
    return values


def with_mark(number: str, decimal: str) -> str:
    """A typed number, as the files of a table with this decimal mark hold it."""
    return number if decimal == "." else number.removesuffix(".0").replace(".", decimal)


def cell_text(value: Any, decimal: str = ".") -> str:
    if isinstance(value, str):
        return value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' own two.
        return ""
    if isinstance(value, float | np.floating | Decimal):
        return "" if math.isnan(value) else with_mark(str(value), decimal)
    if isinstance(value, list | tuple | set | np.ndarray):
        return json.dumps([cell_text(item) for item in value], ensure_ascii=False)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
