"""Exports a checkpoint, for `mode=export`, and chooses the rows on which the files are checked."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from trainer.batches import inputs_of
from trainer.batches.shards import even_shares
from trainer.checkpoint.folder import Checkpoints
from trainer.errors import ConfigError, require_extra
from trainer.experiment.config.schema import Config
from trainer.experiment.data import Datasets
from trainer.experiment.job import Job, Outcome
from trainer.experiment.trained import restore
from trainer.loop.settings import Gpus
from trainer.readers import TorchData
from trainer.sparse import SparseDataset, SparseLoader
from trainer.tasks import ModelLoss, Task

_ROWS = 64
_SPANS = 16  # The stretches of features that a made-up row draws from, if there are no fields.


def on_the_cpu(config: Config) -> Config:
    """Drop the keys of placement. The files hold no device, so an export takes no GPU."""
    unset: dict[str, Any] = dict.fromkeys(("place", "shard", "shard_blocks", "processes"))
    return dataclasses.replace(
        config, device_ids=[], gpus=Gpus(), strategy="dp", simulate=False, **unset
    )


def export(job: Job) -> Outcome:
    require_extra("export", "mode=export", "onnx", "onnxscript", "onnxruntime")
    # They import torch's compiler, which the other modes should not wait for.
    from trainer.export import files, tracing

    if not job.writes:
        return Outcome()
    content, data = job.read_checkpoint("reader"), Datasets(job.config)
    model, task = restore(job.config, content, data.reader)
    if type(task).predict is Task.predict:
        raise ConfigError(
            f"{type(task).__name__} predicts through step, which takes targets. To export it, "
            "define predict(self, model, batch), for a batch of inputs alone."
        )
    batches, datasets = _batches(data, content["sizes"].get("fields"))
    batches = [_without_targets(batch, model, task) for batch in batches]
    is_dense = job.config.data.layout == "dense"
    scorer = tracing.Scorer(model, task, batches[0], is_dense).eval()
    describe = getattr(data.reader, "exported_state", data.reader.state_dict)
    error = files.write_files(job.folder, scorer, batches, describe())
    Checkpoints(job.folder).keep_earlier_results()
    job.record_provenance(datasets)
    rows = "the first rows of data.test" if datasets else "made-up rows"
    print(f"Exported {files.ONNX}, {files.PROGRAM} and {files.ENCODING}.")
    print(f"On {rows}, their scores are within {error:.1e} of the run's.")
    print(f"Run folder: {job.folder}")
    return Outcome()


def _batches(data: Datasets, fields: Sequence[int] | None) -> tuple[list[Any], dict[str, Any]]:
    """Return batches of several sizes, the largest first, and the dataset that they are from."""
    if data.data.test is not None:
        rows = data.read("test", labelled=False)
    elif isinstance(data.reader, TorchData):
        raise ConfigError(
            "after data=torch, mode=export needs a few rows, to learn their shape; add "
            "data.test._target_=my_data.Rows"
        )
    else:
        width = data.reader.width
        rows = _made_up_rows(fields or even_shares(width, min(width, _SPANS)))

    def first(count: int, size: int) -> list[Any]:
        if not isinstance(rows, SparseDataset):
            return list(itertools.islice(data.reader.loader(rows, size, False, 0), count))
        layout = "coo" if data.data.layout == "coo" else "csr"
        loader = SparseLoader(rows, size, "cpu", layout=layout).ungrouped()
        return list(itertools.islice(loader, count))

    if len(singles := first(3, size=1)) < 3:
        raise ConfigError(f"data.test has {len(singles)} row(s); mode=export needs at least 3")
    return [*first(1, _ROWS), *first(1, 2), *singles], {"test": rows} if data.data.test else {}


def _made_up_rows(spans: Sequence[int]) -> SparseDataset:
    """Draw one or two features of each span for every row but the first, which is empty."""
    random, sizes = np.random.default_rng(0), np.array(spans)
    starts, sizes = (sizes.cumsum() - sizes)[sizes > 0], sizes[sizes > 0]
    columns = starts + random.integers(sizes, size=(2, _ROWS - 1, len(sizes)))
    rows = np.broadcast_to(np.arange(1, _ROWS)[:, None], columns.shape)
    values = random.uniform(0.1, 0.6, columns.size)
    entries = values, (rows.ravel(), columns.ravel())
    return SparseDataset(scipy.sparse.coo_array(entries, shape=(_ROWS, sum(spans))))


def _without_targets(batch: Any, model: nn.Module, task: Task) -> Any:
    inputs = inputs_of(batch)
    if isinstance(inputs, Mapping) and isinstance(task, ModelLoss):
        labels = inspect.signature(model.forward).parameters.get(task.label_key)
        if labels is None or labels.default is not labels.empty:
            inputs = {key: value for key, value in inputs.items() if key != task.label_key}
    is_named = isinstance(inputs, Mapping) and all(
        isinstance(each, Tensor) and each.layout == torch.strided for each in inputs.values()
    )
    if not (is_named or isinstance(inputs, Tensor)):
        raise ConfigError(
            f"the inputs in data.test are a {type(inputs).__name__}, but an exported model takes "
            "one tensor, or a dict that holds only dense tensors; change the dataset's rows"
        )
    return inputs
