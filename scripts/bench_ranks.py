"""Two CPU ranks beside one process and beside a hand-written DDP loop; memory by number of ranks.

    scripts/python scripts/bench_ranks.py [tables] [dense] [memory]

gloo's bytes are read from the loopback interface's counter, so nothing else should be using it.
"""

import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data
from torch import nn

import trainer
from trainer.placement.links import Links

WIDTH, ROWS, STEPS, ROUNDS = 1_000_000, 100_000, 20, 5
WARM_UP = 3
CELLS = [([64], 256), ([64], 4096), ([64, 1024, 1024], 1024)]
DEEP, DEEP_BATCH = [512] * 9, 512


def loopback_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return next(each.bytes_sent for name, each in counters.items() if name.startswith("lo"))


linked_bytes = []  # What two ranks have sent each other over the trainer's own sockets.


def counting_exchange(links, outgoing, incoming, exchange=Links.exchange):
    other = 1 - dist.get_rank()
    linked_bytes.append(len(outgoing[other]) + len(incoming[other]))
    exchange(links, outgoing, incoming)


class Meter(trainer.Callback):
    def __init__(self):
        self.marks = []

    def mark(self, step):
        if step in (WARM_UP, WARM_UP + STEPS):
            self.marks.append(np.array([time.perf_counter(), loopback_bytes() + sum(linked_bytes)]))

    def on_step(self, event):
        self.mark(event.step)

    def per_step(self):
        """Seconds and bytes, on rank 0."""
        return (self.marks[1] - self.marks[0]) / STEPS if self.marks else np.zeros(2)


def ours(model, loader, **options):
    meter, task = Meter(), trainer.tasks.Classification()
    options |= {"device_ids": [], "callbacks": [meter], "max_steps": WARM_UP + STEPS}
    trainer.Trainer(model, task, **options).fit(loader)
    return meter.per_step()


def tables(rank):
    Links.exchange = counting_exchange
    data, rows = trainer.SparseDataset(*make_data(WIDTH, ROWS)), []
    ways = {"dp": {}, "ddp": {"strategy": "ddp"}, "tables": {"strategy": "ddp", "shard": "tables"}}
    for hidden, batch_size in CELLS:
        found = {way: [] for way in ways}
        for _, way in itertools.product(range(ROUNDS), ways):
            if rank == 0 or way != "dp":
                model = trainer.models.MLP(WIDTH, 1, hidden)
                found[way].append(ours(model, trainer.SparseLoader(data, batch_size), **ways[way]))
        if rank == 0:
            (alone, _), *others = (np.median(each, axis=0) for each in found.values())
            figures = [f"{alone / seconds:.2f}x, {sent / 1e6:.1f} MB" for seconds, sent in others]
            rows.append([hidden, batch_size, f"{alone * 1e3:.1f}", *figures])
    if rank == 0:
        print_table(["Hidden", "Batch", "One process, ms", "strategy=ddp", "shard=tables"], rows)


def deep_mlp():
    layers = [(nn.Linear(*widths), nn.ReLU()) for widths in itertools.pairwise(DEEP)]
    return nn.Sequential(*itertools.chain(*layers), nn.Linear(DEEP[-1], 2))


def by_hand(batches, rank):
    model, meter = nn.parallel.DistributedDataParallel(deep_mlp()), Meter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches, start=1):
        optimizer.zero_grad()
        F.cross_entropy(model(x.chunk(2)[rank]), y.chunk(2)[rank]).backward()
        optimizer.step()
        meter.mark(step)
    return meter.per_step()


def dense(rank):
    torch.manual_seed(0)  # Both ranks need the same batch.
    batch = torch.randn(DEEP_BATCH, DEEP[0]), torch.randint(2, (DEEP_BATCH,))
    batches = [batch] * (WARM_UP + STEPS)
    options = {"strategy": "ddp", "optimizer": lambda params: torch.optim.SGD(params, lr=0.01)}
    rounds = [
        (by_hand(batches, rank)[0], ours(deep_mlp(), batches, **options)[0])
        for _ in range(9 * ROUNDS)
    ]
    if rank == 0:
        times = [f"{seconds * 1e3:.1f}" for seconds in np.median(rounds, axis=0)]
        ratio = statistics.median(theirs / own for theirs, own in rounds)
        print_table(
            ["Hand-written DDP, ms", "strategy=ddp, ms", "Speed"], [[*times, f"{ratio:.2f}x"]]
        )


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train_and_save(rank, folder, steps):
    """Leaves this rank's peak memory in the folder."""
    loader = trainer.SparseLoader(trainer.SparseDataset(*make_data(4 * WIDTH, 2000)), 256)
    with torch.device("meta"):
        model = trainer.models.MLP(4 * WIDTH, 1, [64])
    options = {"strategy": "ddp", "shard": "tables", "folder": folder, "max_steps": steps}
    fitter = trainer.Trainer(model, trainer.tasks.Classification(), device_ids=[], **options)
    fitter.fit(loader, loader, resume="auto")
    Path(folder, f"{rank}.peak").write_text(str(peak_memory()))


def memory():
    rows = []
    for ranks in (1, 2, 4):
        peaks = []
        with tempfile.TemporaryDirectory() as folder:
            for steps in (2, 4):
                on_ranks(ranks, train_and_save, folder, steps)
                peaks.append(max(int(each.read_text()) for each in Path(folder).glob("*.peak")))
        rows.append([ranks, *(f"{peak / 1e9:.2f}" for peak in peaks)])
    print_table(["Ranks", "GB to train and save", "GB to resume and save"], rows)


def as_rank(rank, ranks, scratch, function, *arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
    function(rank, *arguments)
    dist.destroy_process_group()


def on_ranks(ranks, function, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(as_rank, (ranks, scratch, function, *arguments), nprocs=ranks)


if __name__ == "__main__":
    parts = {
        "tables": lambda: on_ranks(2, tables),
        "dense": lambda: on_ranks(2, dense),
        "memory": memory,
    }
    print(f"{machine()}; medians.\n")
    for name in sys.argv[1:] or parts:
        parts[name]()
