"""Encodes a column of numbers or vectors, by standardising it or by its quantiles.

An encoder returns a row for each of a block's distinct texts, and not for each of its rows.
"""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from trainer.readers.tabular import values
from trainer.readers.tabular.cells import Block, Cells, Training, override
from trainer.readers.tabular.drift import LARGE_SHIFT, BlockStats
from trainer.readers.tabular.row_kernels import single_entries, standardised
from trainer.sparse import SparseRows
from trainer.sparse.dataset import FLOAT32_MAX

Features = tuple[list[int], list[float]]  # Of one cell: its sorted columns, and their values.
_TINY = 1e-37  # Near the least that float32 holds.


@dataclasses.dataclass
class Numeric:
    """Encodes a number, or its logarithm, as one standardised feature."""

    column: str
    mean: float = 0.0
    deviation: float = 1.0
    is_log: bool = False
    empty: float | None = None  # The share of training rows that have no value.
    width: ClassVar[int] = 1

    def fit(self, training: Training) -> None:
        known, weights, self.empty = _known_numbers(training, self.column, self.is_log)
        if not len(known):
            return
        self.mean = float(np.average(known, weights=weights))
        variance = np.average(np.square(known - self.mean), weights=weights)
        self.deviation = float(np.ptp(known) and np.sqrt(variance)) or 1.0

    def encode(self, block: Block, cells: Cells, seen: BlockStats) -> SparseRows:
        """Standardise the cells. A missing number takes the mean, and so gives no entry."""
        numbers = checked_numbers(block, cells, self.column)
        numbers = _logarithm(numbers) if self.is_log else numbers
        scaled, largest, entries = standardised(numbers, self.mean, self.deviation)
        if largest > FLOAT32_MAX:
            problem = f"in {self.column!r} is too large for float32 once standardised; correct it"
            raise block.fault(cells, (abs(scaled) > FLOAT32_MAX).argmax(), problem)
        if seen.is_wanted:
            repeats = np.bincount(cells.codes, minlength=len(scaled))
            seen.empty = int(repeats[np.isnan(scaled)].sum())
            seen.numbers = len(block) - seen.empty
            if 2 * repeats[abs(scaled) > LARGE_SHIFT].sum() >= seen.numbers > 0:
                seen.median = float(np.nanmedian(scaled[cells.codes]))
        offsets, columns, amounts = entries
        return SparseRows(offsets, columns, amounts, 1)

    def encode_one(self, text: str, decimal: str, seen: BlockStats) -> Features | None:
        if (number := _plain_number(text, decimal)) is None:
            return None
        if math.isnan(number):
            seen.empty = 1
            return [], []
        if self.is_log:  # Python's logarithm may differ from NumPy's in the last bit.
            number = math.copysign(np.log1p(abs(number)), number)
        if (scaled := (number - self.mean) / self.deviation) == 0:
            return [], []
        seen.numbers, seen.median = 1, scaled
        return ([0], [scaled]) if _TINY < abs(scaled) <= FLOAT32_MAX else None

    def name_of(self, feature: int) -> str:
        return f"log({self.column})" if self.is_log else self.column

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


class Buckets:
    """Encodes a number one-hot by its range between the `edges`. The last feature means missing."""

    def __init__(self, column: str, edges: Any = (), empty: float | None = None) -> None:
        self.column, self.empty = column, empty
        self.edges = np.array(edges, np.float64)  # A range includes its upper edge.

    @property
    def width(self) -> int:
        return len(self.edges) + 2

    def fit(self, training: Training, count: int) -> None:
        known, weights, self.empty = _known_numbers(training, self.column)
        if len(known):
            shares = np.arange(1, count) / count
            edges = np.unique(np.quantile(known, shares, method="inverted_cdf", weights=weights))
            # The largest number's own edge would leave a range that no training row is in.
            below = known[known < known.max()]
            self.edges = np.unique(edges.clip(max=below.max())) if len(below) else edges[:0]

    def encode(self, block: Block, cells: Cells, seen: BlockStats) -> SparseRows:
        numbers = checked_numbers(block, cells, self.column)
        is_missing = np.isnan(numbers)
        seen.empty += int(np.count_nonzero(is_missing[cells.codes]))
        ranges = np.where(is_missing, self.width - 1, self.edges.searchsorted(numbers))
        return at_most_one_each(ranges, self.width)

    def encode_one(self, text: str, decimal: str, seen: BlockStats) -> Features | None:
        if (number := _plain_number(text, decimal)) is None:
            return None
        seen.empty = int(math.isnan(number))
        return [self.width - 1 if seen.empty else int(self.edges.searchsorted(number))], [1.0]

    def name_of(self, feature: int) -> str:
        if feature == self.width - 1:
            return f"{self.column} is missing"
        low = f"{self.edges[feature - 1]:g} < " if feature else ""
        high = f" <= {self.edges[feature]:g}" if feature < len(self.edges) else ""
        return low + self.column + high

    def state(self) -> dict[str, Any]:
        return {"column": self.column, "edges": self.edges.tolist(), "empty": self.empty}


