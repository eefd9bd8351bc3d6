"""torch's default threads over one thread: on a quiet machine, and on one that others use.

    scripts/python scripts/bench_threads.py

The neighbour is a second run like the first, or a busy process for every two cores.
"""

import multiprocessing
import os
import statistics
import time

import bench_deepfm
import torch
from benchmarks import peers, workload
from benchmarks.report import machine, print_table
from torch import nn

import trainer

ROUNDS, SECONDS = 3, 1.0
NEIGHBOURS = "Quiet", "Beside a busy process", "Beside a second run"


def mlp(width, batch_size):
    ours = peers.Ours(workload.Cell(64, width, batch_size, torch.device("cpu")))
    return lambda steps: ours.run(steps)[0]


def timed_fit(model, loader):
    def run(steps):
        marks = []

        class Timer(trainer.Callback):
            def on_step(self, event):
                marks.append(time.perf_counter())

        task, options = trainer.tasks.Classification(), {"max_steps": steps + 1}
        trainer.Trainer(model, task, device_ids=[], callbacks=[Timer()], **options).fit(loader)
        return (marks[-1] - marks[0]) / steps

    return run


def deepfm(batch_size):
    fields = bench_deepfm.field_sizes()
    ours = bench_deepfm.Ours(fields, *bench_deepfm.make_rows(fields, 40 * 4096), batch_size)
    return timed_fit(ours.model, ours.loader)


def plain_torch():
    layers = nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    batch = torch.randn(512, 256), torch.randint(2, (512,))
    return timed_fit(nn.Sequential(*layers, nn.Linear(256, 1)), [batch] * 1000)


CASES = {
    "MLP-64, 47k, 256": lambda: mlp(47_236, 256),
    "MLP-64, 47k, 4096": lambda: mlp(47_236, 4096),
    "MLP-64, 1M, 4096": lambda: mlp(1_000_000, 4096),
    "DeepFM, 4096": lambda: deepfm(4096),
    "torch's own layers, 512": plain_torch,
}


def serve(is_timed, barrier, has_finished):
    """Goes through all trials, as the run that is timed or as a neighbour."""
    default, rows = torch.get_num_threads(), []
    for name, make in CASES.items():
        run = make()
        torch.set_num_threads(1)
        run(3)
        steps = max(int(SECONDS / run(5)), 5)
        rows.append([name])
        for neighbour in NEIGHBOURS:
            ratios = []
            for _ in range(ROUNDS):
                times = []
                for threads in 1, default:
                    torch.set_num_threads(threads)
                    barrier.wait()
                    if is_timed:
                        time.sleep(0.25)  # The neighbour is at work before the run begins.
                        times.append(run(steps))
                        has_finished.set()
                    else:
                        disturb(neighbour, lambda: run(steps // 2), has_finished)  # noqa: B023
                    if barrier.wait() == 0:
                        has_finished.clear()
                ratios += [times[1] / times[0]] if times else []
            rows[-1] += [f"{statistics.median(ratios):.2f}"] if ratios else []
    if is_timed:
        print(f"{machine()}; the time with those threads over the time with one.\n")
        print_table(["Model, features, batch", *NEIGHBOURS], rows)


def disturb(neighbour, train, has_finished):
    if neighbour == "Beside a second run":
        while not has_finished.is_set():
            train()
    elif neighbour == "Beside a busy process":
        count = max(len(os.sched_getaffinity(0)) // 2, 1)
        busy = [multiprocessing.Process(target=spin, args=(has_finished,)) for _ in range(count)]
        for each in busy:
            each.start()
        for each in busy:
            each.join()
    has_finished.wait()


def spin(has_finished):
    while not has_finished.is_set():
        sum(range(10_000))


if __name__ == "__main__":
    shared = multiprocessing.Barrier(2), multiprocessing.Event()
    other = multiprocessing.Process(target=serve, args=(False, *shared))
    other.start()
    serve(True, *shared)
    other.join()
