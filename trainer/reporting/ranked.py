"""Turns a retrieval task's best labels into the columns of predictions.csv."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.tasks.retrieval import Ranked


def ranked_columns(
    batches: Iterable[Ranked], classes: Sequence[Any] | None
) -> Iterator[dict[str, Any]]:
    """Yield each batch's columns: the best label as `prediction`, then labels and their scores."""
    names = None if classes is None else np.array(classes, object)
    for ranked in batches:
        numbers, scores = ranked.labels.T.numpy(), ranked.scores.float().T.numpy()
        labels = (numbers if names is None else names[numbers]).tolist()
        columns = {"prediction": labels[0]}
        for rank in range(len(labels)):
            columns |= {f"label_{rank + 1}": labels[rank], f"score_{rank + 1}": scores[rank]}
        yield columns
