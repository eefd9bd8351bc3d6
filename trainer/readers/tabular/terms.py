"""Encodes a column of categories, lists or text, with a feature for each term."""

import abc
import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from trainer.readers.columns import drop_negative_columns, sum_repeats
from trainer.readers.labels import split_items
from trainer.readers.tabular import values
from trainer.readers.tabular.cells import Block, Cells, Counted, Training, override
from trainer.readers.tabular.drift import BlockStats
from trainer.readers.tabular.numbers import Features, at_most_one_each
from trainer.readers.tabular.texts import FEW_TEXTS, Index, Packed, Texts, count_texts
from trainer.readers.tabular.threads import unlocked_cached_property
from trainer.readers.weighting import Weighting, require_weighable
from trainer.sparse import SparseRows

LIST_SEPARATORS = ",;|"
_LIST = re.compile(r"""\[['"].*['"]\]""")  # A range such as [0, 5] is an ordinary category.
_NULLS = pa.array(values.NULLS, pa.large_string())
_SMALL_VOCABULARY = 10_000  # A dict is quicker to ask than the index, but takes far more memory.
_TEXTS_AT_ONCE = 1000  # Terms take far more memory as strings than as column numbers.


class Analyzer(NamedTuple):
    """The rules by which a cell is turned into terms."""

    name: str  # "category", "id", "multi", "word" or "char_wb".
    sizes: Sequence[int] = (1, 1)  # The shortest and longest n-gram.
    separator: str | None = None  # What separates a list's items.
    keeps_marks: bool = True  # Whether vowel signs and accents belong to a word.
    respells: bool = True  # Whether a category has one spelling for all writers.
    in_utc: bool = True  # Whether a time is the same category in every zone.
    keeps_case: bool = False  # Whether a list's items are identifiers.
    digits: int = 0  # Shorter numbers are padded with the leading zeros that a frame drops.
    is_checked: bool = True  # Whether rounded ids, and lists where one value belongs, are refused.
    averages: bool = False  # Whether a list's known items share the value 1, or each have it.


