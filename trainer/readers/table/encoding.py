"""A table's features: its numbers, then its buckets, categories, lists and text."""

import bisect
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer.batches.shards import even_shares
from trainer.errors import ConfigError
from trainer.readers.cache import scratch_rows
from trainer.readers.columns import stack, sum_repeats
from trainer.readers.progress import progress
from trainer.readers.table.cells import Block, Table, Training
from trainer.readers.table.drift import Drift, Seen
from trainer.readers.table.numbers import Buckets, Numeric
from trainer.readers.table.terms import Analyzer, Terms, new_terms
from trainer.readers.table.threads import map_columns, one_ahead
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

_EncodedTexts = tuple[SparseRows, np.ndarray]  # A row for each text, and each cell's text.


@dataclasses.dataclass
class Encoding:
    """Hashed terms share the columns that numbers leave, or `by_field` divide them evenly."""

    hash_features: int | None
    by_field: bool
    numbers: list[Numeric] = dataclasses.field(default_factory=list)
    buckets: list[Buckets] = dataclasses.field(default_factory=list)
    terms: list[Terms] = dataclasses.field(default_factory=list)

    @property
    def encoders(self) -> list[Numeric | Buckets | Terms]:
        return [*self.numbers, *self.buckets, *self.terms]

    @property
    def columns(self) -> list[str]:
        return [encoder.column for encoder in self.encoders]

    @property
    def width(self) -> int:
        return self.hash_features or sum(encoder.width for encoder in self.encoders)

    @property
    def is_mixed(self) -> bool:
        """Whether a feature may come from more than one encoder."""
        return bool(self.hash_features) and not self.by_field and len(self.terms) > 1

    def fields(self) -> list[int]:
        """How many features each column has. Hashing may have left some to none."""
        widths: dict[str, int] = {}
        for encoder in self.encoders:
            widths[encoder.column] = widths.get(encoder.column, 0) + encoder.width
        *others, last = widths.values()
        return [*others, max(last, self.width - sum(others))]

    def name_of(self, feature: int) -> str:
        starts = self._starts()
        at = bisect.bisect_right(starts, feature) - 1
        encoder = self.encoders[at]
        if feature - starts[at] >= encoder.width or (self.is_mixed and encoder in self.terms):
            return f"hashed column {feature}"
        return encoder.name_of(feature - starts[at])

    def fit(
        self,
        training: Training,
        analyzers: Sequence[tuple[str, Analyzer]],
        decimal: str,
        min_count: int,
        bucket_count: int,
    ) -> None:
        """The encoders of numbers are there already. Those of terms are made here."""
        steps = len(self.encoders) + len(analyzers)
        with progress(training.table.name, training.table.size, "Counting") as report:
            done = (training.table.size * step // steps for step in itertools.count(1))
            for number in self.numbers:
                number.fit(training, decimal)
                report(next(done))
            for buckets in self.buckets:
                buckets.fit(training, decimal, bucket_count)
                report(next(done))
            for each, share in zip(analyzers, self._shares(len(analyzers)), strict=True):
                self.terms.append(new_terms(*each, share))
            fitted = map_columns(
                lambda t: t.fit(training, min_count), self.terms, rows=training.rows
            )
            for doubt in fitted:
                if doubt:
                    log.warning(f"{training.table.name}: {doubt}")
                report(next(done))

    def grow(self, training: Training, min_count: int) -> np.ndarray:
        """Add the new terms. Returns where each of the earlier features now is."""
        widths = [encoder.width for encoder in self.encoders]
        for terms in self.terms:
            terms.grow(training, min_count)
        starts = self._starts()
        return np.concatenate([np.arange(n) + at for at, n in zip(starts, widths, strict=True)])

    def encode(
        self, table: Table, decimal: str, optional: Collection[str], drift: Drift | None
    ) -> SparseRows:
        seen = [Seen(is_judged=drift is not None) for _ in self.encoders]

        encoded = (self._encode_texts(block, decimal, optional, seen) for block in table.blocks)

        def blocks() -> Iterator[SparseRows]:
            with (
                progress(table.name, table.size, "Encoding") as report,
                contextlib.closing(one_ahead(encoded)) as texts,
                contextlib.closing(one_ahead(map(self._assemble, texts))) as assembled,
            ):
                for block, own in zip(table.blocks, assembled, strict=True):
                    yield own
                    report(table.size * block.rows.stop // len(table))

        if len(table.blocks) == 1:  # As rows in memory are, which must touch no file.
            rows = self._assemble(next(encoded))
        else:
            rows = scratch_rows(blocks(), self.width)
        if drift is not None:
            for encoder, own in zip(self.encoders, seen, strict=True):
                drift.note(encoder.column, own, encoder.empty)
        missing = sum(own.empty for own in seen[: len(self.numbers)])
        if missing and table.size:  # Of files. A server would say it of every request.
            log.info(f"{table.name}: {missing:,} missing numbers take their column's mean")
        return rows

    def _encode_texts(
        self, block: Block, decimal: str, optional: Collection[str], seen: list[Seen]
    ) -> list[_EncodedTexts]:
        def encode(encoder: Any, seen: Seen) -> _EncodedTexts:
            cells = block.cells(encoder.column, optional)
            return encoder.encode(block, cells, decimal, seen), cells.codes

        return list(map_columns(encode, self.encoders, seen, rows=len(block)))

    def _assemble(self, encoded: list[_EncodedTexts]) -> SparseRows:
        """Each cell picks its text's entries from one matrix of all the encoded texts."""
        from trainer.readers.table.row_kernels import assemble_rows, assembled_offsets

        parts, codes = zip(*encoded, strict=True)
        by_text, picks = stack(parts), np.array(codes, np.int32)
        picks[1:] += np.cumsum([len(part) for part in parts[:-1]], dtype=np.int32)[:, None]
        offsets = assembled_offsets(by_text.offsets, picks)
        room = offsets[-1] + 1
        columns, values = np.empty(room, np.int32), np.empty(room, np.float32)
        starts = np.array(self._starts(), np.int32).repeat([len(part.values) for part in parts])
        given = by_text.offsets, by_text.columns + starts, by_text.values
        assemble_rows(given, picks, (offsets, columns, values))
        make = sum_repeats if self.is_mixed else SparseRows
        return make(offsets, columns[:-1], values[:-1], self.width)

    def _starts(self) -> list[int]:
        """Each encoder's first feature."""
        widths = self._widths_of_numbers()
        widths += [0 if self.is_mixed else terms.width for terms in self.terms]
        return [0, *itertools.accumulate(widths[:-1])]

    def _widths_of_numbers(self) -> list[int]:
        return [1] * len(self.numbers) + [buckets.width for buckets in self.buckets]

    def _shares(self, count: int) -> Sequence[int | None]:
        """The hashed columns for each of `count` encoders of terms."""
        if not self.hash_features:
            return [None] * count
        taken = sum(self._widths_of_numbers())
        fewest = max(count, 1) if self.by_field else 1
        if self.hash_features < taken + fewest:
            raise ConfigError(
                f"data.hash_features is {self.hash_features}; give at least {fewest} more than the "
                f"{taken} that the numeric columns take"
            )
        left = self.hash_features - taken
        return even_shares(left, count) if self.by_field else [left] * count

    def state(self) -> dict[str, Any]:
        return {
            "by_field": self.by_field,
            "numeric": [number.state() for number in self.numbers],
            "buckets": [buckets.state() for buckets in self.buckets],
            "terms": [terms.state() for terms in self.terms],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], hash_features: int | None) -> Self:
        encoding = cls(hash_features, state["by_field"])
        encoding.numbers = [Numeric(**item) for item in state["numeric"]]
        encoding.buckets = [Buckets(**item) for item in state["buckets"]]
        for item, share in zip(state["terms"], encoding._shares(len(state["terms"])), strict=True):
            encoding.terms.append(Terms.from_state(item, share))
        return encoding
