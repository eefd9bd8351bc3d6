"""The task for rows that have one or several right labels among very many."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.backends import functions
from trainer.batches import WEIGHT, Batch, inputs_of
from trainer.errors import ConfigError, DataError, require_whole_number
from trainer.placement.devices import upload
from trainer.placement.layouts import Csr
from trainer.sparse import SparseDataset
from trainer.tasks.base import StepOutput, Task
from trainer.tasks.retrieval.metrics import NDCG, PrecisionAtOne, Recall
from trainer.tasks.retrieval.sampling import Sampler
from trainer.tasks.retrieval.search import Ranked, rule_out, search
from trainer.tasks.supervised import row_weights


class Retrieval(Task):
    """Softmax cross-entropy over very many labels, of which each row has one or several.

    A training step scores the batch's own labels and about `negatives` others, which are drawn from
    `seed` and the step's number, and weighted to stand for all. Evaluation scores every label, and
    reports `precision_at_1`, and recall and NDCG at `k`. `predict` gives each row's `k` best. The
    model is a `TwoTower`, or has its `encode`, `label_vectors` and `out_features`.
    """

    labels = "sets"
    takes_pairs = True
    has_label_table = True

    def __init__(
        self,
        negatives: int = 1024,
        k: int = 10,
        seed: int = 0,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(metrics)
        require_whole_number("task.negatives", negatives)
        require_whole_number("task.k", k)
        require_whole_number("task.seed", seed, low=0)
        self.negatives, self.k, self.seed = negatives, k, seed
        self._sampler: Sampler | None = None

    def check_training_rows(self, dataset: SparseDataset) -> None:
        """Count the rows of each label, so that the frequent ones are drawn more often."""
        targets, self._sampler = dataset.targets, None
        if targets is None or isinstance(targets, np.ndarray):
            return
        if not targets.count_nonzero():
            raise DataError("no training row has a label; task=retrieval needs labelled rows")
        # With one row more each, even a label that these rows lack is drawn now and then.
        self._sampler = Sampler((targets != 0).sum(axis=0) + 1.0, self.negatives)

    def step(self, model: nn.Module, batch: Any) -> StepOutput:
        if not isinstance(batch, tuple | list | Batch) or len(batch) != 2:
            raise DataError(
                f"Retrieval takes batches of (inputs, labels), but got a {type(batch).__name__}; "
                "give the data targets"
            )
        (inputs, targets), extras = batch, batch.extras if isinstance(batch, Batch) else {}
        queries = _encode(model, inputs)
        true = _label_sets(targets, model.out_features, len(queries))  # type: ignore[arg-type]
        if self.training:
            losses, ranked, hits, seen = self._sampled_losses(model, queries, true), None, None, {}
        else:
            ranked, log_totals = search(model, queries, self.k)
            losses = _losses(_true_logits(model, queries, true), log_totals, true)
            hits = _hits(ranked, true)
            seen = {"true_labels": true.offsets.diff() + extras.get("unseen_labels", 0)}
        if WEIGHT not in extras:
            return StepOutput(losses.sum(), len(losses), ranked, hits, extras=seen)
        weights = seen[WEIGHT] = row_weights(extras[WEIGHT], losses)
        total = (losses * weights).sum()
        return StepOutput(total, weights.sum(), ranked, hits, None, seen, len(losses))

    def _sampled_losses(self, model: Any, queries: Tensor, true: Csr) -> Tensor:
        """Estimate each row's loss. Its own labels count in full, and the sample for the rest."""
        if self._sampler is None or self._sampler.count != true.width:
            self._sampler = Sampler(np.ones(true.width), self.negatives)
        sample = self._sampler.draw(self.seed, self.trainer_step)
        drawn, corrections = (
            upload(torch.from_numpy(each), queries.device)
            for each in (sample.labels, np.log(sample.weights))
        )
        vectors, biases = model.label_vectors(drawn)
        logits = functions.linear(queries, vectors, biases + corrections.to(biases.dtype))
        logits, rows = logits.to(queries.dtype), true.row_numbers().long()
        rule_out(logits, rows, true.columns, drawn)
        own = _true_logits(model, queries, true)

        # A row's largest logit keeps its exponentials in range. It may be one of its own.
        shifts = logits.detach().amax(1).scatter_reduce(0, rows, own.detach(), "amax")
        totals = logits.sub_(shifts[:, None]).exp_().sum(1)
        totals = totals.index_add(0, rows, (own - shifts[rows]).exp())
        return _losses(own, totals.log() + shifts, true)

    def predict(self, model: nn.Module, batch: Any) -> Ranked:
        return self.top(model, inputs_of(batch), self.k)

    def score_all(self, model: nn.Module, batch: Any) -> Tensor:
        """Return every label's probability, in a matrix of shape (rows, labels)."""
        return self.scores(model(inputs_of(batch)))

    def top(self, model: nn.Module, inputs: Any, k: int, excluded: Csr | None = None) -> Ranked:
        """Return each row's `k` best labels, leaving out those in its row of `excluded`."""
        return search(model, _encode(model, inputs), k, excluded)[0]

    def scores(self, predictions: Tensor | Ranked) -> Any:
        """Turn all labels' logits into probabilities. The best few have theirs already."""
        return predictions if isinstance(predictions, Ranked) else predictions.double().softmax(1)

    def default_metrics(self, scores: Ranked) -> dict[str, Any]:
        at_k = {f"recall_at_{self.k}": Recall(), f"ndcg_at_{self.k}": NDCG(self.k)}
        return {"precision_at_1": PrecisionAtOne(), **at_k}


