"""The manual's commands and examples run, and its references match the code."""

import inspect
import itertools
import json
import pydoc
import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch
import yaml

import trainer
from tests.support import manual
from tests.support.command import ROOT, python
from tests.support.data import dataset
from tests.support.manual import PAGES, name_of
from trainer import models, tasks
from trainer.experiment.config import schema
from trainer.experiment.config.inheritance import flatten

HAVE_OWN_TESTS = "tutorial", "how-to/fine-tuning", "how-to/clicks", "how-to/shared-machine"
HAVE_OWN_TESTS += "how-to/many-labels", "how-to/recommend"
SELF_CONTAINED = [page for page in PAGES if name_of(page) not in HAVE_OWN_TESTS]


def page_with_speed(page):
    """Those pages start ranks, launchers or MLflow."""
    is_slow = page.stem in ("several-gpus", "experiments")
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] * is_slow)


@pytest.mark.wide
@pytest.mark.parametrize(
    "page", [page_with_speed(page) for page in SELF_CONTAINED if manual.runs(page)]
)
def test_commands_run(cli, page):
    manual.run_commands(cli, page)
    has_scores = bool(list(cli.home.rglob("metrics.json")))
    assert has_scores != (page.stem == "will-it-fit")  # That page's run is to leave none.


def learns(names):
    loader = trainer.SparseLoader(dataset(), 16)
    run = trainer.Trainer(names["Net"](30, 1), tasks.Classification(), device_ids=[], max_epochs=9)
    run.fit(loader)
    assert run.evaluate(loader)["auroc"] > 0.8


def gives_a_logit_for_each_digit(names):
    images, _ = names["dataset"](5).tensors
    assert names["net"](8)(images).shape == (5, 10)


def predicts_the_validation_rows(names):
    right = (names["probabilities"] > 0.5).numpy() == names["val"].targets
    assert right.mean() == pytest.approx(names["best"]["accuracy"]) and right.mean() > 0.7


def gives_labels_by_their_probabilities(names):
    assert names["labels"].tolist() == [1 if each > 0.5 else -1 for each in names["probabilities"]]


def loads_onto_the_host(names):
    assert names["on_the_host"]["weights"].tolist() == [1, 1]


def unfreezes_and_stops(names):
    model = models.MLP(30, 1).requires_grad_(False)
    (first, frozen), *_, (_, last) = model.named_parameters()
    last.requires_grad_()
    before, loader = frozen.clone(), trainer.SparseLoader(dataset(), 16)
    callbacks = [names["Unfreeze"](first.rpartition(".")[0], 2), names["StopWhenGood"](0.7)]
    run = trainer.Trainer(model, tasks.Classification(), callbacks=callbacks, device_ids=[])
    run.fit(loader, loader)
    assert run.stop_reason == "callback" and not frozen.equal(before)


def has_tasks_that_train(names):
    assert all(each.grad is not None for each in names["model"].parameters())
    data = dataset()
    loader = trainer.SparseLoader(trainer.SparseDataset(data.to_scipy(), data.targets * 1.0), 16)
    run = trainer.Trainer(models.Linear(30, 1), names["Robust"](), device_ids=[], max_epochs=5)
    before = run.evaluate(loader)["mae"]
    assert run.fit(loader, loader)["mae"] < before


def splits_only_the_images(names):
    batch = {"images": torch.arange(4), "prompts": ["a", "b", "c", "d"]}
    _, second = names["SharedPrompts"]().split_batch(batch, 2)
    assert second["images"].tolist() == [2, 3] and second["prompts"] == batch["prompts"]


def takes_no_memory(names):
    assert names["model"][0].weight.is_meta


# What a page's examples must have achieved, unless they assert it themselves.
OUTCOMES = {
    "README": learns,
    "from-lightning": gives_a_logit_for_each_digit,
    "how-to/callbacks": unfreezes_and_stops,
    "how-to/own-model": learns,
    "how-to/python": predicts_the_validation_rows,
    "how-to/several-gpus": takes_no_memory,
    "how-to/tasks": has_tasks_that_train,
    "how-to/use-a-model": gives_labels_by_their_probabilities,
    "reference/checkpoints": loads_onto_the_host,
    "reference/training": splits_only_the_images,
}


@pytest.mark.wide
@pytest.mark.parametrize("page", [*filter(manual.examples, SELF_CONTAINED)], ids=name_of)
def test_examples_run(cli, page):
    names = manual.run_examples(cli, page)
    if name_of(page) in OUTCOMES or not all("assert " in each for each in manual.examples(page)):
        OUTCOMES[name_of(page)](names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_command_has_a_pattern_that_zsh_would_expand(page):
    for line in manual.commands(page):
        bare = re.sub(r"""'[^']*'|"[^"]*"|\s#.*""", "", line)
        assert not set(bare) & set("[]*?{}()"), line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles
            ]


