"""A checkpoint as a model that is ready to use."""

import contextlib
import copy
import functools
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from trainer.checkpoint.folder import best_file
from trainer.checkpoint.storage import read_on_host
from trainer.errors import DataError
from trainer.experiment.config import components
from trainer.experiment.config.schema import Config, parse, shipped_targets
from trainer.experiment.config.stored import stored_config
from trainer.experiment.data import make_reader
from trainer.experiment.models import build_model
from trainer.experiment.top import Top, TopLabels
from trainer.loop.loaders import in_order_of_rows, without_repeats
from trainer.loop.snapshot import Snapshot, weights_of
from trainer.placement import DeviceLike, DeviceMixin, concrete, device_guard, place, to_device
from trainer.placement.devices import CPU
from trainer.placement.layouts import Csr, PaddedCsr
from trainer.readers import TorchData
from trainer.reporting.predictions import labels_for
from trainer.sparse import SparseDataset, SparseLoader
from trainer.sparse.order import OrderedLoader
from trainer.tasks import Retrieval, Task


class TrainedModel(DeviceMixin):
    """The bare `model`, with what its run learned about the data. Calling it calls the model."""

    def __init__(self, model: nn.Module, task: Task, reader: Any, config: Config) -> None:
        super().__init__()
        self.model, self.task, self.reader = model, task, reader
        self.classes: list[Any] | None = reader.classes
        self._config, self._data = config, config.data
        self._is_bundled = {config.model["_target_"], config.task["_target_"]} <= shipped_targets()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and scipy.sparse.issparse(inputs[0]):
            return torch.cat([self.model(x) for x in self._batches(inputs[0])])
        return self.model(*inputs, **named)

    def scores(self, rows: Any) -> Tensor:
        """Return the task's scores, on the CPU, for rows like the training data's.

        They may be a file, a matrix, or for a table a frame or a list of dicts with its columns.
        After `data=torch` they may be a tensor, an array, a `Dataset` or a loader.
        """
        parts = list(self._scores(rows))
        return torch.cat(parts) if parts else torch.empty(0)

    def predict(self, rows: Any) -> Any:
        """Return one of the training file's own labels for each row, or a list for label sets."""
        if isinstance(self.task, Retrieval):
            return np.array([labels[0] for labels in self.top(rows, k=1).labels])
        parts = [labels_for(scores, self.task, self.classes) for scores in self._scores(rows)]
        if self.task.labels == "sets" and all(isinstance(part, list) for part in parts):
            return [labels for part in parts for labels in part]
        return (
            np.concatenate(parts) if parts else labels_for(torch.empty(0), self.task, self.classes)
        )

    def encode(self, rows: Any) -> dict[str, np.ndarray]:
        """Return the `offsets`, `indices` and `values` that the files of `mode=export` take."""
        if isinstance(self.reader, TorchData) and not scipy.sparse.issparse(rows):
            raise DataError(
                "the model was trained with data=torch, so it has no encoding; give the exported "
                "model the tensors themselves"
            )
        found = self._encoded(rows).features
        return {  # They are copies, as a file's rows are mapped from the cache.
            "offsets": np.array(found.offsets, np.int64),
            "indices": np.array(found.columns, np.int64),
            "values": np.array(found.values, np.float32),
        }

    def top(self, rows: Any, k: int = 10, exclude: Iterable[Any] | None = None) -> Top:
        """Return each row's `k` best labels and their scores, after `task=retrieval`.

        `exclude` has a list for each row, of labels that it must not get.
        """
        with device_guard(self.device):
            return self._top_labels(self._batches(rows), self.device, k, exclude)

    @functools.cached_property
    def _top_labels(self) -> TopLabels:
        return TopLabels(self.model, self.task, self.classes)

    @torch.no_grad()
    def _load_kernels(self) -> None:
        """Load the kernels from the disk now, so that the first request does not wait for them."""
        nothing = SparseDataset(scipy.sparse.csr_array((1, self.reader.width)))
        with device_guard(self.device):
            self.model(*SparseLoader(nothing, 1, self.device, layout=self._data.layout))

    def _scores(self, rows: Any) -> Iterator[Tensor]:
        # Inference mode is quicker, but a user's model might keep tensors that it could not train.
        without_gradients = torch.inference_mode if self._is_bundled else torch.no_grad
        device = self.device
        with contextlib.nullcontext() if device == CPU else device_guard(device):
            for x in self._batches(rows, may_give_parts=self._is_bundled):
                with without_gradients():
                    scores = self.task.score_all(self.model, x).cpu()
                yield scores

    def _batches(self, rows: Any, may_give_parts: bool = False) -> Iterable[Any]:
        if isinstance(self.reader, TorchData) and not scipy.sparse.issparse(rows):
            return (to_device(batch, self.device) for batch in self._torch_batches(rows))
        dataset, layout = self._encoded(rows), self._data.layout
        if len(dataset) == 1:  # A served row is its own batch, and need not wait for a loader.
            found = dataset.features
            arrays = [np.array(each) for each in (found.offsets, found.columns, found.values)]
            row, device = Csr.from_arrays(arrays, found.width), self.device
            row = row if device == CPU else row.to(device)
            return [PaddedCsr(row) if may_give_parts and layout == "csr" else row.as_layout(layout)]
        return SparseLoader(dataset, self._data.batch_size, self.device, layout=layout)

    def _encoded(self, rows: Any) -> SparseDataset:
        if isinstance(rows, SparseDataset):  # It may have been weighted or hashed already.
            raise DataError("give the file's path, a frame or a SciPy matrix, not a SparseDataset")
        is_file = isinstance(rows, str | os.PathLike)
        return self.reader.read(rows, labelled=False) if is_file else self.reader.encode(rows)

    def _torch_batches(self, rows: Any) -> Iterable[Any]:
        size = self._data.batch_size
        if isinstance(rows, np.ndarray):
            rows = torch.tensor(rows)
            rows = rows.float() if rows.is_floating_point() else rows
        if isinstance(rows, Tensor):
            return rows.split(size) if rows.layout == torch.strided else [rows]
        if isinstance(rows, Dataset):  # Only now does its collate_fn need the user's trust.
            rows = make_reader(self._config).loader(rows, size, shuffle=False, seed=0)
        if isinstance(rows, OrderedLoader):
            return in_order_of_rows(rows).in_order()
        if not isinstance(rows, DataLoader):
            raise DataError(
                f"the model was trained with data=torch, and got a {type(rows).__name__}; give a "
                "tensor of rows, a Dataset or a loader"
            )
        return in_order_of_rows(without_repeats(rows))


