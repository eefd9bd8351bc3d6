import pytest
import torch

from tests.support.command import SMALL
from trainer.experiment.config.schema import CONF


def test_the_default_run_learns_and_writes_its_files(cli):
    cli.has_plots = True
    run = cli()
    assert "synthetic" in run.out and run.out.index("role") < run.out.index("step")
    assert run.metrics["test"].keys() == {"loss", "rows", "accuracy", "auroc", "calibration"}
    assert run.metrics["test"]["accuracy"] > 0.9 and str(run.folder) in run.out
    files = {path.relative_to(run.folder).as_posix() for path in run.folder.rglob("*.*")}
    assert files >= {"history.csv", "placement.json", "config.yaml", "run.json", "curves.png"}
    assert files >= {f"checkpoints/{name}.pt" for name in ("last", "previous", "best")}
    record = run.json("run.json")
    assert (
        record["versions"]["torch"] == torch.__version__
        and len(record["data"]["train"]["sha256"]) == 64
    )


def test_two_runs_never_share_a_default_folder(cli):
    for _ in range(2):
        cli(*SMALL, folder=".")
    cli.refusal("seed=x", folder=".")
    assert len(list((cli.home / "runs").iterdir())) == 2


@pytest.mark.slow
def test_all_three_spellings_give_one_run(cli):
    runs = [cli(*SMALL, f"{plus}device_ids=[1,0]", "simulate=true") for plus in ("", "+", "++")]
    assert len({(run.folder / "config.yaml").read_text() for run in runs}) == 1
    assert runs[0].json("placement.json")["devices"][0]["device"] == "cuda:1"


@pytest.mark.wide
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+device_id=[1,0]", "Did you mean device_ids?"),
        ("device_id=[1,0]", "Did you mean device_ids?"),
        ("+trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("max_epochs=3", "Did you mean trainer.max_epochs?"),
        ("data.batchsize=3", "Did you mean data.batch_size?"),
        ("model=mlp +model.dropuot=0.1", "Did you mean model.dropout?"),
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("model=mpl", "Did you mean mlp?"),
        ("device_ids=[true]", "holds True"),
        ("device_ids=[1.0]", "holds 1.0"),
        ("device_ids=[0,0] simulate=true", "repeats 0"),
        ("device_ids=1", "must be a list"),
        ("device_ids=1,0", "device_ids=[1,0]"),
        ("device_ids=[1,0", "cannot read the argument"),
        ("trainer.max_epochs=many", "trainer.max_epochs is 'many'; give a whole number"),
        ("trainer.accumulate=0", "trainer.accumulate is 0"),
        ("trainer.precision=half", "give fp32, bf16 or fp16"),
        ("optimizer.lr=fast", "optimizer.lr is 'fast'"),
        ("model=mlp model.hidden=64", "give a list of widths"),
        ("mode=test", "give train or evaluate or predict or export or inspect"),
        ("mode=predict", "needs checkpoint="),
        ("processes=2", "needs strategy=ddp"),
        ("data.train=a9a", "add data=libsvm"),
        ("data=libsvm", "data.train is not set"),
        ("data=libsvm data.train=naïve(1).txt", "naïve(1).txt"),
        ("data=torch data.train=a9a", "data.train._target_"),
        ("model._target_=nowhere.Net", "No module named 'nowhere'"),
        ("model._target_=torch.nn.Conv2d", "missing a required argument: 'in_channels'"),
        ("seed=${nothing}", "nothing"),
        ("experiment=a9a", "data/a9a/a9a"),
        ("--epochs 2", "--epochs is not a flag"),
        ("model._target_=trainer.models.MLp", "Did you mean MLP?"),
        ("mode=predict checkpoint=two data.train=two", "use data.test"),
        ("seed=???", "seed is not set"),
        ("resume=nowhere", "nowhere does not exist"),
        (
            "data.features=2000000000 model=mlp model.hidden=[4096] data=libsvm data.train=two",
            "data.hash_features",
        ),
    ],
)
def test_a_mistake_gets_one_message(cli, arguments, message):
    (cli.home / "two").write_text("0 1:1\n1 2:1\n")
    assert message in cli.refusal(*arguments.split())


def test_the_users_own_exception_keeps_its_traceback(cli):
    (cli.home / "broken_import.py").write_text("import no_such_package\n")
    (cli.home / "broken_model.py").write_text("def make():\n    return 1 / 0\n")
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        cli("model._target_=broken_import.Net")
    with pytest.raises(ZeroDivisionError):
        cli(*SMALL, "model._target_=broken_model.make")


def test_help_is_about_this_product(cli):
    text = cli("--help").out
    assert text.startswith("placed-trainer") and "model: dcn, deepfm, fm, linear, mlp" in text


CHOICES = [
    f"{group}={path.stem}"
    for group in ("model", "optimizer", "scheduler", "logger")
    for path in sorted((CONF / group).glob("*.yaml"))
]


@pytest.mark.wide
@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_choice_trains(cli, choice):
    losses = [float(row["train_loss"]) for row in cli(*SMALL, choice).table("history.csv")]
    assert losses[1] < losses[0]


def test_a_config_folder_of_ones_own(cli):
    (folder := cli.home / "my_conf/experiment").mkdir(parents=True)
    (folder / "mine.yaml").write_text("# @package _global_\ntrainer:\n  max_steps: 3\n")
    run = cli(*SMALL, "--config-dir", "my_conf", "experiment=mine", "seed=1")
    assert run.table("history.csv")[-1]["step"] == "3"
    (folder / "mine.yaml").write_text("# @package _global_\ntrainer:\n  max_step: 3\n")
    assert "Did you mean" in cli.refusal("--config-dir", "my_conf", "experiment=mine")
    (folder / "mine.yaml").write_text("trainer: [\n")
    assert "mine.yaml" in cli.refusal("--config-dir", "my_conf", "experiment=mine")
    (folder.parent / "config.yaml").write_text("seed: 1\n")
    assert "Hydra would ignore it" in cli.refusal("--config-dir", "my_conf")


def test_the_saved_config_reproduces_the_run(cli):
    first = cli(*SMALL, "model=mlp", "model.hidden=[8]", "seed=3")
    again = cli("--config-path", first.folder)
    torch.testing.assert_close(again.weights(), first.weights(), atol=0, rtol=0)


def test_validation_can_be_the_tail_a_file_or_nothing(cli):
    (cli.home / "rows").write_text("0 1:1\n1 2:1\n" * 4 + "1 1:1\n" * 2)
    data = "data=libsvm", "data.train=rows"
    tail = cli(*data, "data.val_split=tail", "data.val_fraction=0.2").metrics["val"]
    assert (tail["rows"], tail["accuracy"], tail["auroc"]) == (2, 0, None)
    assert cli(*data, "data.val=rows").metrics["val"]["rows"] == 10
    run = cli(*data, "data.val_fraction=0", "data.test=rows", "trainer.max_steps=3")
    assert run.metrics["val"] == {} and run.metrics["test"]["rows"] == 10
    torch.testing.assert_close(run.weights("best.pt"), run.weights())


def test_tensorboard_reads_the_events(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = cli(*SMALL, "logger=tensorboard", "logger.every=2")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    history = [float(row["val_loss"]) for row in run.table("history.csv")]
    assert [each.value for each in events.Scalars("val/loss")] == pytest.approx(history)
    assert [each.step for each in events.Scalars("step/loss")] == [2, 4, 6, 8, 10]


def test_a_terminal_gets_a_progress_bar(cli, monkeypatch):
    assert "\x1b[" not in cli(*SMALL).out
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("TERM", "xterm")
    assert "━" in cli(*SMALL).out
