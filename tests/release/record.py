"""Record what the installed release does, for every later one to be held to.

    python -m tests.release.record tests/fixtures/release-VERSION

Run it once, at the release's commit. The fixtures never change afterwards.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.release import surface
from tests.release.cases import CASES, COMMON
from tests.support.data import matrix, write_libsvm
from tests.support.manual import PAGES, blocks

GOOD = ["यह फिल्म बहुत अच्छी है", "कहानी शानदार थी", "a fine story", "Très bon film"]
BAD = ["यह फिल्म बहुत खराब है", "कहानी बेकार थी", "a dull story", "Quel navet"]
ROWS = 57


def write_data():
    random = np.random.default_rng(0)
    lines = ["review,city,price,liked"]
    for liked in random.integers(2, size=ROWS):
        review = random.choice(GOOD if liked else BAD)
        city = random.choice(["दिल्ली", "Pune", "pune", "Zürich", ""])
        lines.append(f"{review},{city},{random.normal(10 + liked):.2f},{['no', 'yes'][liked]}")
    Path("reviews.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    x = abs(matrix(ROWS, 12, 0.4))
    scores = x @ random.normal(size=(12, 3))
    write_libsvm(Path("classes.txt"), x, scores.argmax(1))
    write_libsvm(Path("sets.txt"), x, [",".join(map(str, np.flatnonzero(r >= 0))) for r in scores])


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "trainer", *arguments])
    if done.returncode not in (0, 143):
        sys.exit(done.returncode)


def record_case(name, case, target):
    run(*COMMON, *case.data, *case.arguments, *case.named_again, f"hydra.run.dir={name}")
    shutil.copytree(name, target / "run", ignore=shutil.ignore_patterns(".lock", "*.png"))
    use = f"checkpoint={name}", "device_ids=[]", *case.named_model
    run("mode=predict", *use, "hydra.run.dir=predicted")
    shutil.copy("predicted/predictions.csv", target)
    run(f"resume={name}", "trainer.max_steps=null", *case.named_again)
    (target / "resumed/checkpoints").mkdir(parents=True)
    for file in ("checkpoints/last.pt", "history.csv", "metrics.json"):
        shutil.copy(Path(name, file), target / "resumed" / file)


def record_programs(target):
    """The code blocks of the manual."""
    target.mkdir()
    for page in PAGES:
        kinds = ("sh", "python")
        code = [f"```{kind}\n{block}```\n" for kind in kinds for block in blocks(page, kind)]
        if code:
            (target / f"{page.stem}.txt").write_text("\n".join(code))


def main(target):
    target.mkdir()
    write_data()
    for file in {case.file for case in CASES.values()}:
        shutil.copy(file, target)
    for name, case in CASES.items():
        record_case(name, case, target / name)
    record_programs(target / "programs")
    outputs = {}
    for name, arguments in surface.COMMANDS.items():
        run(*arguments)
        outputs[name] = surface.output_files(Path(name))
    known = {"signatures": surface.signatures(), "config_keys": surface.config_keys()}
    (target / "surface.json").write_text(json.dumps(known | {"outputs": outputs}, indent=1) + "\n")


if __name__ == "__main__":
    fixtures = Path(sys.argv[1]).resolve()
    os.environ["PYTHONPATH"] = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(fixtures)
