"""Time LIBSVM parsing against scikit-learn, and print a Markdown table.

    python scripts/bench_parsing.py [--rows 100000] [--rounds 3]

The exit status is 1 if a target is missed. Memory figures need Linux.
"""

import argparse
import gc
import multiprocessing
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse
from benchmarks.memory import private_memory
from sklearn.datasets import load_svmlight_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.readers import read_libsvm
from trainer.readers.cache import cache_folder

WIDTH = 1_000_000
BYTES_PER_ROW = 64  # "A few numbers": eight of eight bytes.


def write_rows(path: Path, rows: int) -> None:
    """Log-normal row lengths, Zipf columns scattered over the width, and six-digit values."""
    random = np.random.default_rng(0)
    owners = np.repeat(np.arange(rows), random.lognormal(4.2, 0.7, rows).astype(int) + 1)
    ranks = (WIDTH ** random.random(len(owners))).astype(int) - 1
    columns = random.permutation(WIDTH)[ranks]
    indices = owners.astype(np.int32), columns.astype(np.int32)
    matrix = scipy.sparse.csr_matrix((np.ones(len(owners)), indices), (rows, WIDTH))
    matrix.data = random.integers(1, 10**6, matrix.nnz) / 10**6
    with path.open("wb") as file:
        for row, label in enumerate(random.choice([-1, 1], rows)):
            entries = slice(*matrix.indptr[row : row + 2])
            pairs = zip(
                matrix.indices[entries].tolist(), matrix.data[entries].tolist(), strict=True
            )
            file.write(f"{label} {' '.join(f'{c + 1}:{v:.6f}' for c, v in pairs)}\n".encode())


def seconds(read: Callable[[Path], object], path: Path, *, cold: bool = True) -> float:
    if cold:
        shutil.rmtree(cache_folder(), ignore_errors=True)
    gc.collect()
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def added_memory(path: Path, warm_up: Path) -> int:
    """The peak growth, in bytes, of resident memory that no file backs."""
    shutil.rmtree(cache_folder(), ignore_errors=True)
    read_libsvm(warm_up)
    before, peak = private_memory(lambda: read_libsvm(path))
    return peak - before


def check_agreement(path: Path) -> None:
    ours, (matrix, labels) = read_libsvm(path), load_svmlight_file(path, dtype=np.float32)
    if (ours.to_scipy() != matrix).nnz or (np.array(ours.classes)[ours.targets] != labels).any():
        sys.exit("The two readers disagree.")


def measure(folder: Path, rows: int, rounds: int) -> list[tuple[str, str, str, bool]]:
    tiny, small, large = folder / "tiny", folder / "small", folder / "large"
    tiny.write_text("1 1:1\n-1 2:1\n")
    write_rows(small, rows)
    with large.open("wb") as file:
        file.writelines([small.read_bytes()] * 10)
    check_agreement(small)  # This also compiles the scanner.
    samples = [
        (
            seconds(lambda path: load_svmlight_file(path, dtype=np.float32), small),
            seconds(read_libsvm, small),
            seconds(read_libsvm, large),
            seconds(read_libsvm, large, cold=False),
        )
        for _ in range(rounds)
    ]
    theirs, ours, tenfold, again = map(statistics.median, zip(*samples, strict=True))
    # A fresh process for each size, because memory that was freed earlier would be reused unseen.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        low, high = (pool.apply(added_memory, (path, tiny)) for path in (small, large))
    size, per_row = small.stat().st_size / 1e6, (high - low) / (9 * rows)
    few, many = f"{rows:,} rows", f"{10 * rows:,} rows"
    return [
        (
            f"scikit-learn, {few} ({size:,.0f} MB)",
            f"{theirs:.2f} s, {size / theirs:.0f} MB/s",
            "",
            True,
        ),
        (f"`read_libsvm`, {few}", f"{ours:.2f} s, {size / ours:.0f} MB/s", "", True),
        ("Speed against scikit-learn", f"{theirs / ours:.1f}x", "at least 8x", theirs >= 8 * ours),
        (
            f"Time at {many}",
            f"{tenfold:.2f} s, {tenfold / ours:.1f}x",
            "at most 11x",
            tenfold <= 11 * ours,
        ),
        (f"Second run, {many}", f"{again:.2f} s", "", True),
        (f"Memory outside the cache, {few}", f"{low / 1e6:.0f} MB", "", True),
        (f"Memory outside the cache, {many}", f"{high / 1e6:.0f} MB", "", True),
        (
            "Memory for each added row",
            f"{per_row:.0f} bytes",
            f"at most {BYTES_PER_ROW}",
            per_row <= BYTES_PER_ROW,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000, help="rows of the smaller file")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds; medians count")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRAINER_CACHE"] = str(Path(folder, "cache"))
        results = measure(Path(folder), arguments.rows, arguments.rounds)
    print(f"{platform.machine()}, one thread, median of {arguments.rounds} rounds.\n")
    print("| Measure | Result | Target |\n|---|---|---|")
    for name, result, target, met in results:
        print(f"| {name} | {result} | {target}{'' if met else ' (missed)'} |")
    return int(not all(met for *_, met in results))


if __name__ == "__main__":
    sys.exit(main())
