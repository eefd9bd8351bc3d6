"""Turns scores into the training file's own labels, and into the columns of predictions.csv."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.reporting.ranked import ranked_columns
from trainer.tasks import Classification, ModelLoss, Multilabel, Retrieval, Task

log = logging.getLogger("trainer")
MANY_CLASSES = 1000
_SCORES_AT_ONCE = 1 << 18
TOP_LABELS = 5  # A file can have a million labels, so only the best few get columns.


def labels_for(scores: Tensor, task: Task, classes: Sequence[Any] | None) -> Any:
    """Return an array of labels, a list of lists for label sets, or for other tasks the scores."""
    values = scores.numpy()
    if isinstance(task, Multilabel):
        names = classes or range(values.shape[1])
        return [[names[column] for column in np.flatnonzero(row > 0.5).tolist()] for row in values]
    if not _scores_classes(scores, task, classes):
        return values
    chosen = (values > 0.5).astype(int) if values.ndim == 1 else values.argmax(1)
    return chosen if classes is None else np.array(classes)[chosen]


def _scores_classes(scores: Tensor, task: Task, classes: Sequence[Any] | None) -> bool:
    has_one_each = classes is not None and scores.shape[1:] == (len(classes),)
    is_classifier = isinstance(task, ModelLoss) and task.classifier
    is_bundled = isinstance(task, Classification) or is_classifier
    return is_bundled or (task.labels == "classes" and has_one_each)


def prediction_columns(
    batches: Iterable[Any], task: Task, classes: Sequence[Any] | None, top: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the columns of predictions.csv, for many batches at a time."""
    if isinstance(task, Retrieval):
        yield from ranked_columns(batches, classes)
        return
    for position, scores in enumerate(_joined(batches, task)):
        columns = _columns(scores, task, classes, top)
        if position == 0:
            _explain(list(columns), task)
        yield columns


def with_kept(
    blocks: Iterable[dict[str, Any]], kept: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Add the input's kept columns to each block, after those of the prediction."""
    done = 0
    for block in blocks:
        rows = slice(done, done := done + len(block["prediction"]))
        for name, cells in kept.items():
            heading = name
            while heading in block or (heading != name and heading in kept):
                heading = f"kept_{heading}"
            block[heading] = cells[rows].combine_chunks()
        yield block


def _joined(batches: Iterable[Any], task: Task) -> Iterator[Tensor]:
    """Join batches into larger blocks, as writing costs much the same for one as for many."""
    waiting, count = list[Tensor](), 0
    for scores in batches:
        if not isinstance(scores, Tensor) or scores.dim() not in (1, 2):
            raise ConfigError(
                "predictions.csv needs a number or a vector for each row; for other "
                f"predictions, such as {type(task).__name__}'s, call Trainer.predict from Python"
            )
        if waiting and (count >= _SCORES_AT_ONCE or scores.shape[1:] != waiting[0].shape[1:]):
            yield torch.cat(waiting)
            waiting, count = [], 0
        waiting.append(scores)
        count += scores.numel()
    if waiting:
        yield torch.cat(waiting)


def _explain(header: list[str], task: Task) -> None:
    if isinstance(task, ModelLoss) and not task.classifier:
        log.info(
            "The numbers in predictions.csv are the model's own outputs. For a classifier they are "
            "logits, one for each class; task.classifier=true gives labels and probabilities."
        )
    if len(header) > MANY_CLASSES and header[1].startswith("score_"):
        log.warning(
            f"predictions.csv gets a column for each of {len(header) - 1:,} classes. "
            f"top_labels={TOP_LABELS} keeps only each row's best."
        )


def _columns(
    scores: Tensor, task: Task, classes: Sequence[Any] | None, top: int | None
) -> dict[str, Any]:
    labels = labels_for(scores, task, classes)
    table = scores.reshape(len(scores), -1)
    rounded = table.float() if table.is_floating_point() else table  # Further digits are noise.
    if isinstance(task, Multilabel):
        joined = [",".join(map(str, row)) for row in labels]
        return {"prediction": joined, **_best_few(rounded, classes, top or TOP_LABELS)}
    by_column = rounded.T.numpy()
    if not _scores_classes(scores, task, classes):
        return {f"prediction_{at}" if at else "prediction": v for at, v in enumerate(by_column)}
    if top is not None:
        of_each = rounded if len(by_column) > 1 else torch.cat([1 - table, table], 1).float()
        return {"prediction": labels, **_best_few(of_each, classes, top)}
    # With two classes, the one score is the second's.
    names = list(classes or range(max(len(by_column), 2)))[-len(by_column) :]
    scored = {f"score_{name}": values for name, values in zip(names, by_column, strict=True)}
    return {"prediction": labels, **scored}


def _best_few(table: Tensor, classes: Sequence[Any] | None, count: int) -> dict[str, Any]:
    names = classes or range(table.shape[1])
    best = table.topk(min(count, table.shape[1]))
    columns: dict[str, Any] = {}
    for rank in range(best.values.shape[1]):
        columns[f"label_{rank + 1}"] = [names[at] for at in best.indices[:, rank].tolist()]
        columns[f"score_{rank + 1}"] = best.values[:, rank].numpy()
    return columns
