"""DDP on CPU ranks with a 1M x 64 table: bytes in a step, and speed beside one process.

    scripts/python scripts/bench_ranks.py

Bytes are read from the loopback interface's counter, so nothing else should be using it.
"""

import statistics
import tempfile
import time

import numpy as np
import psutil
import torch
import torch.distributed as dist
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data

import trainer

WIDTH, ROWS, STEPS, ROUNDS = 1_000_000, 100_000, 20, 3
CELLS = [([64], 256), ([64], 4096), ([64, 1024, 1024], 4096)]


def loopback_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return next(each.bytes_sent for name, each in counters.items() if name.startswith("lo"))


def per_step(model, data, batch_size, strategy):
    """Seconds and bytes, on rank 0."""
    marks = []

    class Meter(trainer.Callback):
        def on_step(self, event):
            if event.step in (2, 2 + STEPS):
                marks.append(np.array([time.perf_counter(), loopback_bytes()]))

    options = {
        "device_ids": [],
        "strategy": strategy,
        "callbacks": [Meter()],
        "max_steps": 2 + STEPS,
    }
    loader = trainer.SparseLoader(data, batch_size)
    trainer.Trainer(model, trainer.tasks.Classification(), **options).fit(loader)
    return (marks[1] - marks[0]) / STEPS if marks else None


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    x, y = make_data(WIDTH, ROWS)
    data, rows = trainer.SparseDataset(x, y), []
    for hidden, batch_size in CELLS:
        model, alone, together = trainer.models.MLP(WIDTH, 1, hidden), [], []
        for _ in range(ROUNDS):
            if rank == 0:
                alone.append(per_step(model, data, batch_size, "dp")[0])
            together.append(per_step(model, data, batch_size, "ddp"))
        if rank == 0:
            seconds, sent = np.median(together, axis=0)
            halves = [
                x[at : at + batch_size // 2]
                for at in range(2 * batch_size, (2 + STEPS) * batch_size, batch_size // 2)
            ]
            touched = sum(len(np.unique(half.indices)) for half in halves) / STEPS
            one = statistics.median(alone)
            times = f"{one * 1e3:.1f}", f"{seconds * 1e3:.1f}", f"{one / seconds:.2f}x"
            rows.append([hidden, batch_size, f"{touched:,.0f}", f"{sent / 1e6:.1f}", *times])
    if rank == 0:
        print(f"{machine()}; median of {ROUNDS} rounds.\n")
        header = ["Hidden", "Batch", "Rows touched, both ranks", "MB sent, both ranks"]
        print_table([*header, "One process, ms", "Two ranks, ms", "Speed-up"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (scratch,), nprocs=2)
