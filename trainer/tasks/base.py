"""What the loop asks of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer.errors import ConfigError


class StepOutput(NamedTuple):
    """One shard's result. The loop divides the summed loss by the summed count."""

    loss_sum: Tensor
    count: Tensor | float  # type: ignore[assignment]  # Rows, tokens or nodes.
    predictions: Any = None
    targets: Any = None
    scalars: Mapping[str, Tensor | float] | None = None  # Means over `count`, for the history.
    extras: Mapping[str, Tensor] | None = None  # By row, for metrics whose `update` names them.


class Task(nn.Module):
    """A loss and its metrics. Its parameters and buffers are placed and saved with the model's.

    `metrics` maps names to torchmetrics metrics, which get `(scores, targets)` when evaluating.
    """

    splittable = True  # False if rows depend on each other, as the nodes of one graph do.
    labels = "classes"  # How a file's labels are read: "classes", "sets", "values" or "grades".
    takes_pairs = False  # True if every batch is `(inputs, targets)`, never a list of two rows.

    def __init__(self, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        # Not submodules: a replica needs no copy, and a cast must not lower their precision.
        self.metrics = dict((metrics or {}).items())

    def step(self, model: nn.Module, batch: Any) -> StepOutput:
        """Runs inside each replica or rank, on that device's shard."""
        raise NotImplementedError(f"{type(self).__name__} must define step(model, batch)")

    def split_batch(self, batch: Any, parts: int) -> Sequence[Any]:
        """Define this to say how a batch splits: into a list of at most `parts` smaller ones.

        Without it, batches are split by rows. The trainer moves each part to its device.
        """
        raise NotImplementedError

    @property
    def defines_split(self) -> bool:
        return type(self).split_batch is not Task.split_batch

    def default_metrics(self, scores: Any) -> dict[str, Any]:
        """Metrics to report beside `self.metrics`, given the first batch's scores."""
        return {}

    def quick_default_metrics(self, scores: Any) -> dict[str, Any]:
        """What the loop asks for: the same values, if possible without torchmetrics."""
        return self.default_metrics(scores)

    def scores(self, predictions: Any) -> Any:
        """Predictions as metrics and `predict` give them: probabilities for logits, say."""
        return predictions

    def predict(self, model: nn.Module, batch: Any) -> Any:
        """Override this if batches for prediction lack what `step` needs."""
        if (predictions := self.step(model, batch).predictions) is None:
            raise ConfigError(
                f"{type(self).__name__}.step gives no predictions; put them in its StepOutput"
            )
        return self.scores(predictions)
