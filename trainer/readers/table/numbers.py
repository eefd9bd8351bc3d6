"""From a column of numbers to features: one that is standardised, or one for each quantile.

An encoder gives a row for each of a block's texts, and not for each of its rows.
"""

from typing import Any

import numpy as np

from trainer.errors import DataError
from trainer.readers.files import shorten
from trainer.readers.table.cells import Block, Cells, Training
from trainer.readers.table.drift import LARGE_SHIFT, Seen
from trainer.sparse import SparseRows
from trainer.sparse.dataset import FLOAT32_MAX


class Numeric:
    """The number, or its logarithm, less the mean and over the standard deviation."""

    width = 1

    def __init__(
        self,
        column: str,
        mean: float = 0.0,
        deviation: float = 1.0,
        empty: float | None = None,
        is_log: bool = False,
    ) -> None:
        self.column, self.mean, self.deviation, self.is_log = column, mean, deviation, is_log
        self.empty = empty  # The share of training rows that have no value.

    def fit(self, training: Training, decimal: str) -> None:
        known, weights, self.empty = _known_numbers(training, self.column, decimal, self.is_log)
        if not len(known):
            return
        self.mean, extent = float(np.average(known, weights=weights)), np.ptp(known)
        known -= self.mean  # In place, since there is one for each row.
        variance = np.average(np.square(known, out=known), weights=weights)
        self.deviation = float(extent and np.sqrt(variance)) or 1.0

    def encode(self, block: Block, cells: Cells, decimal: str, seen: Seen) -> SparseRows:
        """A missing number takes the mean, and so gives no entry."""
        from trainer.readers.table.row_kernels import standardised

        numbers = checked_numbers(block, cells, self.column, decimal)
        numbers = _logarithm(numbers) if self.is_log else numbers
        scaled, largest, (offsets, columns, values) = standardised(
            numbers, self.mean, self.deviation
        )
        if largest > FLOAT32_MAX:
            raise DataError(
                f"{block.locate_text(cells, (abs(scaled) > FLOAT32_MAX).argmax())}: "
                f"{self.column!r} is too large for float32 once standardised; correct that value"
            )
        empty = int(np.count_nonzero(np.isnan(scaled).take(cells.codes)))
        seen.empty += empty
        if seen.is_judged and empty < len(block):
            may_have_shifted = largest > LARGE_SHIFT
            seen.medians.append(float(np.nanmedian(scaled[cells.codes])) if may_have_shifted else 0)
            seen.counts.append(len(block) - empty)
        return SparseRows(offsets, columns, values, 1)

    def name_of(self, feature: int) -> str:
        return f"log({self.column})" if self.is_log else self.column

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


class Buckets:
    """One feature for each range between the `edges`, and a last one for no value."""

    def __init__(self, column: str, edges: Any = (), empty: float | None = None) -> None:
        self.column, self.empty = column, empty
        self.edges = np.array(edges, np.float64)  # A range includes its upper edge.

    @property
    def width(self) -> int:
        return len(self.edges) + 2

    def fit(self, training: Training, decimal: str, count: int) -> None:
        known, weights, self.empty = _known_numbers(training, self.column, decimal)
        if len(known):
            shares = np.arange(1, count) / count
            edges = np.unique(np.quantile(known, shares, method="inverted_cdf", weights=weights))
            # The largest number's own edge would leave a range that no training row is in.
            below = known[known < known.max()]
            self.edges = np.unique(edges.clip(max=below.max())) if len(below) else edges[:0]

    def encode(self, block: Block, cells: Cells, decimal: str, seen: Seen) -> SparseRows:
        numbers = checked_numbers(block, cells, self.column, decimal)
        is_missing = np.isnan(numbers)
        seen.empty += int(np.count_nonzero(is_missing[cells.codes]))
        ranges = np.where(is_missing, self.width - 1, self.edges.searchsorted(numbers))
        return at_most_one_each(ranges, self.width)

    def name_of(self, feature: int) -> str:
        if feature == self.width - 1:
            return f"{self.column} is missing"
        low = f"{self.edges[feature - 1]:g} < " if feature else ""
        high = f" <= {self.edges[feature]:g}" if feature < len(self.edges) else ""
        return low + self.column + high

    def state(self) -> dict[str, Any]:
        return {"column": self.column, "edges": self.edges.tolist(), "empty": self.empty}


def at_most_one_each(columns: np.ndarray, width: int) -> SparseRows:
    """A row for each of `columns`, with a 1 there. It is empty where that is negative."""
    from trainer.readers.table.row_kernels import single_entries

    offsets, columns, values = single_entries(columns, None)
    return SparseRows(offsets, columns, values, width)


def checked_numbers(block: Block, cells: Cells, column: str, decimal: str) -> np.ndarray:
    """One for each text, which is NaN if it is missing."""
    numbers = cells.texts.numbers(decimal)
    if np.count_nonzero(is_unfit := abs(numbers) > FLOAT32_MAX):
        code = is_unfit.argmax()
        raise DataError(
            f"{block.locate_text(cells, code)}: {shorten(cells.strings[code])} in the numeric "
            f"column {column!r} is not a finite number such as 1234{decimal}5. Empty the cell, "
            "remove any unit or % sign, set the decimal mark as in \"data.decimal=','\", or make "
            f"the column categorical or ignore it, as in 'data.roles={{{column}:categorical}}'"
        )
    return numbers


def _known_numbers(
    training: Training, column: str, decimal: str, is_log: bool = False
) -> tuple[np.ndarray, np.ndarray | None, float]:
    """Those of the training rows that count, their weights, and the share of empty cells."""
    numbers, count, weights = np.empty(training.rows), 0, []
    filled = 0
    for block in training.table.blocks:
        cells = block.cells(column)
        by_text = checked_numbers(block, cells, column, decimal)
        by_row = (_logarithm(by_text) if is_log else by_text)[cells.codes]
        is_known = training.is_chosen[block.rows] & ~np.isnan(by_row)
        filled += int(np.count_nonzero(is_known))
        if training.weights is not None:
            is_known &= training.weights[block.rows] > 0
            weights.append(training.weights[block.rows][is_known].astype(np.float64))
        known = by_row[is_known]
        numbers[count : count + len(known)] = known
        count += len(known)
    return numbers[:count], np.concatenate(weights) if weights else None, 1 - filled / training.rows


def _logarithm(numbers: np.ndarray) -> np.ndarray:
    """ln(1 + x), and its mirror image below zero."""
    return np.copysign(np.log1p(abs(numbers)), numbers)