class Vector:
    """Encodes lists of numbers of one length, standardising each position as a column would be."""

    def __init__(
        self, column: str, means: Any = (), deviations: Any = (), empty: float | None = None
    ) -> None:
        self.column, self.empty = column, empty
        self.means, self.deviations = np.array(means, np.float64), np.array(deviations, np.float64)

    @property
    def width(self) -> int:
        return len(self.means)

    def fit(self, training: Training) -> None:
        sums, filled = np.zeros((3, 1)), 0  # Of the weights, the numbers and their squares.
        for block in training.frame.blocks:
            cells = block.cells(self.column)
            vectors = self._matrix(block, cells)
            if not self.width:
                continue
            (rows, weight), known = training.weigh(block, cells), ~np.isnan(vectors)
            # Sums are taken around the first vector, or a large mean would eat the digits.
            centred = np.where(known, vectors - self.means, 0)
            sums = sums + np.array([weight @ known, weight @ centred, weight @ centred**2])
            filled += int(rows[known.any(1)].sum())
        shift, square = sums[1:] / np.where(sums[0] > 0, sums[0], 1)
        self.means, self.empty = self.means + shift, 1 - filled / training.rows
        variances = np.broadcast_to(square - shift**2, self.means.shape)
        self.deviations = np.sqrt(np.where(variances > 1e-12 * square, variances, 1))

    def encode(self, block: Block, cells: Cells, seen: BlockStats) -> SparseRows:
        """Standardise the cells. A missing vector or number takes the mean, and gives no entry."""
        scaled = (self._matrix(block, cells) - self.means) / self.deviations
        seen.empty += int(np.count_nonzero(np.isnan(scaled).all(1)[cells.codes]))
        return SparseRows.from_scipy(np.nan_to_num(scaled))

    def encode_one(self, text: str, decimal: str, seen: BlockStats) -> Features | None:
        """Leave the cell to `encode`, since a vector is an array's worth of work by itself."""
        return None

    def _matrix(self, block: Block, cells: Cells) -> np.ndarray:
        """Return a row of numbers for each text. The first vector of a fit sets the width."""
        lengths, numbers = cells.texts.vectors()
        if self.empty is None and not self.width and lengths.any():
            self.means = np.nan_to_num(numbers[: lengths[lengths > 0][0]]).astype(np.float64)
        is_unfit = (lengths > 0) & (lengths != self.width)
        is_unfit[np.arange(len(lengths)).repeat(lengths)[np.isinf(numbers)]] = True
        if is_unfit.any():
            problem = f"in {self.column!r} is not a list of {self.width} finite numbers; correct it"
            raise block.fault(cells, is_unfit.argmax(), problem)
        matrix = np.full((len(lengths), self.width), np.nan)
        matrix[lengths > 0] = numbers.reshape(np.count_nonzero(lengths), self.width)
        return matrix

    def name_of(self, feature: int) -> str:
        return f"{self.column}[{feature}]"

    def state(self) -> dict[str, Any]:
        return vars(self) | {"means": self.means.tolist(), "deviations": self.deviations.tolist()}


def at_most_one_each(columns: np.ndarray, width: int) -> SparseRows:
    """Return a one-hot row for each of `columns`, or an empty row where it is negative."""
    offsets, columns, ones = single_entries(columns, None)
    return SparseRows(offsets, columns, ones, width)


def _plain_number(text: str, decimal: str) -> float | None:
    """Return the text's number, NaN if it is missing, or None if `checked_numbers` refuses it."""
    number = values.read_number(text, decimal)
    return None if number is None or abs(number) > FLOAT32_MAX else number


def checked_numbers(block: Block, cells: Cells, column: str) -> np.ndarray:
    """Return each text's number, or NaN if it is missing. Any other text is refused."""
    numbers = cells.texts.numbers()
    if np.count_nonzero(is_unfit := abs(numbers) > FLOAT32_MAX):
        raise block.fault(
            cells,
            is_unfit.argmax(),
            f"in the numeric column {column!r} is not a finite number such as "
            f"1234{block.spelling.decimal}5. Empty the cell, remove any unit, % or thousands "
            "separator, or drop the row if it is a heading. For a decimal comma, set "
            f"\"data.decimal=','\"; if these are no amounts, {override(column, 'categorical')}",
        )
    return numbers


def _known_numbers(
    training: Training, column: str, is_log: bool = False
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the training rows' numbers that have weight, their weights, and the empty share."""
    numbers, weights, filled = [], [], 0
    for block in training.frame.blocks:
        cells = block.cells(column)
        own, (rows, weight) = checked_numbers(block, cells, column), training.weigh(block, cells)
        filled += int(rows[~np.isnan(own)].sum())
        is_known = ~np.isnan(own) & (weight > 0)
        numbers.append(_logarithm(own[is_known]) if is_log else own[is_known])
        weights.append(weight[is_known])
    return np.concatenate(numbers), np.concatenate(weights), 1 - filled / training.rows


def _logarithm(numbers: np.ndarray) -> np.ndarray:
    """Return ln(1 + x), mirrored below zero."""
    return np.copysign(np.log1p(abs(numbers)), numbers)
