"""Run the tests that need real GPUs, and the main job on each placement; time both back ends."""

import argparse
import contextlib
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from bench_step import GRAPH, OURS, TRITON, check_same_update, measure
from benchmarks import peers, workload
from benchmarks.report import geometric_mean, print_table

TINY = "data.rows=40", "data.batch_size=8", "model.hidden=[4]"
ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4
ENDLESS = "model=mlp", "trainer.max_epochs=1000000", "trainer.patience=null"
COUNT_FREE = """
from trainer.placement.claims import Claims
from trainer.placement.survey import survey
print(sum(not Claims().holders(gpu.uuid) and gpu.free >= gpu.total / 10 for gpu in survey()))
"""
WORTHWHILE = 1.1  # A smaller gain may be noise.


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def run_tests(selection):
    """In a process for each back end, as a bad kernel spoils all that follows it."""
    done = python("-m", "pytest", "-m", "gpus", "-k", selection, "--slow", "-q", "--tb=no", "-rfE")
    lines = done.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    print(f"Real-GPU tests ({selection}): {lines[-1]}", *failures[:20], sep="\n  ")
    return done.returncode == 0


def test_loss(overrides):
    """The loss, or else the last line of the error."""
    with tempfile.TemporaryDirectory() as folder:
        common = "model=mlp", "optimizer=sgd", "trainer.max_epochs=3", f"hydra.run.dir={folder}"
        done = python("-m", "trainer", *common, *overrides)
        if done.returncode:
            return (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        return json.loads(Path(folder, "metrics.json").read_text())["test"]["loss"]


def run_jobs(count, backend, extra):
    placements = [
        "device_ids=[0]",
        "device_ids=[0] data.resident=false",
        "device_ids=[0] strategy=ddp",
        "gpus.count=1",
        "device_ids=[0] place={first:cpu}",
        "device_ids=[0] trainer.micro_batch=100",
    ]
    if backend == "triton":
        placements.append("device_ids=[0] trainer.cuda_graph=true")
    if count > 1:
        placements += ["device_ids=[1]", "device_ids=[1,0]", "device_ids=[1,0] place={rest:0}"]
        on_ranks = "", "shard=tables", "shard=all", "place={first:cpu}", "trainer.micro_batch=100"
        placements += [f"device_ids=[1,0] strategy=ddp {keys}".strip() for keys in on_ranks]
    else:
        placements += [f"device_ids=[0] strategy=ddp shard={kind}" for kind in ("tables", "all")]
    expected, verdicts = test_loss(["device_ids=[]", *extra]), []
    print(f"Main job with trainer.backend={backend}; test loss on the CPU: {expected}")
    for placement in placements:
        loss = test_loss([*placement.split(), f"trainer.backend={backend}", *extra])
        verdicts.append(
            {type(loss), type(expected)} == {float} and abs(loss - expected) < TOLERANCE
        )
        print(f"  {'ok    ' if verdicts[-1] else 'FAILED'} {placement}: {loss}", flush=True)
    return all(verdicts)


def share_the_machine(launcher):
    """Start a run for each free GPU at once, and one more that has to wait until one is killed."""
    free = python(*launcher, "-c", COUNT_FREE).stdout.strip()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(name):
            keys = *ENDLESS, "gpus.wait=600", f"hydra.run.dir={folder}/{name}"
            command = [sys.executable, *launcher, "-m", "trainer", *keys]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            run = stack.enter_context(subprocess.Popen(command, cwd=ROOT, **quiet))
            stack.callback(run.terminate)
            return run

        def gpu_of(name, seconds=120):
            record, deadline = Path(folder, str(name), "run.json"), time.monotonic() + seconds
            while not record.exists() and time.monotonic() < deadline:
                time.sleep(0.2)
            return (
                json.loads(record.read_text())["devices"][0]["device"] if record.exists() else None
            )

        runs = [start(number) for number in range(int(free or 0))]
        taken = [gpu_of(number) for number in range(len(runs))]
        passed = bool(runs) and len(set(taken) - {None}) == len(runs)
        if passed:
            start("late")
            has_waited = gpu_of("late", seconds=20) is None
            victim = psutil.Process(runs[0].pid)
            (victim.children()[0] if launcher else victim).kill()
            passed = has_waited and gpu_of("late") == taken[0]
    print(f"  {'ok    ' if passed else 'FAILED'} runs at once took {taken}, and one more waited")
    return passed


def time_backends():
    """Triton's speed-up over torch's kernels on the first GPU, and a CUDA graph's over that."""
    contenders = {OURS: peers.Ours, TRITON: peers.OursWithTriton, GRAPH: peers.OursWithGraph}
    contenders["loop"] = peers.EmbeddingBagLoop
    rows, speed_ups = [], []
    for cell in workload.cells(torch.device("cuda:0")):
        check_same_update(cell, contenders)
        times = measure(cell, contenders, rounds=3, seconds=0.3)
        rows.append([cell, *(f"{ms:.3g}" for ms in times.values())])
        speed_ups.append((times[OURS] / times[TRITON], times[TRITON] / times[GRAPH]))
    print_table(["Milliseconds for a step", "torch", "triton", "graph", "EmbeddingBag loop"], rows)
    return map(geometric_mean, zip(*speed_ups, strict=True))


def advise(triton_passed):
    if not triton_passed:
        print("Set trainer.backend=torch: the checks of Triton's kernels did not all pass here.")
        return
    speed_up, of_graph = time_backends()
    choice = "triton" if speed_up >= WORTHWHILE else "torch"
    print(f"Set trainer.backend={choice}: Triton's steps run at {speed_up:.2f}x the speed here.")
    is_wanted = str(min(of_graph, speed_up * of_graph) >= WORTHWHILE).lower()
    print(f"Set trainer.cuda_graph={is_wanted}: replayed, they run at {of_graph:.2f}x that speed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="try the jobs on simulated GPUs")
    print(f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}")
    if parser.parse_args().simulate:
        print("SIMULATED: this says nothing about real GPUs.")
        # Triton's interpreter is slow, and no simulated timing is worth having.
        brief = ["simulate=true", "trainer.max_steps=4", *TINY]
        jobs = [run_jobs(2, "torch", ["simulate=true"]), run_jobs(2, "triton", brief)]
        return all([*jobs, share_the_machine(["-m", "trainer.rehearse", "--memory", "40GiB"])])
    if not (count := torch.cuda.device_count()):
        print("This torch sees no GPU, so there is nothing to check.")
        return False
    print(f"CUDA {torch.version.cuda}: {', '.join(map(torch.cuda.get_device_name, range(count)))}")
    torch_passed = all(
        [
            run_tests("not triton and not cuda_graph"),
            run_jobs(count, "torch", []),
            share_the_machine([]),
        ]
    )
    triton_passed = all([run_tests("triton or cuda_graph"), run_jobs(count, "triton", [])])
    advise(triton_passed)
    return torch_passed and triton_passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
