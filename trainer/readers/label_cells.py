"""The labels in one cell or line, which may be a list as Python, NumPy, JSON or R writes it."""

import ast
import contextlib
import json
import re
import unicodedata
import warnings

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMBER = r"[+-]?[0-9]+(?:\.[0-9]*)?"
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|{_NUMBER})\)?(?:[\s,]++|\Z)", re.DOTALL)
_WRAPPED = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set|list|character)?\((.*)\)", re.DOTALL)


def split_labels(cell: str, separator: str | None, parses_lists: bool) -> list[str]:
    """With no separator, the cell is one label."""
    cell = cell.strip()
    if separator is None:
        parts = [cell]
    elif parses_lists and (items := _literal_items(cell)) is not None:
        parts = [item.strip() for item in items]
    elif cell.startswith("[") and cell.endswith("]"):
        parts = [part.strip().strip("'\"") for part in cell[1:-1].split(separator)]
    else:
        parts = [part.strip() for part in cell.split(separator)]
    return [unicodedata.normalize("NFC", part) for part in parts if part]


def split_items(cell: str, separators: str) -> list[str]:
    """Those of a written list, or else what lies between any of the separators."""
    items = _literal_items(cell)
    if items is None:
        is_wrapped = cell.startswith("[") and cell.endswith("]")
        items = re.split(f"[{re.escape(separators)}]", cell[1:-1] if is_wrapped else cell)
    return [item.strip() for item in items]


def _literal_items(cell: str) -> list[str] | None:
    """None unless it is a list, tuple or set of quoted texts or of numbers."""
    if cell == "character(0)":
        return []
    if not (wrapped := _WRAPPED.fullmatch(cell)):
        return None
    inside = next(group for group in wrapped.groups() if group is not None).strip()
    items, position = [], 0
    while position < len(inside):
        if not (item := _ITEM.match(inside, position)):
            return None
        items.append(_unquoted(item[1]))
        position = item.end()
    return items


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item
    if "\\" in item:
        with contextlib.suppress(ValueError):
            return json.loads(item)
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(item)
    return item[1:-1]