def restore(config: Config, content: dict[str, Any], reader: Any) -> tuple[nn.Module, Task]:
    """Build the checkpoint's model and task on the CPU, and load its state into `reader`."""
    reader.load_state_dict(content["reader"])
    model = build_model(config.model, content["sizes"])
    task = components.build(config.task, "task")
    restore_weights(model, task, content)
    return model, task


def restore_weights(model: nn.Module, task: Task, content: dict[str, Any]) -> None:
    Snapshot(**weights_of(model, task)).restore(content)
    task.set_progress(content["step"], content["progress"]["epoch"])


def load_model(
    path: str | os.PathLike[str], device: DeviceLike = "cpu", allow: Collection[str] = ()
) -> TrainedModel:
    """Load the best weights of a run's folder, or those of a checkpoint file, in eval mode.

    A class of your own is imported only if its dotted path is in `allow`.
    """
    file = best_file(Path(path))
    content = read_on_host(file)[0]
    config = parse(stored_config(content, file, [allow] if isinstance(allow, str) else allow))
    # Predicting needs no metric, and a tensor no collate_fn, so they need no trust.
    config.task.pop("metrics", None)
    bare = copy.deepcopy(config)
    bare.data.reader.pop("collate_fn", None)
    reader = make_reader(bare)
    trained = TrainedModel(*restore(config, content, reader), reader, config)
    trained = place(trained, concrete(device)).eval()
    if hasattr(reader, "prepare_to_serve"):
        reader.prepare_to_serve()
        if config.model["_target_"] in shipped_targets():  # Running a user's might change it.
            trained._load_kernels()
    return trained
