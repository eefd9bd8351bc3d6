"""Time a training step beside its peers, interleaved in one process, and print the tables.

    scripts/python --peers scripts/bench_step.py [--device cuda:0] [--threads 1] [--plot FILE]

Every contender starts from the same weights, sees the same rows, and runs Adagrad. Their weights
are compared after five steps, before anything is timed. `--baseline FOLDER` adds the trainer of
another checkout, such as the last release's.
"""

import argparse
import functools
import gc
import statistics

import torch
from benchmarks import baseline, peers, workload
from benchmarks.report import geometric_mean, machine, print_table

OURS, BASELINE = "placed-trainer", "Baseline"
TRITON, GRAPH = f"{OURS}, Triton", f"{OURS}, CUDA graph"
OWN_LOOP = "Our parts in a hand loop"
# Each is one of ours, and the peers of which the quickest in a cell counts.
TARGETS = {
    "Best hand-written loop in each cell": (OURS, ["EmbeddingBag loop", "Dense-optimizer loop"]),
    "FBGEMM fused embedding": (OURS, ["FBGEMM"]),
    "Hand-written sparse EmbeddingBag loop": (OURS, ["EmbeddingBag loop"]),
    "The same, for our parts in a hand loop": (OWN_LOOP, ["EmbeddingBag loop"]),
    "Lightning with our loader, layer and optimizer": (OURS, ["Lightning"]),
    "FBGEMM, for our CUDA graph": (GRAPH, ["FBGEMM"]),
    "The other checkout": (OURS, [BASELINE]),
}


def check_same_update(cell, contenders):
    """The largest difference from a contender's weights, as a share of the mean update."""
    tables = {name: make(cell).run(5, warm_up=0)[1] for name, make in contenders.items()}
    start = cell.initial_table()
    moved = (tables[OURS] - start).abs().sum()
    for name, table in tables.items():
        # Summed, since Adagrad turns rounding in a near-zero gradient into a full-sized step.
        if (error := (table - tables[OURS]).abs().sum() / moved) > 1e-3:
            raise SystemExit(f"{name} computes another update in {cell}: off by {error:.1e}")


def measure(cell, contenders, rounds, seconds):
    """The median milliseconds for a step, by contender."""
    runners = {name: make(cell) for name, make in contenders.items()}
    steps = dict.fromkeys(runners, 2)
    for _ in range(2):  # Two steps are too few to judge a quick contender by.
        for name, runner in runners.items():
            steps[name] = max(3, int(seconds / runner.run(steps[name])[0]))
    times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            gc.collect()
            times[name].append(runner.run(steps[name])[0] * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.add_subplot()
    names = list(next(iter(results.values())))
    for name, marker in zip(names, "oDs^vPX", strict=False):
        times = [row[name] for row in results.values()]
        axes.plot(times, list(results), marker, label=name, markersize=9 if name == OURS else 6)
    axes.set(xscale="log", xlabel="milliseconds for a step (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each timing")
    parser.add_argument("--only", nargs="*", help="the peers to run; all by default")
    parser.add_argument("--plot", help="where to save the picture")
    parser.add_argument("--baseline", help="another checkout of this project to time")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    contenders = {OURS: peers.Ours}
    if options.device.type == "cuda":
        contenders |= {TRITON: peers.OursWithTriton, GRAPH: peers.OursWithGraph}
    contenders[OWN_LOOP] = peers.OwnLoop
    for name, make in peers.PEERS.items():
        if options.only is None or name in options.only:
            contenders[name] = make
    if options.baseline:
        package = baseline.import_trainer(options.baseline)
        contenders[BASELINE] = functools.partial(baseline.Baseline, package)
    results = {}
    for cell in workload.cells(options.device):
        check_same_update(cell, contenders)
        results[str(cell)] = measure(cell, contenders, options.rounds, options.seconds)

    print(f"{machine(options.device)}; median of {options.rounds} rounds, in ms for a step.\n")
    rows = [
        [cell, *(f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in row.values())]
        for cell, row in results.items()
    ]
    print_table(["Model, features, batch", *contenders], rows)
    summary = []
    for title, (ours, names) in TARGETS.items():
        if all(name in contenders for name in [ours, *names]):
            ratios = [min(row[name] for name in names) / row[ours] for row in results.values()]
            spread = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
            summary.append([title, f"{geometric_mean(ratios):.2f}x", spread])
    print_table(["Speed-up over", "Geometric mean", "Range"], summary)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