def test_the_list_of_keys_is_whole_and_up_to_date():
    text = (ROOT / "docs/reference/keys.md").read_text()
    written = runpy.run_path(str(ROOT / "scripts/write_keys.py"))["page"]()
    assert text == written, "run: scripts/python scripts/write_keys.py"
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]*)` \|", text, re.M)
    defaults = {".".join(path): value for path, value in flatten(schema.default_keys())}
    assert {key: yaml.safe_load(value) for key, value in rows} == defaults


@pytest.mark.parametrize("reader", ["LibsvmReader", "MatrixReader", "TableReader"])
def test_every_option_of_a_reader_is_explained(reader):
    text = (ROOT / "docs/reference/data.md").read_text()
    options = inspect.signature(getattr(trainer.readers, reader)).parameters.keys() - {"labels"}
    assert [name for name in options if f"data.{name}" not in text] == []


def test_every_public_name_has_a_docstring_in_the_reference():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/reference/api.md").read_text(), re.M)
    assert {f"trainer.{name}" for name in trainer.__all__} <= set(listed)
    assert [name for name in listed if not pydoc.locate(name).__doc__] == []


@pytest.mark.slow
def test_the_tutorial(cli):
    page = ROOT / "docs/tutorial.md"
    manual.run_commands(cli, page, limit=None)
    linear, net = (
        json.loads((cli.home / f"runs/{name}/metrics.json").read_text())
        for name in ("linear", "net")
    )
    assert net["test"]["accuracy"] > max(0.9, linear["test"]["accuracy"])
    exec(manual.examples(page)[-1], {})


@pytest.mark.slow
def test_from_a_click_log_to_a_served_row(cli):
    page = ROOT / "docs/how-to/clicks.md"
    manual.run_commands(cli, page, limit="trainer.max_epochs=8")
    names = {}
    exec(manual.examples(page)[1], names)
    assert names["label"] == (names["chance"] > 0.5)

    # One row's score moves with the CPU's rounding, so judge Tuesday's new ads as a whole.
    pairs = list(itertools.product(range(50), range(30, 40)))
    rows = [names["row"] | {"user": user, "age": 18 + user, "ad": ad} for user, ad in pairs]
    scores = names["model"].scores(rows)
    is_match = torch.tensor([user % 2 == ad % 2 for user, ad in pairs])
    for group, chance in ((is_match, 0.8), (~is_match, 0.3)):
        weighted = chance / (chance + 2 * (1 - chance))  # A row with no click counts twice.
        assert scores[group].mean().item() == pytest.approx(weighted, abs=0.15)
    assert (cli.home / "runs/scored/predictions.csv").read_text().split()[1].endswith(",000000")


@pytest.mark.slow
def test_on_a_shared_machine(cli, caplog):
    page = ROOT / "docs/how-to/shared-machine.md"
    exec("\n".join(manual.examples(page)), {})
    assert "Training ran out of memory" in caplog.text

    lines = [line.replace("-- python", f"-- {sys.executable}") for line in manual.commands(page)]
    *plain, rehearsed = (shlex.split(line, comments=True)[1:] for line in lines)
    machine = (
        "-m",
        "trainer.rehearse",
        "--gpus",
        "4",
        "--busy",
        "0=79GiB,1=1GiB",
        "--",
        sys.executable,
    )
    for arguments in [*([*machine, *each] for each in plain), rehearsed]:
        done = python(*arguments, "trainer.max_steps=3", cwd=cli.home)
        assert "on a real GPU:\n  none" in done.stderr
        assert ("GPU 0  unused" in done.stderr) != ("+device_ids=[1,0]" in arguments)
        if arguments == [*machine, *plain[0]]:
            assert manual.blocks(page, "text")[0] in done.stdout


def test_the_worked_example(cli):
    shutil.copytree(ROOT / "examples/own_project", cli.home, dirs_exist_ok=True)
    run = cli("--config-dir", "my_conf", "experiment=mine", "device_ids=[1,0]", "simulate=true")
    assert "A callback stopped the run" in run.out and run.metrics["val"]["agreement"] >= 0.88
    named = "model._target_=my_code.GatedNet", "task._target_=my_code.HingeTask"
    predicted = cli("mode=predict", f"checkpoint={run.folder}", *named)
    assert len(predicted.table("predictions.csv")) == run.metrics["test"]["rows"]


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    folders = ROOT / "trainer", ROOT / "scripts", ROOT / "tests"
    files = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    names = set(re.findall(r"`([\w/]+\.py)`", text))
    assert names and [n for n in names if not any(f.endswith(f"/{n}") for f in files)] == []
