"""Features and targets, with named extras."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data._utils import collate as torch_collate  # The documented way to extend it.

from trainer.placement import map_tensors

# The extras that the trainer itself reads.
WEIGHT = "weight"  # How many rows each one counts as.
GROUP = "group"  # A number that the rows of one query share. They are never parted.
METRIC_GROUP = "metric_group"  # Likewise, but only metrics read it, so the rows may be parted.


@dataclass(eq=False)
class Batch:
    """A pair that unpacks as `x, y = batch`, with named `extras` that move and split with the rows.

    It is no tuple, because a DataLoader would rebuild one from its two items and lose the extras.
    """

    features: Any
    targets: Any = None
    extras: dict[str, Any] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.targets))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Any:
        return (self.features, self.targets)[index]

    def pin_memory(self) -> "Batch":
        """Pin its tensors. A DataLoader with `pin_memory=True` calls this."""
        return map_tensors(Tensor.pin_memory, self)


def _collate(samples: list[Batch], *, collate_fn_map: Any) -> Batch:
    fields = [{k: v for k, v in vars(sample).items() if v is not None} for sample in samples]
    return Batch(**torch_collate.collate(fields, collate_fn_map=collate_fn_map))


torch_collate.default_collate_fn_map[Batch] = _collate  # A dataset may give a Batch for each row.


def inputs_of(batch: Any) -> Any:
    """Return the first of a pair of inputs and targets, or else the whole batch."""
    return batch[0] if isinstance(batch, tuple | list | Batch) else batch
