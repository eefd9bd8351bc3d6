"""Keeps a frame's categories from being read as amounts, since a file would not show their type."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from trainer.readers.labels import NUMBER
from trainer.readers.tabular.cells import loose

_LISTS = "data.numeric", "data.categorical", "data.text"  # With any of these, no role is inferred.
_NAMING = "data.ignore", "data.weight", "data.group"


def roles_of_categories(frame: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return keys that make a column of numbered categories categorical, unless it has a role."""
    roles = keys.get("data.roles") or {}
    if any(map(keys.get, _LISTS)) or not isinstance(roles, Mapping):
        return {}
    named = [*roles, *(key.removeprefix("data.roles.") for key in keys if "data.roles." in key)]
    for value in filter(None, map(keys.get, _NAMING)):
        named += [value] if isinstance(value, str) else value

    def is_named(column: str) -> bool:
        return any(
            loose(column) == loose(each) or fnmatch.fnmatchcase(column.lower(), each.lower())
            for each in map(str, named)
        )

    added = {name: "categorical" for name in _numbered_categories(frame) if not is_named(name)}
    return {"data.roles": {**roles, **added}} if added else {}


def _numbered_categories(frame: Any) -> Iterator[str]:
    """Yield the pandas, polars or Arrow columns of a categorical type that hold only numbers."""
    if hasattr(frame, "iloc"):
        columns = [(n, each.cat.categories) for n, each in frame.items() if hasattr(each, "cat")]
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        kinds = [each.name for each in table.schema if pa.types.is_dictionary(each.type)]
        columns = [(name, table[name].unique().drop_null().to_pylist()) for name in kinds]
    else:
        return
    for name, values in columns:
        if isinstance(name, str) and all(NUMBER.fullmatch(str(each)) for each in values):
            yield name
