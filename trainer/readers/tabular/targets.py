"""Reads each row's label, weight and group, and drops rows of totals."""

import collections
import dataclasses
import itertools
import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import DataError
from trainer.readers.columns import take_rows
from trainer.readers.files import shorten
from trainer.readers.labels import REAL_KINDS, Labels, may_be_one_name
from trainer.readers.tabular.cells import Block, Cells, Frame, Part
from trainer.readers.tabular.texts import Texts
from trainer.readers.tabular.values import NULLS, category
from trainer.sparse.dataset import FLOAT32_MAX
from trainer.sparse.order import numbered_by_first_row

log = logging.getLogger("trainer")

_RATE = re.compile(r"[01],[0-9]+(?:[eE]-[0-9]+)?")
# Arrow's \b knows only ASCII letters, and would find "sum" in "résumé".
_SUMMARY = r"(?i)(?:^|[^\pL\pN_])(?:(?:sub)?totals?|sum|average|mean)(?:$|[^\pL\pN_])"
_FEWEST_TO_SUM = 10  # Fewer numbers may add up to the next by chance.


def read_labels(
    frame: Frame, column: str, kind: str, separator: str, parses_lists: bool, are_ids: bool
) -> Labels:
    rules = parses_lists, are_ids
    parts: list[Labels] = []  # The labels of each block's distinct texts, which `picks` indexes.
    picks, count = np.empty(len(frame), np.int64), 0
    between, has_comma = separator if kind == "sets" else None, frame.spelling.decimal == ","
    for block in frame.blocks:
        texts, codes = block.cells(column)
        if are_ids:
            _check_ids(block, Cells(texts, codes), column, separator)
        if kind in REAL_KINDS and np.isfinite(numbers := texts.numbers()).all():
            labels = Labels(np.arange(len(texts) + 1), numbers, frame.name, block.locate)
        else:
            cells = texts.strings
            if has_comma and kind in REAL_KINDS:  # Swapped, so that a point is no decimal mark.
                cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
            elif has_comma and kind == "classes":
                cells = [c.replace(",", ".") if _RATE.fullmatch(c) else c for c in cells]
            labels = Labels.from_cells(cells, between, frame.name, block.locate, *rules)
        picks[block.rows] = codes + np.int64(count)
        parts.append(labels)
        count += len(texts)
    by_text = Labels.join(parts)
    if (np.diff(by_text.offsets) == 1).all():
        offsets, values = np.arange(len(frame) + 1), by_text.values[picks]
    else:
        offsets, values = take_rows(by_text.offsets, by_text.values, picks)
    return dataclasses.replace(by_text, offsets=offsets, values=values, locate=frame.locate)


def _check_ids(block: Block, cells: Cells, column: str, separator: str) -> None:
    block.refuse_rounded(cells, column)
    for code, text in enumerate(cells.texts.strings):
        if may_be_one_name(text, separator):
            raise block.fault(
                cells,
                code,
                "may be a list or one name. Write lists as a,b or as ['a', 'b']; "
                "for a name, set data.label_separator to a character that no name has",
            )


def read_weights(frame: Frame, column: str) -> np.ndarray:
    weights = np.concatenate([_weights(block, column) for block in frame.blocks])
    if not weights.any():
        raise DataError(f"{frame.name}: every weight in {column!r} is 0; check data.weight")
    return weights


def _weights(block: Block, column: str) -> np.ndarray:
    cells = block.cells(column)
    weights = cells.texts.numbers()
    if not (is_fit := (weights >= 0) & (weights <= FLOAT32_MAX)).all():
        code = int(is_fit.argmin())
        raise DataError(
            f"{block.locate_text(cells, code)}: the weight {shorten(cells.texts.string(code))} in "
            f"{column!r} is not a number from 0 up, such as 2{block.spelling.decimal}5; give each "
            "row one"
        )
    return weights.astype(np.float32)[cells.codes]


def read_groups(frame: Frame, column: str, is_needed: bool, is_checked: bool) -> np.ndarray:
    """Return each row's group, numbered from 0 in the order of their first rows.

    Unless a group `is_needed`, a row that has none is a group of its own.
    """
    numbers = {"": -1}
    groups = []
    for block in frame.blocks:
        cells = block.cells(column)
        names = [category(text, is_exact=True) for text in cells.texts.strings]
        names = ["" if name.casefold() in NULLS else name for name in names]
        if is_needed and "" in names:
            raise DataError(
                f"{block.locate_text(cells, names.index(''))}: the row has no group in "
                f"{column!r}; give it one, or drop it"
            )
        if is_needed and is_checked:
            block.refuse_rounded(cells, column)
        own = [numbers.setdefault(name, len(numbers)) for name in names]
        groups.append(np.array(own)[cells.codes])
    joined = np.concatenate(groups)
    return numbered_by_first_row(np.where(joined < 0, -np.arange(len(joined)), joined))


