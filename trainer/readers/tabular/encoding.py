"""Encodes a frame as features: its numbers, then its buckets, categories, lists and text."""

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.batches.shards import even_shares
from trainer.errors import ConfigError
from trainer.readers.cache import scratch_rows
from trainer.readers.columns import stack, sum_repeats
from trainer.readers.progress import progress
from trainer.readers.tabular.cells import Block, Frame, Training
from trainer.readers.tabular.drift import BlockStats, Drift
from trainer.readers.tabular.numbers import Buckets, Numeric, Vector
from trainer.readers.tabular.row_kernels import Entries, assemble_rows
from trainer.readers.tabular.terms import Terms
from trainer.readers.tabular.threads import in_threads
from trainer.sparse import SparseRows

_ROWS_AT_ONCE = 1 << 13  # They are still in the processor's cache when they are written out.


class Options(NamedTuple):
    hash_features: int | None
    by_field: bool
    min_count: int
    buckets: int


@dataclasses.dataclass
class Encoding:
    """The encoders of a frame's columns.

    Hashed terms share the features that the numbers leave or, with `by_field`, divide them evenly.
    """

    options: Options
    numbers: list[Numeric] = dataclasses.field(default_factory=list)
    buckets: list[Buckets] = dataclasses.field(default_factory=list)
    vectors: list[Vector] = dataclasses.field(default_factory=list)
    terms: list[Terms] = dataclasses.field(default_factory=list)
    is_fitted: bool = False

    @property
    def encoders(self) -> list[Numeric | Buckets | Vector | Terms]:
        return [*self.numbers, *self.buckets, *self.vectors, *self.terms]

    @property
    def columns(self) -> list[str]:
        return [encoder.column for encoder in self.encoders]

    @property
    def width(self) -> int:
        return self.options.hash_features or sum(encoder.width for encoder in self.encoders)

    @property
    def is_mixed(self) -> bool:
        """Whether a feature may come from more than one encoder."""
        return (
            bool(self.options.hash_features) and not self.options.by_field and len(self.terms) > 1
        )

    def fields(self) -> list[int]:
        """Return how many features each column has. The last takes any that hashing left over."""
        widths: dict[str, int] = {}
        for encoder in self.encoders:
            widths[encoder.column] = widths.get(encoder.column, 0) + encoder.width
        *others, last = widths.values()
        return [*others, max(last, self.width - sum(others))]

    def name_of(self, feature: int) -> str:
        starts = self.starts()
        at = bisect.bisect_right(starts, feature) - 1
        encoder = self.encoders[at]
        if feature - starts[at] >= encoder.width or (self.is_mixed and encoder in self.terms):
            return f"hashed column {feature}"
        return encoder.name_of(feature - starts[at])

    def fit(self, training: Training) -> None:
        frame, options = training.frame, self.options

        def fit(encoder: Any) -> None:
            if isinstance(encoder, Terms):
                encoder.fit(training, options.min_count)
            elif isinstance(encoder, Buckets):
                encoder.fit(training, options.buckets)
            else:
                encoder.fit(training)

        each = in_threads if len(frame.blocks) > 1 else map
        with progress(frame.name, frame.size, "Counting") as report:
            list(each(fit, [*self.numbers, *self.buckets, *self.vectors]))
            # Only now is it known how many hashed columns the numbers leave.
            for terms, share in zip(self.terms, self._shares(len(self.terms)), strict=True):
                terms.buckets = share
            for done, _ in enumerate(each(fit, self.terms), 1):
                report(frame.size * done // len(self.terms))
        self.is_fitted = True

    def grow(self, training: Training) -> np.ndarray:
        """Add the new terms, and return each earlier feature's new position."""
        widths = [encoder.width for encoder in self.encoders]
        for terms in self.terms:
            terms.grow(training, self.options.min_count)
        starts = self.starts()
        return np.concatenate([np.arange(n) + at for at, n in zip(starts, widths, strict=True)])

    def encode(
        self, frame: Frame, optional: Collection[str] = (), drift: Drift | None = None
    ) -> SparseRows:
        blocks = self.blocks(frame, optional, drift)
        # Rows in memory are one block, and must touch no file.
        return scratch_rows(blocks, self.width) if len(frame.blocks) > 1 else stack(list(blocks))

    def blocks(
        self, frame: Frame, optional: Collection[str] = (), drift: Drift | None = None
    ) -> Iterator[SparseRows]:
        """Yield the encoded rows in blocks, and record in `drift` what each column held."""
        seen = [
            [BlockStats(is_wanted=drift is not None) for _ in self.encoders] for _ in frame.blocks
        ]

        def encode(at: int) -> tuple[Entries, np.ndarray]:
            return self._encode_texts(frame.blocks[at], optional, seen[at])

        def assemble(job: tuple[Entries, np.ndarray]) -> SparseRows:
            offsets, columns, values = assemble_rows(*job)
            make = sum_repeats if self.is_mixed else SparseRows
            return make(offsets, columns, values, self.width)

        encoded = in_threads(encode, range(len(frame.blocks)))
        jobs = (
            (entries, picks[:, first : first + _ROWS_AT_ONCE].copy())
            for entries, picks in encoded
            for first in range(0, picks.shape[1], _ROWS_AT_ONCE)
        )
        done = 0
        with progress(frame.name, frame.size, "Encoding") as report, contextlib.closing(encoded):
            for rows in in_threads(assemble, jobs):
                done += len(rows)
                report(frame.size * done // len(frame))
                yield rows
        if drift is not None:
            for encoder, *by_block in zip(self.encoders, *seen, strict=True):
                drift.note(encoder.column, by_block, encoder.empty)

    def _encode_texts(
        self, block: Block, optional: Collection[str], seen: list[BlockStats]
    ) -> tuple[Entries, np.ndarray]:
        """Return one matrix of all the block's encoded texts, and each cell's row in it."""
        parts, picks, first = [], np.empty((len(seen), len(block)), np.int32), 0
        for encoder, own, pick in zip(self.encoders, seen, picks, strict=True):
            cells = block.cells(encoder.column, optional)
            parts.append(encoder.encode(block, cells, own))
            np.add(cells.codes, np.int32(first), out=pick)
            first += len(cells.texts)
        by_text = stack(parts)
        starts = np.array(self.starts(), np.int32).repeat([len(part.values) for part in parts])
        return (by_text.offsets, by_text.columns + starts, by_text.values), picks

    def starts(self) -> list[int]:
        """Return each encoder's first feature."""
        widths = self._widths_of_numbers()
        widths += [0 if self.is_mixed else terms.width for terms in self.terms]
        return [0, *itertools.accumulate(widths[:-1])]

    def _widths_of_numbers(self) -> list[int]:
        return [encoder.width for encoder in self.encoders if not isinstance(encoder, Terms)]

    def _shares(self, count: int) -> Sequence[int | None]:
        """Return how many hashed columns each of `count` encoders of terms gets."""
        if not (width := self.options.hash_features):
            return [None] * count
        taken = sum(self._widths_of_numbers())
        fewest = max(count, 1) if self.options.by_field else 1
        if width < taken + fewest:
            raise ConfigError(
                f"data.hash_features is {width}; give at least {fewest} more than the {taken} that "
                "the numeric columns take"
            )
        left = width - taken
        return even_shares(left, count) if self.options.by_field else [left] * count

    def state(self) -> dict[str, Any]:
        return {
            "by_field": self.options.by_field,
            "numeric": [number.state() for number in self.numbers],
            "buckets": [buckets.state() for buckets in self.buckets],
            "vectors": [vector.state() for vector in self.vectors],
            "terms": [terms.state() for terms in self.terms],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], options: Options) -> Self:
        encoding = cls(options._replace(by_field=state["by_field"]), is_fitted=True)
        encoding.numbers = [Numeric(**item) for item in state["numeric"]]
        encoding.buckets = [Buckets(**item) for item in state["buckets"]]
        encoding.vectors = [Vector(**item) for item in state["vectors"]]
        shares = encoding._shares(len(state["terms"]))
        encoding.terms = list(map(Terms.from_state, state["terms"], shares))
        return encoding