class Terms(abc.ABC):
    """Encodes terms by a vocabulary or, with `buckets`, by hashing them to that many columns."""

    def __init__(self, column: str, analyzer: Analyzer, buckets: int | None) -> None:
        self.column, self.analyzer, self.buckets = column, analyzer, buckets
        self.is_text = analyzer.name in ("word", "char_wb")
        self.vocabulary = pa.array([], pa.large_string())
        self.empty: float | None = None  # The share of training rows that have no value.
        self.nulls: list[str] = []  # How those rows spell it, commonest first.
        self.used_buckets: np.ndarray | None = None  # A hashed term in any other bucket is new.
        self._weighting = Weighting([])

    @property
    def width(self) -> int:
        return self.buckets or len(self.vocabulary)

    @abc.abstractmethod
    def _terms_with_rows(self, counted: Counted) -> Iterator[tuple[Packed, np.ndarray]]:
        """Yield the terms in the texts, and how many rows have each. A term may come up again."""

    @abc.abstractmethod
    def _count(self, texts: Texts) -> SparseRows:
        """Count how often each text has each term."""

    @abc.abstractmethod
    def _count_one(self, text: str) -> Features:
        """Do the same for one text."""

    # Fitting

    def fit(self, training: Training, min_count: int) -> None:
        nulls = collections.Counter[str]()

        def noting_nulls() -> Counted:
            for texts, repeats in training.counted(self.column):
                for at, null in _nulls_in(texts).items():
                    if repeats[at]:
                        nulls[null] += int(repeats[at])
                if isinstance(self, Categories) and _first_list(texts) is not None:
                    self.analyzer = self.analyzer._replace(is_checked=False)  # Lists are normal.
                yield texts, repeats

        if self.buckets:
            self._fit_buckets(noting_nulls(), training.rows)
        else:
            self._add_terms(noting_nulls(), training.rows, min_count)
        self.empty = nulls.total() / training.rows
        self.nulls = [null for null, _ in nulls.most_common()]

    def grow(self, training: Training, min_count: int) -> None:
        found = [
            null
            for texts, repeats in training.counted(self.column)
            for at, null in _nulls_in(texts).items()
            if repeats[at]
        ]
        if set(found) & set(self.nulls):  # Beside the usual spelling, NA means something else.
            self.nulls = list(dict.fromkeys(self.nulls + list(filter(None, found))))
        counted = ((self._with_own_nulls(t), n) for t, n in training.counted(self.column))
        earlier, kept = self._weighting, np.arange(self.width)
        self._add_terms(counted, training.rows, min_count)
        self._weighting.keep(earlier, kept)

    def note_buckets(self, training: Training) -> None:
        """Mark the buckets that these rows fill as used, so that they no longer count as unseen."""
        if self.used_buckets is not None:
            used = self._buckets_in(training.counted(self.column))
            self.used_buckets = np.union1d(self.used_buckets, used)

    def _add_terms(self, counted: Counted, rows: int, min_count: int) -> None:
        """Append the new terms that at least `min_count` rows have to the vocabulary."""
        terms, counts = count_texts(self._terms_with_rows(counted))
        is_new = (counts >= min_count) & ~terms.are_empty() & (self._columns(terms) < 0)
        if self.is_text:
            counts_by_column = np.concatenate([np.zeros(self.width, np.int64), counts[is_new]])
            self._weighting = Weighting.of_frequencies(counts_by_column, rows)
        self.vocabulary = pa.concat_arrays([self.vocabulary, terms.to_arrow().filter(is_new)])
        del self._index
        vars(self).pop("_places", None)

    def _fit_buckets(self, counted: Counted, rows: int) -> None:
        if not self.is_text:
            self.used_buckets = self._buckets_in(counted)
            return
        require_weighable("tfidf", self.width)
        counts = np.zeros(self.width, np.int64)
        for texts, repeats in counted:
            found = self._count(texts)
            np.add.at(counts, found.columns, repeats.repeat(np.diff(found.offsets)))
        self._weighting = Weighting.of_frequencies(counts, rows)

    def _buckets_in(self, counted: Counted) -> np.ndarray:
        is_used = np.zeros(self.width, bool)
        for texts, repeats in counted:
            found = self._count(texts)
            is_used[found.columns[repeats.repeat(np.diff(found.offsets)) > 0]] = True
        return np.flatnonzero(is_used).astype(np.int32)

    # Encoding

    def encode(self, block: Block, cells: Cells, seen: BlockStats) -> SparseRows:
        if self.analyzer.is_checked and not self.is_text:
            self._check(block, cells)
        nulls = _nulls_in(cells.texts)
        counts = self._count(self._with_own_nulls(cells.texts, nulls))
        if seen.is_wanted:
            is_new = self._are_new(cells.texts, counts)
            if nulls or np.count_nonzero(is_new):
                repeats = np.bincount(cells.codes, minlength=len(is_new))
                is_new[list(nulls)] = False
                seen.empty += int(repeats[list(nulls)].sum())
                seen.unseen += int(repeats[is_new].sum())
        return self._weighted(counts)

    def encode_one(self, text: str, decimal: str, seen: BlockStats) -> Features | None:
        if not (self.is_text or text.isalnum()) and self._may_refuse(text):
            return None
        if is_null := text.casefold() in values.NULLS:
            seen.empty = 1
            if self.nulls and text.casefold() not in map(str.casefold, self.nulls):
                text = self.nulls[0]
        columns, counts = self._count_one(text)
        seen.unseen = int(not is_null and self._is_new(text, columns))
        if self.is_text and columns:
            arrays = np.array([0, len(columns)]), np.array(columns), np.array(counts, np.float32)
            counts = self._weighting.apply(SparseRows(*arrays, self.width)).values.tolist()
        elif self.analyzer.averages:
            total = sum(counts)
            counts = [count / total for count in counts]
        return columns, counts

    def _may_refuse(self, text: str) -> bool:
        is_stray_list = self.analyzer.name != "multi" and bool(_LIST.fullmatch(text))
        return is_stray_list or values.has_lost_digits(text)

    def _is_new(self, text: str, columns: list[int]) -> bool:
        """Do as `_are_new` does, for one text."""
        if (used := self.used_buckets) is None:
            return not columns
        # With a Python int, NumPy would convert all of `used` first.
        places = used.searchsorted(np.array(columns, used.dtype)).tolist()
        pairs = zip(places, columns, strict=True)
        return not any(at < len(used) and used[at] == column for at, column in pairs)

    def _weighted(self, counts: SparseRows) -> SparseRows:
        if not self.analyzer.averages:
            return self._weighting.apply(counts)
        owners = np.arange(len(counts)).repeat(np.diff(counts.offsets))
        shares = counts.values / np.bincount(owners, counts.values)[owners]
        return SparseRows(counts.offsets, counts.columns, shares.astype(np.float32), self.width)

    def _check(self, block: Block, cells: Cells) -> None:
        texts, kind = cells.texts, self.analyzer.name
        if kind != "category":
            block.refuse_rounded(cells, self.column)
        if kind != "multi" and (at := _first_list(texts)) is not None:
            raise block.fault(
                cells,
                at,
                f"in {self.column!r} is a list, where one value belongs; give one, or train with "
                + override(self.column, "multi"),
            )

    def _with_own_nulls(self, texts: Texts, nulls: Mapping[int, str] | None = None) -> Texts:
        """Respell missing values as the training file did, since writers differ in that."""
        nulls = _nulls_in(texts) if nulls is None else nulls
        if not (nulls and self.nulls):
            return texts
        usual = {null.casefold() for null in self.nulls}
        foreign = [at for at, null in nulls.items() if null.casefold() not in usual]
        if not foreign:
            return texts
        strings = list(texts.strings)
        for at in foreign:
            strings[at] = self.nulls[0]
        return Texts.of(strings)

    def _are_new(self, texts: Texts, counts: SparseRows) -> np.ndarray:
        """Mark the texts that have no known term."""
        offsets = counts.offsets
        if (used := self.used_buckets) is not None:
            places = used.searchsorted(counts.columns)
            is_used = places < used.searchsorted(counts.columns, "right")
            offsets = np.concatenate([[0], is_used.cumsum()])[offsets]
        return offsets[1:] == offsets[:-1]

    def _columns(self, terms: Packed) -> np.ndarray:
        """Return each term's column, or -1."""
        if not self.buckets:
            return self._index.find(terms)
        return np.where(terms.are_empty(), -1, abs(self._hashes(terms).astype(int)) % self.buckets)

    def _known_columns(self, terms: list[str]) -> list[int]:
        """Return the columns of a few terms, without those that have none."""
        if 0 < len(self.vocabulary) <= _SMALL_VOCABULARY:
            return [self._places[term] for term in terms if term in self._places]
        packed = Packed.of(list(filter(None, terms)))
        if self.buckets:
            return [abs(each) % self.buckets for each in self._hashes(packed).tolist()]
        return [column for column in self._index.find(packed).tolist() if column >= 0]

    def _hashes(self, terms: Packed) -> np.ndarray:
        # The prefix keeps the same term in two columns apart.
        return terms.hashes(prefix=f"{self.column}\t{self.analyzer.name}\t")

    @unlocked_cached_property
    def _index(self) -> Index:
        return Index(Packed.from_arrow(self.vocabulary))

    @unlocked_cached_property
    def _places(self) -> dict[str, int]:
        return {term: at for at, term in enumerate(self.vocabulary.to_pylist()) if term}

    def name_of(self, feature: int) -> str:
        if self.buckets:
            return f"{self.column}, hashed to {feature}"
        verb = "=" if isinstance(self, Categories) else "has"
        return f"{self.column} {verb} {self.vocabulary[feature]}"

    # The saved state

    def state(self) -> dict[str, Any]:
        """Return the fitted state, in which the vocabulary is still an Arrow array."""
        used = self.used_buckets
        return {
            "column": self.column,
            "analyzer": self.analyzer.name,
            **{name: getattr(self.analyzer, name) for name in Analyzer._fields[1:]},
            "sizes": list(self.analyzer.sizes),
            "vocabulary": self.vocabulary,
            "weighting": self._weighting.state(),
            "empty": self.empty,
            "nulls": list(self.nulls),
            "used_buckets": None if used is None else torch.tensor(used, device="cpu"),
        }

    @staticmethod
    def from_state(state: Mapping[str, Any], buckets: int | None) -> "Terms":
        analyzer = Analyzer(state["analyzer"], *(state[name] for name in Analyzer._fields[1:]))
        terms = new_terms(state["column"], analyzer, buckets)
        terms.vocabulary = pa.array(state["vocabulary"], pa.large_string())
        terms._weighting = Weighting.from_state(state["weighting"], terms.width)
        terms.empty, terms.nulls = state["empty"], list(state["nulls"])
        if (used := state["used_buckets"]) is not None:
            terms.used_buckets = used.numpy(force=True)
        return terms