def without_totals(frame: Frame) -> Frame:
    """Drop the rows of totals from each file: at its end, at its start, or above added rows."""
    parts = list(frame.parts)
    for at, end in itertools.product(range(len(parts)), (-1, 0, None)):
        if len(part := parts[at]) <= 2:
            continue
        own = Frame([part], frame.spelling)
        if (is_total := _totals_within(own) if end is None else _totals(own, end)) is None:
            continue
        more = f", with {count - 1:,} like it" if (count := is_total.sum()) > 1 else ""
        where = own.locate(int(np.flatnonzero(is_total)[end or 0]))
        log.warning(f"{where} is a row of totals, and is left out{more}")
        kept = [each for each in own.blocks if not is_total[each.rows].all()]
        blocks = [each.stored.only(~is_total[each.rows]) for each in kept]
        parts[at] = Part(part.path, part.parsed, blocks, part.partitions)
    return Frame(parts, frame.spelling, frame.size)


def _totals(frame: Frame, end: int) -> np.ndarray | None:
    """Mark the rows that only sum up the others, if the row at that `end` is one of them.

    If it has a word such as Total or Average, one column must add up. Otherwise all must.
    """
    cells = {}
    for name in _plain_columns(frame):
        texts, codes = frame.blocks[end].cells(name)
        cells[name] = texts.take([codes[end]])
    of_numbers = [name for name, cell in cells.items() if np.isfinite(cell.numbers()[0])]
    of_words = [name for name, cell in cells.items() if _are_summaries(cell)[0]]
    is_end = np.arange(len(frame)) == end % len(frame)
    for name in of_words:
        for rows in (_summary_rows(frame, name), is_end):
            if any(all(_holds_sum(frame, column, rows)) for column in of_numbers):
                return rows
    if len(frame) > _FEWEST_TO_SUM and all(_holds_sum(frame, n, is_end)[0] for n in of_numbers):
        return is_end if any(_holds_sum(frame, n, is_end)[1] for n in of_numbers) else None
    return None


def _totals_within(frame: Frame) -> np.ndarray | None:
    """Mark the rows that begin with a word such as Total, if one sums up the rows above it."""
    names = _plain_columns(frame)
    if not names or not (says_so := _summary_rows(frame, names[0])).any():
        return None
    for name in names[1:]:
        numbers = np.nan_to_num(_numbers(frame, name), posinf=0, neginf=0)
        rest = np.where(says_so, 0, numbers)
        is_long = np.cumsum(rest != 0) >= _FEWEST_TO_SUM
        stands_out = abs(numbers) > 2 * abs(rest).max()
        if (says_so & is_long & stands_out & np.isclose(numbers, rest.cumsum(), rtol=1e-4)).any():
            return says_so
    return None


def _plain_columns(frame: Frame) -> list[str]:
    """List the columns that have a name of their own, and hold no lists or records."""
    counts = collections.Counter(frame.first.parsed.header)
    names = [name for name, count in counts.items() if name and count == 1]
    return [n for n in names if not pa.types.is_nested(frame.blocks[0].cells(n).texts.values.type)]


def _summary_rows(frame: Frame, column: str) -> np.ndarray:
    """Mark the rows whose cell in that column has a word such as Total."""
    return np.concatenate([_are_summaries(texts)[codes] for texts, codes in frame.column(column)])


def _are_summaries(texts: Texts) -> np.ndarray:
    return pc.match_substring_regex(texts.array, _SUMMARY).to_numpy(zero_copy_only=False)


def _numbers(frame: Frame, column: str) -> np.ndarray:
    return np.concatenate([texts.numbers()[codes] for texts, codes in frame.column(column)])


def _holds_sum(frame: Frame, column: str, rows: np.ndarray) -> tuple[bool, bool]:
    """Return whether one of the `rows` holds the sum of the rest, and whether it stands out."""
    numbers = _numbers(frame, column)
    rest = numbers[~rows & np.isfinite(numbers)]
    is_sum = np.isclose(numbers[rows], rest.sum(), rtol=1e-4).any()
    return bool(is_sum), bool(abs(rest.sum()) > 2 * abs(rest).max(initial=0))