def _encode(model: Any, inputs: Any) -> Tensor:
    if not all(hasattr(model, name) for name in ("encode", "label_vectors", "out_features")):
        raise ConfigError(
            f"task=retrieval needs a vector for each label, which a {type(model).__name__} lacks. "
            "Use model=two_tower, or give your model its encode, label_vectors and out_features."
        )
    queries = model.encode(inputs)
    return queries.float() if queries.element_size() < 4 else queries


def _label_sets(targets: Any, count: int, rows: int) -> Csr:
    """Return the targets as sets. They are a 0/1 matrix, or a label's number for each row."""
    shape = tuple(getattr(targets, "shape", ()))
    if shape == (rows, count):
        sets = Csr.of(targets)
        # Looking would make the host wait for a GPU.
        if sets.values.is_cpu and not (sets.values == 1).all():
            raise DataError(
                "the matrix of labels stores other values than 1; store a 1 for each true label "
                "and nothing else, and put any weights of rows in extras['weight']"
            )
        return sets
    if shape != (rows,) or targets.is_floating_point():
        raise DataError(
            f"Retrieval got targets of shape {list(shape)} for {rows} rows and {count:,} labels; "
            "give a sparse 0/1 matrix with a column for each label, or a whole number for each row"
        )
    if targets.is_cpu and ((targets < 0) | (targets >= count)).any():
        raise DataError(
            f"the model has {count:,} labels, numbered from 0, but the targets run from "
            f"{targets.min()} to {targets.max()}; correct them, or raise model.out_features"
        )
    offsets = torch.arange(rows + 1, device=targets.device)
    return Csr(offsets, targets.long(), torch.ones_like(targets), count)


def _true_logits(model: Any, queries: Tensor, true: Csr) -> Tensor:
    """Return a logit for each of the sets' entries."""
    vectors, biases = model.label_vectors(true.columns.long())
    return (queries.index_select(0, true.row_numbers()) * vectors).sum(1) + biases


def _losses(true_logits: Tensor, log_totals: Tensor, true: Csr) -> Tensor:
    """Return each row's mean of -log(probability) over its labels, or 0 if it has none."""
    rows = true.row_numbers()
    terms = log_totals.index_select(0, rows) - true_logits
    sums = torch.zeros_like(log_totals).index_add(0, rows, terms.to(log_totals.dtype))
    return sums / true.offsets.diff().clamp(min=1)


def _hits(ranked: Ranked, true: Csr) -> Tensor:
    rows = true.row_numbers()
    matches = ranked.labels.index_select(0, rows) == true.columns[:, None]
    return torch.zeros_like(ranked.labels).index_add(0, rows, matches.long()) > 0
