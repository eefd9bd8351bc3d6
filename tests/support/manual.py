"""Running the code blocks of a page of the manual."""

import re
import runpy
import shlex
import shutil

import numpy as np
import scipy.sparse
import torch

from tests.support.command import ROOT, python
from tests.support.data import dataset, write_libsvm

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS_OWN_PROCESS = {"search=optuna", "cluster=local"}  # Hydra's plugins.


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def examples(page):
    return blocks(page, "python")


def commands(page):
    return [
        line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()
    ]


def runs(page):
    """The arguments of each run that needs neither public data nor a cluster."""
    found = []
    for line in commands(page):
        run = re.match(r"(?:python -m trainer|scripts/run)( .*|$)", line)
        if run and "data_dir=" not in line and "cluster=slurm" not in line:
            found.append(shlex.split(run[1], comments=True))
    return found


def write_the_files_that_pages_name(folder):
    data = dataset(60)
    x, y = data.to_scipy(), data.targets
    for name in ("a9a", "a9a.t"):
        write_libsvm(folder / name, x, 2 * y - 1)
    for part in ("train", "test"):
        scipy.sparse.save_npz(folder / f"{part}.npz", x)
        np.save(folder / f"{part}.labels.npy", y)
    (folder / "train.csv").write_text("text,category\n" + "my card,card\nmy cash,cash\n" * 10)
    for example in ("own_project", "gan"):
        shutil.copytree(ROOT / "examples" / example, folder, dirs_exist_ok=True)


def run_commands(cli, page, limit="trainer.max_steps=12"):
    cli.has_plots = True
    write_the_files_that_pages_name(cli.home)
    for block in examples(page):
        if named := re.match(r"# (\w+\.py)\n", block):
            (cli.home / named[1]).write_text(block)
    for path, block in re.findall(
        r"`(\S+\.yaml)`:\n\n```yaml\n(.*?)^```", page.read_text(), re.S | re.M
    ):
        (cli.home / path).write_text(block)
    for line in commands(page):
        if (script := re.fullmatch(r"python (\w+\.py)", line)) and (cli.home / script[1]).exists():
            runpy.run_path(script[1])
    for arguments in runs(page):
        if any("device_ids=[1" in each for each in arguments) and torch.cuda.device_count() < 2:
            arguments.append("simulate=true")
        if limit and not {"--help", "--cfg"} & set(arguments):
            arguments.append(limit)
        if NEEDS_OWN_PROCESS & set(arguments):
            python("-m", "trainer", *arguments, cwd=cli.home)
        else:
            cli(*arguments, folder=".")


def run_examples(cli, page):
    """A page's examples share their names, and may use the run of the quick start."""
    write_the_files_that_pages_name(cli.home)
    quick_start = "data=libsvm", "data.train=a9a", "hydra.run.dir=runs/a9a"
    cli(*quick_start, "trainer.max_epochs=1", folder=".")
    if page.stem == "export":  # Its example opens what its commands write.
        run_commands(cli, page)
    names = {"__name__": "__main__"}
    for block in examples(page):
        exec(compile(block, page.name, "exec"), names)
    return names
