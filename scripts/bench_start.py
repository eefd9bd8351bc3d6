"""How long whole commands take in a fresh process, beside `python -c "import torch"`.

    scripts/python scripts/bench_start.py DATA_FOLDER

docs/scores.md says what the folder holds; only a9a is read. The commands take turns, and each ratio
is taken within a round. A first round, which fills numba's and the readers' caches, is left out.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.report import machine, print_table

ROUNDS = 7
ROOT = Path(__file__).resolve().parents[1]
TORCH = "`import torch`"


def commands(data: Path) -> dict[str, tuple[list[str], int]]:
    """Python's arguments, and the exit status to expect."""
    a9a = ["data=libsvm", f"data.train={data / 'a9a/a9a'}", f"data.test={data / 'a9a/a9a.t'}"]
    return {
        TORCH: (["-c", "import torch"], 0),
        "`--help`": (["-m", "trainer", "--help"], 0),
        "A misspelt key": (["-m", "trainer", "optimizer.lrr=0.1"], 1),
        "Training on a9a": (["-m", "trainer", *a9a], 0),
    }


def seconds(arguments: list[str], status: int, folder: str) -> float:
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TRAINER_CACHE": f"{folder}/cache"}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    elapsed = time.perf_counter() - start
    if done.returncode != status or "Traceback" in done.stderr:
        sys.exit(f"python {' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    return elapsed


def main(data: Path, folder: str) -> None:
    rounds = [
        {name: seconds(*command, folder) for name, command in commands(data).items()}
        for _ in range(1 + ROUNDS)
    ][1:]
    rows = []
    for name in commands(data):
        ratios = [times[name] / times[TORCH] for times in rounds]
        typical = median(times[name] for times in rounds)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([name, f"{typical:.2f}", f"{median(ratios):.2f}x", spread])
    print(f"{machine()}; median of {ROUNDS} rounds.\n")
    print_table(["Command", "Seconds", f"Over {TORCH}", "Range"], rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), scratch)
