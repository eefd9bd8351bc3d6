"""Reports how later rows differ from those that the encoding was fitted on."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

log = logging.getLogger("trainer")

_LARGE_SHARE = 0.2
LARGE_SHIFT = 3.0  # In standard deviations.
_COLUMNS_SHOWN = 10


@dataclasses.dataclass
class BlockStats:
    """Counts the rows of one block in which one encoder found empty, unseen or numeric cells."""

    is_wanted: bool  # If false, encoders may skip the counting.
    empty: int = 0
    unseen: int = 0
    numbers: int = 0
    median: float = 0.0  # In deviations from the mean. Set only if half the numbers are far off.


class Drift:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        # By column, since text may have two encoders.
        self._unseen: dict[str, int] = {}
        self._empty: dict[str, int] = {}
        self._shifts: dict[str, float] = {}

    def note(self, column: str, blocks: Sequence[BlockStats], usually_empty: float | None) -> None:
        """Record a column's drift. Without `usually_empty`, only a wholly empty one counts."""
        unseen, empty = sum(each.unseen for each in blocks), sum(each.empty for each in blocks)
        self._unseen[column] = min(unseen, self._unseen.get(column, unseen))
        is_wholly_empty = empty == self.rows and usually_empty != 1
        has_grown = usually_empty is not None and empty / self.rows >= usually_empty + _LARGE_SHARE
        if is_wholly_empty or has_grown:
            self._empty[column] = empty
        if any(abs(each.median) > LARGE_SHIFT for each in blocks):
            medians, counts = [each.median for each in blocks], [each.numbers for each in blocks]
            median = np.quantile(medians, 0.5, method="inverted_cdf", weights=counts)
            if abs(median) > LARGE_SHIFT:
                self._shifts[column] = float(median)

    def note_one(self, column: str, seen: BlockStats, usually_empty: float | None) -> None:
        """Do as `note` does for a single row, which mostly has nothing to record."""
        if seen.unseen or seen.empty or column in self._unseen:
            self.note(column, [seen], usually_empty)
            return
        self._unseen[column] = 0
        if abs(seen.median) > LARGE_SHIFT:
            self._shifts[column] = seen.median

    def has_findings(self) -> bool:
        return bool(self._empty or self._shifts) or any(self._unseen.values())

    def drop_reported(self, reported: set[tuple[str, str]]) -> None:
        """Drop the findings that are in `reported`, and add the others to it."""
        kinds: dict[str, Any] = {
            "unseen": self._unseen,
            "empty": self._empty,
            "shift": self._shifts,
        }
        for kind, findings in kinds.items():
            for column in [column for column, amount in findings.items() if amount]:
                if (kind, column) in reported:
                    del findings[column]
                reported.add((kind, column))

    def report(self, name: str) -> None:
        if unseen := {column: rows for column, rows in self._unseen.items() if rows}:
            is_large = max(unseen.values()) >= _LARGE_SHARE * self.rows
            (log.warning if is_large else log.info)(
                f"{name}: rows that hold nothing that was seen in training, by column: "
                f"{self._shares(unseen)}. The model has learned nothing about such values"
            )
        if self._empty:
            log.warning(
                f"{name}: more rows are empty than in training, by column: "
                f"{self._shares(self._empty)}. Check how the data was exported"
            )
        for column, median in list(self._shifts.items())[:_COLUMNS_SHOWN]:
            log.warning(
                f"{name}: the median of {column!r} lies {abs(median):,.1f} standard deviations "
                "from the training mean. Check its unit"
            )

    def _shares(self, counts: dict[str, int]) -> str:
        largest = sorted(counts.items(), key=lambda item: -item[1])[:_COLUMNS_SHOWN]
        shown = [f"{c!r} {n:,} of {self.rows:,} ({n / self.rows:.0%})" for c, n in largest]
        more = len(counts) - len(shown)
        return ", ".join(shown) + (f", and {more:,} more" if more else "")
