"""The modes that use a checkpoint without training it: evaluate, predict and inspect."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from trainer import readers
from trainer.checkpoint.folder import Checkpoints, best_file
from trainer.checkpoint.shares import SavedTensor
from trainer.checkpoint.storage import map_divided, read_on_host
from trainer.experiment.config import components
from trainer.experiment.config.stored import escaped
from trainer.experiment.data import Datasets, summary
from trainer.experiment.job import Job, Outcome
from trainer.experiment.models import build_model
from trainer.experiment.trained import restore, restore_weights
from trainer.loop import Trainer
from trainer.placement import tensors_in
from trainer.reporting.predictions import prediction_columns, with_kept
from trainer.reporting.tables import show_table, write_columns, write_parquet
from trainer.sparse import SparseDataset
from trainer.tasks import Retrieval, Task

log = logging.getLogger("trainer")
_FEATURES_SHOWN = 20
_WRITERS = {"csv": write_columns, "parquet": write_parquet}
_READERS = {"libsvm": "LibsvmReader", "matrix": "MatrixReader", "table": "TableReader"}


def evaluate(job: Job) -> Outcome:
    trainer, data = _restore(job)
    test = data.read("test")
    _tell_of(test, data)
    loader = data.loader(test)
    metrics = {"test": trainer.evaluate(loader)}
    _record(job, test)
    job.finish(trainer, [loader], metrics)
    return Outcome(metrics)


def predict(job: Job) -> Outcome:
    trainer, data = _restore(job)
    # A task with no `predict` of its own predicts through `step`, which takes targets.
    labelled, kind = type(trainer.task).predict is Task.predict, job.config.predictions
    test, kept = data.read_with_kept("test", labelled, exact=kind == "parquet")
    _tell_of(test, data)
    loader = data.loader(test)
    if isinstance(trainer.task, Retrieval):
        trainer.task.k = job.config.top_labels or trainer.task.k
    blocks = prediction_columns(
        trainer.predict_batches(loader), trainer.task, data.reader.classes, job.config.top_labels
    )
    if job.writes:
        path = job.folder / f"predictions.{kind}"
        with ThreadPoolExecutor(1) as background:
            if isinstance(test, SparseDataset):  # Its digest is kept, for the run's record.
                background.submit(test.fingerprint)
            _WRITERS[kind](path, with_kept(blocks, kept))
        print(f"Predictions: {path}")
    else:
        for _ in blocks:  # Rank 0 needs this rank's share of each batch.
            pass
    _record(job, test)
    job.finish(trainer, [loader], {})
    return Outcome()


def _restore(job: Job) -> tuple[Trainer, Datasets]:
    config, content = job.config, job.read_checkpoint("reader")
    data = Datasets(config)
    if not config.shard:
        return job.make_trainer(*restore(config, content, data.reader)), data
    data.reader.load_state_dict(content["reader"])
    model = build_model(config.model, content["sizes"], config.shard)
    trainer = job.make_trainer(model, components.build(config.task, "task"))
    restore_weights(model, trainer.task, content)
    return trainer, data


def _record(job: Job, test: Any) -> None:
    if job.writes:
        Checkpoints(job.folder).keep_earlier_results()
    job.record_provenance({"test": test})


def _tell_of(test: Any, data: Datasets) -> None:
    log.info(f"Data: {summary('test', test)}, from {data.data.test}.")


def inspect_checkpoint(path: Path) -> None:
    """Print what a checkpoint holds. This builds no model and needs no device."""
    file = best_file(path)
    content, records = read_on_host(file)
    if "config" in content:
        print(OmegaConf.to_yaml(escaped(content["config"])))
    rows = [
        _row(record["path"], tensor, record["device"])
        for record, tensor in zip(records, tensors_in(content), strict=True)
    ]
    map_divided(
        lambda saved, path: rows.append(_row(path, saved, f"{saved.shares.ranks} ranks")), content
    )
    show_table(rows)
    if strongest := _strongest_features(content):
        print("The strongest features:")
        show_table(strongest)
    print(f"{file}: step {content.get('step', 'unknown')}")
    if history := content.get("progress", {}).get("history"):
        print("Latest evaluation:")
        show_table(history[-1:])


def _strongest_features(content: dict[str, Any]) -> list[dict[str, Any]]:
    """List a linear model's largest weights. With several outputs, a feature's largest counts."""
    state, model = content.get("reader") or {}, content.get("config", {}).get("model", {})
    if model.get("_target_") != "trainer.models.Linear" or state.get("format") not in _READERS:
        return []
    reader = getattr(readers, _READERS[state["format"]])(state["labels"])
    reader.load_state_dict(state)
    weight = content["model"]["weight"]
    weight = weight.read() if isinstance(weight, SavedTensor) else weight
    sizes, outputs = torch.abs(weight).max(dim=1)
    # With two classes, the one output is the second's.
    classes = (reader.classes or [])[-weight.shape[1] :]
    rows = []
    for feature in sizes.topk(min(_FEATURES_SHOWN, int(sizes.count_nonzero()))).indices.tolist():
        output = int(outputs[feature])
        row = {"feature": reader.name_of(feature), "weight": float(weight[feature, output])}
        rows.append(row | ({"for": str(classes[output])} if classes else {}))
    return rows


def _row(path: str, tensor: Any, device: str) -> dict[str, str]:
    return {
        "tensor": path.lstrip("/"),
        "shape": str(list(tensor.shape)),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": device,
    }
