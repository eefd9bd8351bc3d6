"""MLflow, against the real library with a local store; and trackers that fail."""

import contextlib
import json
import threading
import time

import pytest

from tests.support.command import SMALL
from tests.support.data import dataset
from tests.support.user_code import Net, SignalAt
from trainer import Callback, SparseLoader, Trainer, reporting
from trainer.errors import Interrupted
from trainer.tasks import Classification

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(mlflow|sqlalchemy|alembic)")


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


def runs_in(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def points(client, run, name):
    return sorted(
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)
    )


def test_a_resumed_run_is_one_record(cli, uri):
    logger = "logger=[mlflow,tensorboard]", f"logger.uri={uri}", "logger.experiment=resumed"
    run = cli(*SMALL, *logger, "logger.every=2", "trainer.clip_norm=1", "trainer.max_epochs=3")
    # Going back repeats steps, as a resume after a kill does.
    earlier = run.folder / "checkpoints/previous.pt"
    cli(f"resume={earlier}", "trainer.max_epochs=5", logger[1], folder=run.folder)

    client, (record,) = runs_in(uri, "resumed")
    history = run.table("history.csv")
    for column in ("val_loss", "val_accuracy", "train_loss", "train_grad_norm"):
        expected = [(int(row["step"]), float(row[column])) for row in history]
        assert (
            len(expected) == 5 and points(client, record, column.replace("_", "/", 1)) == expected
        )
    assert [step for step, _ in points(client, record, "step/loss")] == list(range(2, 26, 2))
    data = record.data
    assert data.metrics["best/test/accuracy"] == run.metrics["test"]["accuracy"]
    assert data.metrics["speed/rows_per_second"] > 0 < data.metrics["speed/data_wait"] <= 1
    assert (data.params["trainer.max_epochs"], data.tags["changed.trainer.max_epochs"]) == (
        "3",
        "5",
    )
    assert (record.info.status, record.info.run_name) == ("FINISHED", run.folder.name)
    with open(client.download_artifacts(record.info.run_id, "metrics.json", cli.home)) as file:
        assert json.load(file) == run.metrics
    assert len(list((run.folder / "tensorboard").iterdir())) == 2

    branch = cli(f"resume={run.folder}", "trainer.max_epochs=6", "logger.name=branch", logger[1])
    by_name = {each.info.run_name: each for each in runs_in(uri, "resumed")[1]}
    assert by_name[run.folder.name].data.metrics == data.metrics
    assert (
        len(points(client, by_name["branch"], "val/loss")) == len(branch.table("history.csv")) == 6
    )


def fit(*callbacks, loader=None, **options):
    options = {"max_epochs": 3, "callbacks": callbacks, "device_ids": [], **options}
    trainer = Trainer(Net(30, 1), Classification(), **options)
    trainer.fit(loader or SparseLoader(dataset(), 16), SparseLoader(dataset()))
    return trainer


def test_a_store_that_fails_for_a_while_gets_the_history_at_the_end(uri, cli, caplog):
    tracker = reporting.MLflow(uri, "outage")

    class Outage(Callback):
        def on_step(self, event):
            tracker.client = None if event.step > 5 else tracker.client

    history = fit(tracker, Outage()).progress.history
    assert caplog.text.count("MLflow failed, and training goes on") == 1
    client, (record,) = runs_in(uri, "outage")
    assert points(client, record, "val/loss") == [(row["step"], row["val_loss"]) for row in history]
    fit(tracker)
    assert len(runs_in(uri, "outage")[1]) == 2


def test_trackers_that_cannot_start_do_not_end_the_training(tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    trainer = fit(reporting.MLflow("nonsense://"), reporting.TensorBoard(), folder=tmp_path)
    assert trainer.progress.epoch == 3
    assert caplog.text.count("MLflow failed") == caplog.text.count("TensorBoard failed") == 1


def test_a_key_that_mlflow_would_refuse_is_mended(uri, tmp_path):
    keys = ["..", "a//b", "/root", "x" * 300, "x" * 301, "fine"]
    (tmp_path / "config.yaml").write_text(json.dumps(dict.fromkeys(keys, 1)))
    fit(reporting.MLflow(uri, "keys"), folder=tmp_path)
    _, (record,) = runs_in(uri, "keys")
    assert len(record.data.params) == len(keys) and "val/loss" in record.data.metrics


@pytest.mark.parametrize("stop", [None, 2])
def test_a_server_that_does_not_answer_holds_up_no_save(tmp_path, monkeypatch, caplog, stop):
    """Its first call lasts until the test ends."""
    has_ended = threading.Event()
    monkeypatch.setattr(reporting.MLflow, "_open", lambda *_: has_ended.wait())
    monkeypatch.setattr("trainer.reporting.mlflow._PATIENCE_SECONDS", 0.1)
    with pytest.raises(Interrupted) if stop else contextlib.nullcontext():
        fit(reporting.MLflow("http://127.0.0.1:9"), SignalAt(stop), folder=tmp_path)
    assert (tmp_path / "checkpoints/last.pt").exists()
    assert caplog.text.count("its server does not answer") == 1
    has_ended.set()


def test_a_server_gets_everything_in_the_background(uri, monkeypatch):
    import mlflow

    client = mlflow.MlflowClient(uri)
    monkeypatch.setattr(mlflow, "MlflowClient", lambda _: client)
    monkeypatch.setattr("trainer.reporting.mlflow._PATIENCE_SECONDS", 600)
    history = fit(reporting.MLflow("http://127.0.0.1:9", "remote")).progress.history
    _, (record,) = runs_in(uri, "remote")
    assert points(client, record, "val/loss") == [(row["step"], row["val_loss"]) for row in history]
    assert record.info.status == "FINISHED"


class Slow(list):
    """Each batch takes a second to load, on the test's own clock."""

    now = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.now += 1
            yield batch


@pytest.mark.parametrize("is_ours", [True, False])
def test_speed(is_ours, monkeypatch):
    slow = Slow(SparseLoader(dataset(50), 16))

    class ThreeSeconds(Callback):
        def on_step(self, event):
            slow.now += 3

        def on_evaluation(self, event):
            speeds.append(dict(event.speed))
            slow.now += 100

    speeds = []
    monkeypatch.setattr(time, "perf_counter", lambda: slow.now)
    fit(ThreeSeconds(), loader=None if is_ours else slow)
    seconds, share = (12, 0) if is_ours else (16, 0.25)
    assert speeds == [{"rows_per_second": 50 / seconds, "data_wait": share}] * 3
