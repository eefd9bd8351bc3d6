"""What a resume takes from its checkpoint, and what it needs to be told again."""

import shlex

import yaml

from tests.support.command import SMALL
from trainer import load_checkpoint, save_checkpoint

USER = "tests.support.user_code"


def config_of(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


def queued(cli, *arguments):
    return cli(*arguments, "resume=auto", "hydra.run.dir=job", folder="job")


def test_a_queued_job_keeps_every_key_that_is_not_set_again(cli):
    first = config_of(queued(cli, *SMALL, "model=mlp", "model.hidden=[8,4]", "scheduler=step"))
    again = queued(cli, "model=mlp", "trainer.max_epochs=3", "optimizer.lr=0.2")
    first["trainer"]["max_epochs"], first["optimizer"]["lr"] = 3, 0.2
    assert config_of(again) == first and "model.hidden=[8, 4]" in again.out


def test_the_users_own_files_count_as_set_also_where_they_give_the_default(cli):
    file = cli.home / "mine/experiment/mine.yaml"
    file.parent.mkdir(parents=True)
    for epochs, rate in (1, 0.5), (2, 0.1):
        file.write_text(f"# @package _global_\noptimizer:\n  lr: {rate}\n")
        run = queued(
            cli, *SMALL, "--config-dir=mine", "experiment=mine", f"trainer.max_epochs={epochs}"
        )
    assert [row["lr"] for row in run.table("history.csv")] == ["0.5", "0.1"]


def test_torchs_optimizers_need_no_trust_and_the_rest_takes_one_argument(cli):
    torchs = "optimizer._target_=torch.optim.AdamW", "scheduler=step", "data.layout=dense"
    torchs += ("scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "~scheduler.step_size")
    own = f"model._target_={USER}.Net", f"callbacks.record._target_={USER}.Record"
    run = cli(*SMALL, *torchs, *own)
    command = shlex.split(cli.refusal(f"resume={run.folder}", folder=run.folder).splitlines()[-1])
    assert command[3:] == [f"resume={run.folder}", f"allow=[{USER}.Net,{USER}.Record]"]
    assert cli(*command[3:], folder=run.folder).metrics == run.metrics
    assert "allow=" in cli.refusal(f"resume={run.folder}", folder=run.folder)


def test_a_checkpoint_cannot_vouch_for_itself_or_pass_other_code_as_torchs(cli):
    content = load_checkpoint(cli(*SMALL).folder / "checkpoints/last.pt")
    for planted in (
        {"allow": ["os.mkdir"], "model": {"_target_": "os.mkdir", "_args_": ["ran"]}},
        {"optimizer": {"_target_": "torch.optim.lr_scheduler.partial"}},
        {"model": {"_target_": "torch.optim.SGD"}},
    ):
        save_checkpoint(
            content | {"config": content["config"] | planted}, "job/checkpoints/last.pt"
        )
        for resume in ("resume=job", "resume=auto"):
            assert "does not ship" in cli.refusal(resume, "hydra.run.dir=job", folder="job")
    assert not (cli.home / "ran").exists()


def test_choosing_a_group_again_brings_no_new_default_in(cli):
    run = cli(
        *SMALL, "model=fm", "model.normalise=false", "task=regression", "data.val_split=random"
    )
    before, groups = run.metrics, ("model=fm", "task=regression", "data=synthetic")
    assert (
        cli("mode=evaluate", f"checkpoint={run.folder}", *groups).metrics["test"] == before["test"]
    )
    again = cli(f"resume={run.folder}", *groups, "trainer.max_epochs=3", folder=run.folder)
    assert [change["key"] for change in again.json("run.json")["changes"]] == ["trainer.max_epochs"]


def test_undoing_a_change_runs_no_code_that_was_not_named(cli):
    run = cli(*SMALL, f"model._target_={USER}.Net")
    assert "does not ship" in cli.refusal(f"resume={run.folder}", "model=linear", folder=run.folder)

    content = load_checkpoint(cli(*SMALL).folder / "checkpoints/last.pt")
    planted = {"step": 10, "key": "model._target_", "old": "os.mkdir", "new": None}
    save_checkpoint(content | {"changes": [planted]}, "planted.pt")
    assert "allow=[os.mkdir]" in cli.refusal("resume=planted.pt")
