"""Is `.device` right after 24 kinds of change, and what does reading it cost?

scripts/python --peers scripts/bench_device.py
"""

import statistics
import timeit

import torch
from benchmarks.device_cases import CASES, is_right
from benchmarks.report import machine, print_table
from lightning import LightningModule
from torch import nn

from trainer import DeviceMixin, simulate


class FirstParameter(nn.Module):
    @property
    def device(self):
        return next(self.parameters()).device


KINDS = {
    "placed-trainer": DeviceMixin,
    "Lightning": LightningModule,
    "`next(parameters())`": FirstParameter,
}


def read_costs(layers):
    timers = []
    for kind in KINDS.values():
        module = kind()
        module.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        timers.append(timeit.Timer("module.device", globals={"module": module}))
    rounds = [[timer.timeit(2000) / 2000 * 1e9 for timer in timers] for _ in range(15)]
    return [f"{statistics.median(times):.0f}" for times in zip(*rounds, strict=True)]


def walk_cost(layers: int) -> str:
    module = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
    timer = timeit.Timer(
        lambda: {each.device for each in (*module.parameters(), *module.buffers())}
    )
    return f"{statistics.median(timer.repeat(15, 20)) / 20 * 1e9:.0f}"


def main():
    print(f"{machine()}. Modules move from the CPU to a simulated GPU.\n")
    with simulate(1):
        devices = torch.device("cpu"), torch.device("cuda:0")
        right = {
            name: [is_right(name, kind, *devices) for kind in KINDS.values()] for name in CASES
        }
    rows = [[name, *("yes" if each else "no" for each in row)] for name, row in right.items()]
    rows.append([f"**Right, of {len(CASES)}**", *map(sum, zip(*right.values(), strict=True))])
    rows += [[f"**ns for a read, {layers} layers**", *read_costs(layers)] for layers in (2, 500)]
    rows += [["**ns for a walk through the tree, 500 layers**", walk_cost(500), "", ""]]
    print_table(["Change", *KINDS], rows)


if __name__ == "__main__":
    main()
