"""The columns that say what to learn from a row: its label, its weight and its group."""

import dataclasses
import re

import numpy as np

from trainer.errors import DataError
from trainer.readers.columns import take_rows
from trainer.readers.files import shorten
from trainer.readers.labels import REAL_KINDS, Labels, as_numbers
from trainer.readers.table.cells import Block, Table
from trainer.readers.table.values import NULLS, categories
from trainer.sparse.dataset import FLOAT32_MAX

_RATE = re.compile(r"[01],[0-9]+(?:[eE]-[0-9]+)?")


def read_labels(
    table: Table, column: str, kind: str, separator: str, decimal: str, parses_lists: bool
) -> Labels:
    parts: list[Labels] = []  # Of each block's distinct texts, from which the rows pick.
    picks, count = np.empty(len(table), np.int64), 0
    between = separator if kind == "sets" else None
    for block in table.blocks:
        cells = block.cells(column)
        texts = cells.strings
        if kind in REAL_KINDS:
            texts = [text.replace("\N{MINUS SIGN}", "-") for text in texts]
            if decimal == ",":  # Swapped, so that a point is not taken for the decimal mark.
                texts = [text.translate(str.maketrans(",.", ".,")) for text in texts]
        elif kind == "classes" and decimal == ",":
            texts = [text.replace(",", ".") if _RATE.fullmatch(text) else text for text in texts]
        labels = Labels.from_cells(texts, between, table.name, block.locate, parses_lists)
        if kind in REAL_KINDS and np.isfinite(numbers := as_numbers(labels)).all():
            labels = dataclasses.replace(labels, values=numbers, texts=None)  # They take less room.
        picks[block.rows] = cells.codes + np.int64(count)
        parts.append(labels)
        count += len(texts)
    by_text = Labels.join(parts)
    if (np.diff(by_text.offsets) == 1).all():
        offsets, values = np.arange(len(table) + 1), by_text.values[picks]
    else:
        offsets, values = take_rows(by_text.offsets, by_text.values, picks)
    return dataclasses.replace(by_text, offsets=offsets, values=values, locate=table.locate)


def read_weights(table: Table, column: str, decimal: str) -> np.ndarray:
    weights = np.concatenate([_weights(block, column, decimal) for block in table.blocks])
    if not weights.any():
        raise DataError(f"{table.name}: every weight in {column!r} is 0; check data.weight")
    return weights


def _weights(block: Block, column: str, decimal: str) -> np.ndarray:
    cells = block.cells(column)
    weights = cells.texts.numbers(decimal)
    if not (is_fit := (weights >= 0) & (weights <= FLOAT32_MAX)).all():
        code = is_fit.argmin()
        raise DataError(
            f"{block.locate_text(cells, code)}: the weight {shorten(cells.strings[code])} in "
            f"{column!r} is not a number from 0 up, such as 2{decimal}5; give each row one"
        )
    return weights.astype(np.float32)[cells.codes]


def read_groups(table: Table, column: str) -> np.ndarray:
    """Each row's group, numbered from 0 in the order of their first rows."""
    numbers: dict[str, int] = {}
    groups = []
    for block in table.blocks:
        cells = block.cells(column)
        names = categories(cells.strings, is_exact=True)
        if missing := [code for code, name in enumerate(names) if name.casefold() in NULLS]:
            raise DataError(
                f"{block.locate_text(cells, missing[0])}: the row has no group in {column!r}; "
                "give it one, or drop it"
            )
        groups.append(
            np.array([numbers.setdefault(name, len(numbers)) for name in names])[cells.codes]
        )
    return np.concatenate(groups)
