"""The manual's commands and examples run, and its references match the code."""

import dataclasses
import inspect
import re
import shlex
import shutil

import numpy as np
import pytest
import scipy.sparse
import torch
import yaml

import trainer
from tests.support.command import ROOT, python
from tests.support.data import dataset, write_libsvm
from trainer.experiment import components, schema
from trainer.loop import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    return [
        line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()
    ]


def runs(page):
    """The arguments of each run that needs neither public data nor a cluster."""
    for line in commands(page):
        found = re.match(r"(?:python -m trainer|scripts/run)(.*)", line)
        if found and "data_dir=" not in line and "cluster=slurm" not in line:
            yield shlex.split(found[1], comments=True)


def write_the_files_that_pages_name(folder):
    data = dataset(60)
    x, y = data.to_scipy(), data.targets
    for name in ("a9a", "a9a.t"):
        write_libsvm(folder / name, x, 2 * y - 1)
    for part in ("train", "test"):
        scipy.sparse.save_npz(folder / f"{part}.npz", x)
        np.save(folder / f"{part}.labels.npy", y)
    (folder / "train.csv").write_text("text,category\n" + "my card,card\nmy cash,cash\n" * 10)
    shutil.copytree(ROOT / "examples/own_project", folder, dirs_exist_ok=True)


@pytest.mark.parametrize("page", [page for page in PAGES if any(runs(page))], ids=lambda p: p.name)
def test_commands_run(cli, page):
    write_the_files_that_pages_name(cli.home)
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (cli.home / named[1]).write_text(block)
    for arguments in runs(page):
        if any("device_ids=[1" in each for each in arguments) and torch.cuda.device_count() < 2:
            arguments.append("simulate=true")
        if not {"--help", "--cfg"} & set(arguments):
            arguments.append("trainer.max_steps=12")
        if {"search=optuna", "cluster=local"} & set(
            arguments
        ):  # Plugins want a process of their own.
            python("-m", "trainer", *arguments, cwd=cli.home)
        else:
            cli(*arguments, folder=".")
    assert list(cli.home.rglob("metrics.json"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_examples_run(cli, page):
    """A page's examples share their names, and may use the run of the quick start."""
    write_the_files_that_pages_name(cli.home)
    cli(
        "data=libsvm",
        "data.train=a9a",
        "trainer.max_epochs=1",
        "hydra.run.dir=runs/a9a",
        folder=".",
    )
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_no_command_has_a_pattern_that_zsh_would_expand(page):
    for line in commands(page):
        bare = re.sub(r"""'[^']*'|"[^"]*"|\s#.*""", "", line)
        assert not set(bare) & set("[]*?{}()"), line


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles
            ]


def test_the_config_reference_is_the_schema():
    defaults = yaml.safe_load((schema.CONF / "config.yaml").read_text())
    groups = {"data", "trainer", "task", "model", "optimizer", "scheduler", "logger"}
    keys = {
        each.name: defaults[each.name]
        for each in dataclasses.fields(schema.Config)
        if each.name not in groups
    }
    keys |= {f"data.{name}": defaults["data"][name] for name in schema.DATA_KEYS}
    keys |= {
        f"trainer.{each.name}": defaults["trainer"][each.name]
        for each in dataclasses.fields(Settings)
    }
    rows = re.findall(
        r"^\| `([\w.]+)` \| `([^`]*)` \|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert {key: yaml.safe_load(value) for key, value in rows} == keys


@pytest.mark.parametrize("group", ["data", "task", "model", "optimizer", "scheduler", "logger"])
def test_every_choice_and_option_is_documented(group):
    text = (ROOT / "docs/config.md").read_text() + (ROOT / "docs/data.md").read_text()
    for path in (schema.CONF / group).glob("*.yaml"):
        target = components.locate(yaml.safe_load(path.read_text()), group)
        assert f"`{group}={path.stem}`" in text
        if target.__module__.startswith("trainer"):
            supplied = {"labels", "params", "optimizer", "in_features", "out_features"}
            for name in inspect.signature(target).parameters.keys() - supplied:
                assert f"`{name}`" in text or f"`{group}.{name}`" in text, name


def test_every_public_name_exists_and_is_documented():
    text = (ROOT / "docs/python.md").read_text()
    assert [
        name for name in trainer.__all__ if not getattr(trainer, name) or f"`{name}" not in text
    ] == []


def test_the_worked_example(cli):
    shutil.copytree(ROOT / "examples/own_project", cli.home, dirs_exist_ok=True)
    run = cli("--config-dir", "my_conf", "experiment=mine", "device_ids=[1,0]", "simulate=true")
    assert "A callback stopped the run" in run.out and run.metrics["val"]["agreement"] >= 0.88
    named = "model._target_=my_code.GatedNet", "task._target_=my_code.HingeTask"
    predicted = cli("mode=predict", f"checkpoint={run.folder}", *named)
    assert len(predicted.table("predictions.csv")) == run.metrics["test"]["rows"]
