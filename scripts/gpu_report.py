"""Run the tests that need real GPUs, then the main job on each placement, and print a report."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def run_tests():
    done = python("-m", "pytest", "-m", "gpus", "-q", "--tb=no", "-rfE")
    lines = done.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    print(f"Real-GPU tests: {lines[-1]}", *failures[:20], sep="\n  ")
    return done.returncode == 0


def test_loss(overrides):
    """The loss, or else the last line of the error."""
    with tempfile.TemporaryDirectory() as folder:
        common = "model=mlp", "optimizer=sgd", "trainer.max_epochs=3", f"hydra.run.dir={folder}"
        done = python("-m", "trainer", *common, *overrides)
        if done.returncode:
            return (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        return json.loads(Path(folder, "metrics.json").read_text())["test"]["loss"]


def run_jobs(count, extra):
    placements = [
        "device_ids=[0]",
        "device_ids=[0] data.resident=false",
        "device_ids=[0] strategy=ddp",
    ]
    if count > 1:
        placements += ["device_ids=[1]", "device_ids=[1,0]", "device_ids=[1,0] strategy=ddp"]
    expected, verdicts = test_loss(["device_ids=[]"]), []
    print(f"Main job, test loss on the CPU: {expected}")
    for placement in placements:
        loss = test_loss([*placement.split(), *extra])
        verdicts.append(
            {type(loss), type(expected)} == {float} and abs(loss - expected) < TOLERANCE
        )
        print(f"  {'ok    ' if verdicts[-1] else 'FAILED'} {placement}: {loss}", flush=True)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="try the jobs on simulated GPUs")
    print(f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}")
    if parser.parse_args().simulate:
        print("SIMULATED: this says nothing about real GPUs.")
        return run_jobs(2, ["simulate=true"])
    if not (count := torch.cuda.device_count()):
        print("This torch sees no GPU, so there is nothing to check.")
        return False
    print(f"CUDA {torch.version.cuda}: {', '.join(map(torch.cuda.get_device_name, range(count)))}")
    return all([run_tests(), run_jobs(count, [])])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
