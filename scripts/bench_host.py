"""The host's time for a GPU's step, estimated on the CPU. It is not a GPU's timing.

    scripts/python scripts/bench_host.py

Each contender runs the code that it would for a GPU, on host tensors and batches of two rows, so
that Python, the dispatcher and autograd are all that takes time. A Triton kernel goes through
Triton's own handling of its arguments, and is then not run. The driver's time for a launch, and
any wait for a GPU, are left out on all sides; the launches and waits are counted beside it.
"""

import contextlib
import functools
import statistics
from unittest import mock

import numpy as np
import torch
import triton
from benchmarks import peers, workload
from benchmarks.report import machine, print_table
from triton.compiler import make_backend
from triton.runtime.jit import compute_cache_key, create_function_from_signature

from trainer import simulate
from trainer.backends import TORCH, choice
from trainer.backends.gpu import TritonBackend
from trainer.sparse import loader, sources

STEPS, ROUNDS = 300, 9
COMPILER = make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
binders, keys = {}, {}


def bind_only(kernel, *arguments, grid, warmup, **options):
    if (bind := binders.get(id(kernel))) is None:
        bind = create_function_from_signature(kernel.signature, kernel.params, COMPILER)
        binders[id(kernel)] = bind
    _, specialization, rest = bind(*arguments, **options)
    compute_cache_key(keys, specialization, rest)


@contextlib.contextmanager
def as_on_a_gpu(backend):
    """Has the CPU's tensors take a GPU's back end, and a resident loader's way of gathering."""
    supports = TritonBackend.supports

    def takes_host_tensors(self, tensors, rule):
        supports(self, tensors, rule)
        return True

    with (
        mock.patch.object(choice, "NUMBA", backend),
        mock.patch("trainer.loop.trainer.backend_named", lambda *_: backend),
        mock.patch.object(TritonBackend, "supports", takes_host_tensors),
        mock.patch.object(triton.runtime.JITFunction, "run", bind_only),
        mock.patch.object(loader, "open_source", lambda x, _, at, __: sources._Resident(x, at)),
        mock.patch("trainer.loop.run.require_finite_loss", lambda *_: None),
        mock.patch("trainer.loop.checkpoint_manager.require_finite_weights", lambda *_: None),
        mock.patch("trainer.loop.compiled_steps._is_linear_on_cpu", lambda _: False),
    ):
        yield


CONTENDERS = {
    "placed-trainer, `backend=triton`": (
        peers.OursWithTriton,
        functools.partial(as_on_a_gpu, TritonBackend(is_checked=False)),
    ),
    "placed-trainer, `backend=torch`": (peers.Ours, functools.partial(as_on_a_gpu, TORCH)),
    "EmbeddingBag loop": (peers.EmbeddingBagLoop, contextlib.nullcontext),
}


def count_launches(make, hidden):
    """The mean launches and waits in a step on a simulated GPU, gathering its batch included."""
    totals = []
    for steps in (1, 1, 17):  # The first run checks the kernels.
        with simulate(1) as simulation:
            make(workload.Cell(hidden, 47_236, 2, torch.device("cuda:0"))).run(steps)
        totals.append(np.array([simulation.launches, simulation.synchronizations]))
    return ((totals[2] - totals[1]) / 16).round(1)


def measure(hidden):
    cell = workload.Cell(hidden, 47_236, 2, torch.device("cpu"))
    times = {name: [] for name in CONTENDERS}
    runners = {name: make(cell) for name, (make, _) in CONTENDERS.items()}
    for _ in range(ROUNDS):
        for name, (_, context) in CONTENDERS.items():
            with context():
                times[name].append(runners[name].run(STEPS)[0])
    for name, (make, _) in CONTENDERS.items():
        ratios = map(float.__truediv__, times[name], times["EmbeddingBag loop"])
        launches, waits = count_launches(make, hidden)
        yield [
            f"MLP-{hidden}" if hidden else "Logistic",
            name,
            f"{statistics.median(times[name]) * 1e6:.0f}",
            f"{statistics.median(ratios):.2f}",
            launches,
            waits,
        ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{machine()}; the HOST's time, with no GPU.\n")
    header = ["Model", "Contender", "Host's µs", "Over the loop", "Launches", "Waits"]
    print_table(header, [*measure(0), *measure(64)])