class Categories(Terms):
    """Encodes each cell as one term."""

    def _terms_with_rows(self, counted: Counted) -> Iterator[tuple[Packed, np.ndarray]]:
        return ((self._names(texts), repeats) for texts, repeats in counted)

    def _count(self, texts: Texts) -> SparseRows:
        return at_most_one_each(self._columns(self._names(texts)), self.width)

    def _count_one(self, text: str) -> Features:
        analyzer = self.analyzer
        name = values.category(text, analyzer.name == "id", analyzer.respells, analyzer.in_utc)
        if name.isascii() and name.isdecimal():
            name = name.zfill(analyzer.digits)
        columns = self._known_columns([name])
        return columns, [1.0] * len(columns)

    def _names(self, texts: Texts) -> Packed:
        is_exact = self.analyzer.name == "id"
        rules = is_exact, self.analyzer.respells, self.analyzer.in_utc
        names = len(texts) > FEW_TEXTS and (texts.codes if is_exact else texts.folded_codes)
        names = names or Packed.of([values.category(text, *rules) for text in texts.strings])
        if self.analyzer.digits < 2:
            return names
        padded = pc.ascii_lpad(array := names.to_arrow(), self.analyzer.digits, "0")
        return Packed.from_arrow(pc.if_else(pc.ascii_is_decimal(array), padded, array))


