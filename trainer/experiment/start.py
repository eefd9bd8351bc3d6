"""What a training run starts from: its data, its model, and what a checkpoint gives them."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.checkpoint.growth import Growth
from trainer.errors import CheckpointError, ConfigError
from trainer.experiment.config.resolve import Origin, encoding_to_keep
from trainer.experiment.data import Datasets, summary
from trainer.experiment.job import Job
from trainer.experiment.models import Sizes, build_model, require_memory, wanted_sizes
from trainer.loop import Trainer
from trainer.loop.optimizers.carrying import CarriedState
from trainer.loop.snapshot import Weights
from trainer.loop.starting import trained_models
from trainer.placement.devices import CPU
from trainer.readers import Reader, TorchData
from trainer.utils import tree

log = logging.getLogger("trainer")


@dataclasses.dataclass
class Start:
    data: Datasets
    datasets: dict[str, Any]  # By their keys under `data`.
    sizes: Sizes
    model: nn.Module
    growth: Growth | None
    checkpoint: Mapping[str, Any] | None = None  # The content of the one to train further.
    keeps_meaning: bool = True  # Whether its features and outputs are still what they were.

    def load_weights(self) -> None:
        if self.checkpoint is not None:
            weights, saved = Weights(self.model), self.checkpoint["model"]
            if self.growth:
                saved = self.growth.widen(saved, weights.state_dict())
            weights.load_state_dict(saved)
            trained_models.add(self.model)

    def hand_over(self, trainer: Trainer) -> None:
        """Give the trainer the checkpoint's optimizer state, and let go of the checkpoint."""
        if self.checkpoint is not None and self.keeps_meaning:
            trainer.carried = CarriedState.from_checkpoint(
                self.checkpoint, self.growth.fill if self.growth else None
            )
        self.checkpoint = None


def prepare(job: Job) -> Start:
    config, origin = job.config, job.origin
    encoding = encoding_to_keep(config, origin)
    if encoding is None and config.data.grow:
        raise ConfigError(
            "data.grow=true needs a checkpoint that was trained on a file of the same format"
        )
    if origin is None or origin.is_resumed:
        start = _read_and_build(job, encoding, grow=False)
        if origin and isinstance(reader := start.data.reader, TorchData):
            _require_same_classes(origin.summary.get("reader", {}).get("classes"), reader.classes)
        return start

    checkpoint = job.read_checkpoint("model")
    start = _read_and_build(job, encoding, config.data.grow)
    if start.growth and (
        why := start.growth.obstacle(checkpoint["model"], start.model.state_dict())
    ):
        news = f"the data has {start.growth.news}"
        if config.data.grow:
            raise CheckpointError(f"{news}, but data.grow cannot give them to the model: {why}.")
        log.info(f"Though {news}, the model gets no rows for them, as {why}.")
        start = _read_and_build(job, encoding, grow=False)
    start.checkpoint, reader = checkpoint, start.data.reader
    if encoding is None:
        start.keeps_meaning = _keeps_meaning(reader, origin)
    else:
        start.keeps_meaning = not reader.has_new_labels
    return start


def _read_and_build(job: Job, encoding: Mapping[str, Any] | None, grow: bool | None) -> Start:
    """Read the data and build the model. A `grow` of None grows it if the data sets its width."""
    config, data = job.config, Datasets(job.config)
    wanted, reader = wanted_sizes(config.model), data.reader
    if isinstance(reader, Reader) and grow is not False and "out_features" in wanted:
        reader.grows_labels = reader.labels_are_ids
    if grow is None:
        grow = (
            encoding is not None and reader.can_grow and bool({"in_features", "fields"} & {*wanted})
        )
    earlier_ends = job.origin.summary.get("split_ends", ()) if job.origin else ()
    datasets = data.training(encoding, grow, earlier_ends)
    if config.data.test is not None:
        datasets["test"] = data.read("test")
    kind = config.data.reader["_target_"].rpartition(".")[2].removesuffix("Reader").lower()
    log.info(f"Data ({kind}): {', '.join(summary(*each) for each in datasets.items())}.")

    sizes = {name: data.size(name) for name in wanted}
    ranks = len(job.plan) if config.shard else None
    home = CPU if config.place else job.devices[0]  # Placed, only the host ever holds it all.
    if config.simulate != "shapes":  # Then the weights take no memory, and the report says more.
        require_memory(config.model, sizes, config.optimizer, home, ranks)
    model = build_model(config.model, sizes, config.shard)
    return Start(data, datasets, sizes, model, Growth.of(reader))


def _require_same_classes(old: list[Any] | None, new: list[Any] | None) -> None:
    """Refuse other names for the same class numbers, which a fingerprint would not show."""
    if old and new and [*map(str, old)] != [*map(str, new)]:
        raise CheckpointError(
            f"the training data's classes were {old[:9]} but are now {new[:9]}. Resume with the "
            "same, in the same order."
        )


def _keeps_meaning(reader: Any, origin: Origin) -> bool:
    """Whether a reader that was fitted anew reads rows as the checkpoint's did. If not, say so."""
    saved = origin.summary.get("reader")
    if not saved or _meaning(reader.state_dict()) == _meaning(saved):
        return True
    log.warning(
        "This data's features or classes are not numbered and scaled as the checkpoint's were, "
        "so its weights have to learn a new meaning."
    )
    return False


def _meaning(state: Mapping[str, Any]) -> Any:
    """Pick out of a reader's state, as plain data, all that decides what a feature means."""

    def plain(leaf: Any, _: tree.Path) -> Any:
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    numbers = [[n["column"], n["mean"], n["deviation"]] for n in state.get("numeric", ())]
    numbers += [[each["column"], each["edges"]] for each in state.get("buckets", ())]
    numbers += [[v["column"], v["means"], v["deviations"]] for v in state.get("vectors", ())]
    of_terms = "column", "vocabulary", "weighting", "averages"
    terms = [[each[key] for key in of_terms] for each in state.get("terms", ())]
    shared = [state.get("classes"), state.get("weighting"), state.get("hash_features")]
    is_divided = state.get("hash_features") and state.get("by_field")
    own = [state.get("index_base"), state.get("fields"), bool(is_divided)]
    return tree.map_leaves(plain, [*shared, *own, numbers, terms])
