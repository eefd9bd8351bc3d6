"""The base class of tasks, and what a step returns."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.errors import ConfigError
from trainer.sparse import SparseDataset

# What `Task.all_gather` calls. A strategy sets it while a step runs on several devices.
gatherer: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("gatherer", default=None)


class StepOutput(NamedTuple):
    """What `Task.step` returns for a shard. The loop divides the summed loss by the summed count.

    Attributes:
        count: What `loss_sum` was summed over: the number of rows, tokens or nodes.
        predictions: What metrics get, through `Task.scores`, together with `targets`.
        scalars: Means over `count`, by name, for the history.
        extras: Values for each row, passed as keywords to the metrics whose `update` names them.
        unweighted_count: The number of rows, where `count` is the sum of their weights.
    """

    loss_sum: Tensor
    count: Tensor | float  # type: ignore[assignment]
    predictions: Any = None
    targets: Any = None
    scalars: Mapping[str, Tensor | float] | None = None
    extras: Mapping[str, Tensor] | None = None
    unweighted_count: int | None = None


class Task(nn.Module):
    """A loss and its metrics. Its parameters and buffers are placed and saved with the model's.

    `metrics` maps names to torchmetrics metrics, which get `(scores, targets)` when evaluating.

    Attributes:
        splittable: False if rows depend on each other, as the nodes of one graph do.
        labels: How a file's labels are read: `classes`, `sets`, `values` or `grades`.
        takes_pairs: True if every batch is `(inputs, targets)`, and never a list of two rows.
        has_label_table: True if the labels are very many identifiers. Their sets then stay sparse,
            their spelling must match exactly, and further training may add more.
        trainer_step: The steps that the weights have had in this run. The trainer sets it.
        trainer_epoch: The epochs that they have finished, likewise.
    """

    splittable = True
    labels = "classes"
    takes_pairs = False
    has_label_table = False
    trainer_step = 0
    trainer_epoch = 0
    has_gathered = False  # If it has, its batches cannot be cut into micro-batches.

    def __init__(self, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        # Not submodules: a replica needs no copy, and a cast must not lower their precision.
        self.metrics = dict((metrics or {}).items())

    def step(self, model: nn.Module, batch: Any) -> StepOutput:
        """Return a batch's summed loss. It runs in each replica or rank, on that one's shard."""
        raise NotImplementedError(f"{type(self).__name__} must define step(model, batch)")

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return these rows from every device's shard, in the batch's order and with gradients.

        Call it in `step`, equally often on every device. On one device it returns `rows`.
        """
        gather, self.has_gathered = gatherer.get(), True
        if gather is not None and (rows.dim() == 0 or rows.layout != torch.strided):
            raise ConfigError(
                f"all_gather takes a dense tensor of rows, but got a {rows.layout} one of shape "
                f"{list(rows.shape)}; for a single number, pass value[None]"
            )
        return rows if gather is None else gather(rows)

    def split_batch(self, batch: Any, parts: int) -> Sequence[Any]:
        """Split a batch into a list of at most `parts` smaller ones, if you define this.

        Without it, batches are split by rows. The trainer moves each part to its device.
        """
        raise NotImplementedError

    @property
    def defines_split(self) -> bool:
        return type(self).split_batch is not Task.split_batch

    def set_progress(self, step: int, epoch: int) -> None:
        # Past `nn.Module.__setattr__`, which would show in a small step.
        vars(self).update(trainer_step=step, trainer_epoch=epoch)

    def check_training_rows(self, dataset: SparseDataset) -> None:
        """Refuse, before the first step, rows from which this task could learn nothing."""

    def default_metrics(self, scores: Any) -> dict[str, Any]:
        """Return the metrics to report beside `self.metrics`, given the first batch's scores."""
        return {}

    def scores(self, predictions: Any) -> Any:
        """Convert predictions for metrics and `predict`: logits to probabilities, for example."""
        return predictions

    def predict(self, model: nn.Module, batch: Any) -> Any:
        """Return a batch's scores. Override it if batches to predict lack what `step` needs."""
        if (predictions := self.step(model, batch).predictions) is None:
            raise ConfigError(
                f"{type(self).__name__}.step gives no predictions; put them in its StepOutput"
            )
        return self.scores(predictions)

    def score_all(self, model: nn.Module, batch: Any) -> Any:
        """Return what `load_model` and an export give. It is more if `predict` keeps the best."""
        return self.predict(model, batch)