class Bags(Terms):
    """Encodes a list as a term for each item, or text as many terms weighted by TF-IDF."""

    @functools.cached_property
    def _split(self) -> Callable[[str], list[str]]:
        if self.is_text:
            return values.splitter(
                self.analyzer.name, self.analyzer.sizes, self.analyzer.keeps_marks
            )
        return self._items

    def _items(self, cell: str) -> list[str]:
        """Return a list's distinct categories."""
        rules = self.analyzer.keeps_case, True, self.analyzer.in_utc
        items = split_items(cell, self.analyzer.separator or LIST_SEPARATORS)
        return list(dict.fromkeys(filter(None, (values.category(item, *rules) for item in items))))

    def _terms_with_rows(self, counted: Counted) -> Iterator[tuple[Packed, np.ndarray]]:
        for texts, repeats in counted:
            counts: dict[str, int] = {}
            for text, rows in zip(texts.strings, repeats.tolist(), strict=True):
                for term in set(self._split(text)) if rows else ():
                    counts[term] = counts.get(term, 0) + rows
            yield Packed.of(list(counts)), np.fromiter(counts.values(), np.int64)

    def _are_new(self, texts: Texts, counts: SparseRows) -> np.ndarray:
        are_new = super()._are_new(texts, counts)
        for at in () if self.is_text else np.flatnonzero(are_new).tolist():
            are_new[at] = bool(self._split(texts.string(at)))  # An empty list is nothing new.
        return are_new

    def _is_new(self, text: str, columns: list[int]) -> bool:
        return super()._is_new(text, columns) and (self.is_text or bool(self._split(text)))

    def _count_one(self, text: str) -> Features:
        counts = collections.Counter(sorted(self._known_columns(self._split(text))))
        return list(counts), list(map(float, counts.values()))

    def _count(self, texts: Texts) -> SparseRows:
        lengths, columns = [0], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            terms = list(map(self._split, texts.strings[start : start + _TEXTS_AT_ONCE]))
            lengths += map(len, terms)
            columns.append(self._columns(Packed.of(list(itertools.chain.from_iterable(terms)))))
        every = np.concatenate(columns)
        ones = np.ones(len(every), np.float32)
        return sum_repeats(*drop_negative_columns(np.cumsum(lengths), every, ones), self.width)


def new_terms(column: str, analyzer: Analyzer, buckets: int | None = None) -> Terms:
    kind = Categories if analyzer.name in ("category", "id") else Bags
    return kind(column, analyzer, buckets)


def _first_list(texts: Texts) -> int | None:
    if len(texts) > FEW_TEXTS and texts.folded_codes:
        return None
    return next((at for at, text in enumerate(texts.strings) if _LIST.fullmatch(text)), None)


def _nulls_in(texts: Texts) -> dict[int, str]:
    """Return the texts that stand for no value, by their indices."""
    if len(texts) > FEW_TEXTS and (codes := texts.folded_codes):
        short = np.flatnonzero(np.diff(codes.offsets) <= len("none"))
        places = short[
            pc.is_in(codes.to_arrow().take(short), _NULLS).to_numpy(zero_copy_only=False)
        ]
        return {at: texts.string(at) for at in places.tolist()}
    return {at: text for at, text in enumerate(texts.strings) if text.casefold() in values.NULLS}
