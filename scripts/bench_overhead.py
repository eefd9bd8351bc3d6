"""What the framework itself costs: the loop, the import, and bytes between simulated GPUs.

scripts/python --peers scripts/bench_overhead.py
"""

import functools
import logging
import statistics
import subprocess
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data
from torch import nn

import trainer

STEPS, ROUNDS = 1000, 25
SGD = functools.partial(torch.optim.SGD, lr=0.01)


def bare_loop(model, batches):
    optimizer = SGD(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


def our_loop(model, batches):
    trainer.Trainer(model, trainer.tasks.Regression(), SGD, [], max_epochs=1).fit(batches)


def lightning_loop(model, batches):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            return F.mse_loss(model(batch[0]), batch[1])

        def configure_optimizers(self):
            return SGD(model.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
            Module(), iter(batches)
        )


def loop_overhead():
    loops = {
        "Bare loop": bare_loop,
        "placed-trainer": our_loop,
        "Lightning, barebones": lightning_loop,
    }
    batches = [(torch.randn(32, 16), torch.randn(32, 1)) for _ in range(STEPS)]
    times = {name: [] for name in loops}
    for _ in range(ROUNDS):
        for name, loop in loops.items():
            model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
            start = time.perf_counter()
            loop(model, batches)
            times[name].append((time.perf_counter() - start) / STEPS * 1e6)
    rows = []
    for name, own in times.items():
        ratios = [mine / bare for mine, bare in zip(own, times["Bare loop"], strict=True)]
        rows.append(
            [name, f"{statistics.median(own):.0f}", f"{statistics.median(ratios) - 1:+.0%}"]
        )
    print_table(["Trivial dense model", "µs for a step", "Over the bare loop"], rows)


def import_cost():
    script = """
from time import perf_counter as now
start = now()
import torch
middle = now()
from trainer import DeviceMixin
print((now() - middle) / (middle - start))
"""
    shares = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    print(f"Importing `DeviceMixin` adds {statistics.median(shares):.1%} to `import torch`.\n")


class FromShards(nn.DataParallel):
    """torch's wrapper, told only how to take a batch that is split already."""

    def scatter(self, inputs, kwargs, device_ids):
        return [(part,) for part in inputs[0]], [{} for _ in inputs[0]]


def traffic():
    data, moved, gradients = trainer.SparseDataset(*make_data(1_000_000, rows=256)), {}, []
    for name, wrap in {"torch": FromShards, "placed-trainer": trainer.DataParallel}.items():
        with trainer.simulate(2) as simulation:
            torch.manual_seed(0)
            model = trainer.models.MLP(1_000_000, 1, [64]).to("cuda:1")
            x, y = next(iter(trainer.SparseLoader(data, 256, ["cuda:1", "cuda:0"])))
            logits = wrap(model, [1, 0])(x)[:, 0]
            F.binary_cross_entropy_with_logits(logits, y.float()).backward()
            moved[name] = simulation.bytes_between_gpus
            gradients.append([parameter.grad.cpu().to_dense() for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-5)
    rows = [
        [name, f"{count / 1e6:.1f}", f"{moved['torch'] / count:.0f}x"]
        for name, count in moved.items()
    ]
    print_table(["DataParallel on simulated [1,0]", "MB between GPUs in a step", "Saving"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{machine()}\n")
    loop_overhead()
    import_cost()
    traffic()
