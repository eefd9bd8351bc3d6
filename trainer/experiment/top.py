"""A retrieval model's best labels for some rows, in the training file's own terms."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import nn

from trainer.batches import inputs_of
from trainer.batches.shards import row_counts
from trainer.errors import ConfigError, DataError, require_whole_number
from trainer.placement.layouts import Csr
from trainer.readers.labels import IdFinder
from trainer.tasks import Retrieval, Task


class Top(NamedTuple):
    """A list for each row: of its best labels, best first, and of their probabilities."""

    labels: list[list[Any]]
    scores: list[list[float]]


class TopLabels:
    def __init__(self, model: nn.Module, task: Task, classes: list[Any] | None) -> None:
        if not isinstance(task, Retrieval):
            raise ConfigError(
                f"top is for task=retrieval, and this run's is {type(task).__name__}; use scores"
            )
        self.model, self.task = model, task
        self.names: Sequence[Any] = classes or range(model.out_features)  # type: ignore[arg-type]

    @torch.no_grad()
    def __call__(
        self, batches: Iterable[Any], device: torch.device, k: int, exclude: Iterable[Any] | None
    ) -> Top:
        k = int(k) if isinstance(k, np.integer) else k
        require_whole_number("k", k)
        excluded, top = None if exclude is None else self._numbered(exclude), Top([], [])
        for batch in batches:
            inputs, own = inputs_of(batch), None
            if excluded is not None:
                start, end = len(top.labels), len(top.labels) + row_counts(inputs)[0]
                if end > excluded.shape[0]:
                    raise _unequal(excluded.shape[0], f"at least {end:,}")
                part = excluded[start:end]
                arrays = part.indptr, part.indices, part.data
                own = Csr.from_arrays(arrays, len(self.names)).to(device)
            ranked = self.task.top(self.model, inputs, k, own)
            for numbers, scores in zip(ranked.labels.tolist(), ranked.scores.tolist(), strict=True):
                top.labels.append([self.names[number] for number in numbers if number >= 0])
                top.scores.append(scores[: len(top.labels[-1])])
        if excluded is not None and excluded.shape[0] != len(top.labels):
            raise _unequal(excluded.shape[0], f"{len(top.labels):,}")
        return top

    @functools.cached_property
    def _number_of(self) -> IdFinder:
        return IdFinder(self.names)

    def _numbered(self, exclude: Iterable[Any]) -> scipy.sparse.csr_array:
        """Turn lists of labels into sets of their numbers. An unknown label is never returned."""
        numbers, offsets = list[int](), [0]
        for labels in exclude:
            is_list = isinstance(labels, Iterable) and not scipy.sparse.issparse(labels)
            if not is_list or isinstance(labels, str | bytes):
                raise _not_labels(labels)
            for label in labels.tolist() if isinstance(labels, torch.Tensor) else labels:
                if isinstance(label, Iterable) and not isinstance(label, str):
                    raise _not_labels(label)
                text = unicodedata.normalize("NFC", str(label).strip())
                if (number := self._number_of(text)) >= 0:
                    numbers.append(number)
            offsets.append(len(numbers))
        arrays = np.ones(len(numbers), np.float32), numbers, offsets
        return scipy.sparse.csr_array(arrays, shape=(len(offsets) - 1, len(self.names)))


def _not_labels(found: Any) -> DataError:
    return DataError(
        f"exclude holds {found!r:.40}; give a list of labels for each row, as in [['a', 'b'], []]"
    )


def _unequal(lists: int, rows: str) -> DataError:
    return DataError(f"exclude has {lists:,} list(s) for {rows} row(s); give one for each row")
