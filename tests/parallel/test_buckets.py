"""Dense gradients under torch's DDP, and the two forms in which a table's travels."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.launcher.api import LaunchConfig
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.command import python
from tests.support.data import dataset, sgd, weights
from tests.support.ranks import on_ranks, record_linked_bytes
from trainer import Callback, SparseDataset, SparseLinear, SparseLoader, StepOutput, Task, Trainer
from trainer.models import MLP
from trainer.readers import DatasetLoader
from trainer.tasks import Classification

ROWS = [(torch.full((4,), row / 10), row % 2) for row in range(21)]


class Awkward(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.body, self.rare, self.never = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.head, self.bare = nn.Linear(4, 1), nn.Parameter(torch.randn(30, 4))

    def forward(self, x):
        hidden = self.body(x)
        if self.kind == "reentrant" or (self.kind == "late reentrant" and x.max() > 1.95):
            hidden = checkpoint(self.body, hidden, use_reentrant=True)
        elif self.kind == "late sparse":
            is_sparse = x.max() > 0.95
            hidden = hidden + F.embedding((x[:, 0] * 10).long(), self.bare, sparse=bool(is_sparse))
        elif self.kind == "bare table":
            hidden = hidden + F.embedding((x[:, 0] * 10).long(), self.bare, sparse=True)
        elif self.kind == "branch" and (is_early := x[:, :1] < 0.25).any():
            hidden = hidden + is_early * self.rare(x)
        return self.head(hidden)


def awkward_runs(strategy):
    results = {}
    for kind in ("reentrant", "late reentrant", "bare table", "late sparse", "branch"):
        for accumulate in (1, 2):
            torch.manual_seed(0)
            model, optimizer = Awkward(kind), sgd(momentum=0.5, weight_decay=0.1)
            options = {"strategy": strategy, "max_epochs": 3, "accumulate": accumulate}
            Trainer(model, Classification(), optimizer, [], **options).fit(DatasetLoader(ROWS, 10))
            results[kind, accumulate] = weights(model)
    return results


@pytest.mark.slow
def test_what_ddp_alone_would_refuse_equals_one_process():
    assert_close(on_ranks(awkward_runs, "ddp"), [awkward_runs("dp")] * 2)


class Scripted(Task):
    """Each batch says how it uses the model's `bare`."""

    def step(self, model, batch):
        x, use = batch["x"], batch["use"]
        rows = (x[:, 0] * 10).long()
        if use == "cleared":
            model.bare[rows].sum().backward()
            model.bare.grad = None
        elif use != "not":
            x = x + F.embedding(rows, model.bare, sparse=use == "sparse")
        return StepOutput(model.head(x).square().sum(), len(x))


def scripted_runs(strategy):
    x, results = torch.rand(5, 4, generator=torch.Generator().manual_seed(0)), {}
    for uses in itertools.product(("dense", "sparse", "not", "cleared"), repeat=2):
        if uses[1] == "cleared" and uses[0] != "not":  # It would clear the batch before.
            continue
        script = "dense", "dense", *uses, *uses
        sizes = 5, 5, 5, 4, 5, 1
        batches = [{"x": x[:size], "use": use} for size, use in zip(sizes, script, strict=True)]
        torch.manual_seed(0)
        model, optimizer = Awkward(None), sgd(momentum=0.5, weight_decay=0.1)
        options = {"strategy": strategy, "max_epochs": 1, "accumulate": 2}
        Trainer(model, Scripted(), optimizer, [], **options).fit(batches)
        results[uses] = weights(model)
    return results


def test_each_way_to_use_a_parameter_in_two_accumulated_batches_equals_one_process():
    assert_close(on_ranks(scripted_runs, "ddp"), [scripted_runs("dp")] * 2)


class FreezeAtTheEnd(Callback):
    def on_run_end(self, event):
        event.model.body.requires_grad_(False)


def fitted_twice(strategy):
    torch.manual_seed(0)
    options = {"strategy": strategy, "max_steps": 3, "callbacks": [FreezeAtTheEnd()]}
    trainer = Trainer(Awkward(None), Classification(), sgd(), [], **options)
    for _ in range(2):
        trainer.fit(DatasetLoader(ROWS, 10))
    assert not trainer.model.head.weight._post_accumulate_grad_hooks
    return weights(trainer.model)


def test_what_one_run_freezes_at_its_end_is_frozen_on_all_ranks_in_the_next():
    assert_close(on_ranks(fitted_twice, "ddp"), [fitted_twice("dp")] * 2)


def exchanges_before_backward_ends(accumulate):
    """For each backward pass: has the last layer's bucket left when the first layer is reached?"""
    from torch.nn.parallel import DistributedDataParallel

    events, make = [], DistributedDataParallel.__init__

    def watch(_, bucket):
        events.append("bucket")
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def make_and_watch(self, *args, **kwargs):
        make(self, *args, **kwargs, bucket_cap_mb=0.001)
        self.register_comm_hook(None, watch)

    DistributedDataParallel.__init__ = make_and_watch
    model = nn.Sequential(nn.Linear(4, 40), nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 1))
    model[0].weight.register_hook(lambda _: events.append("first layer"))

    class Mark(Callback):
        def on_step(self, event):
            if event.step == 2:
                events.clear()

    options = {"strategy": "ddp", "max_steps": 3, "accumulate": accumulate, "callbacks": [Mark()]}
    Trainer(model, Classification(), sgd(), [], **options).fit(DatasetLoader(ROWS, 2))
    return events


def test_buckets_overlap_with_backward_and_accumulation_exchanges_once():
    single, triple = (on_ranks(exchanges_before_backward_ends, n)[0] for n in (1, 3))
    assert single[0] == "bucket" and "first layer" in single
    assert triple == ["first layer"] * 2 + single


def whole_and_resumed(folder):
    def fit(folder, steps):
        torch.manual_seed(0)
        model = MLP(30, 1, [16, 600, 600], dropout=0.1)
        options = {"strategy": "ddp", "folder": folder, "max_steps": steps}
        trainer = Trainer(model, Classification(), device_ids=[], **options)
        trainer.fit(SparseLoader(dataset(50), 8, shuffle=True), resume="auto")
        return weights(model)

    for steps in (1, 4):
        fit(folder / "stopped", steps)
    return fit(folder / "whole", 9), fit(folder / "stopped", 9)


@pytest.mark.slow
def test_a_resume_on_three_ranks_changes_no_bit(tmp_path):
    assert_close(*on_ranks(whole_and_resumed, tmp_path, ranks=3)[0], atol=0, rtol=0)


def one_step_of_a_table(strategy, columns, width):
    sent = record_linked_bytes()
    random = np.random.default_rng(0)
    x = scipy.sparse.random_array((100, columns), density=20 / columns, rng=random).tocsr()
    torch.manual_seed(0)
    model = nn.Sequential(SparseLinear(columns, width), nn.Linear(width, 1))
    trainer = Trainer(model, Classification(), sgd(), [], strategy=strategy, max_steps=1)
    trainer.fit(SparseLoader(SparseDataset(x, random.integers(2, size=100)), 100))
    return weights(model), sum(sent)


# A rank has about 1,000 entries in 50 rows. The other form would take 250 kB, and 8 kB.
@pytest.mark.wide
@pytest.mark.parametrize(("columns", "width", "most"), [(20_000, 64, 25_000), (40, 1, 1200)])
def test_a_table_sends_the_smaller_form_of_its_gradient(columns, width, most):
    expected, _ = one_step_of_a_table("dp", columns, width)
    for found, sent in on_ranks(one_step_of_a_table, "ddp", columns, width):
        assert_close(found, expected)
        assert 0 < sent < most


class Sleeper(Callback):
    def on_step(self, event):
        time.sleep(600)


@pytest.mark.slow
def test_a_rank_waits_only_for_the_timeout(cli):
    sleeper = "+callbacks.sleeper._target_=tests.parallel.test_buckets.Sleeper"
    limits = "trainer.collective_timeout=15", "data.rows=50"
    run = cli.attempt("strategy=ddp", "processes=2", sleeper, *limits)
    assert run.code == 1 and "Timed out waiting 15 s" in run.err


class SlowToStop(Callback):
    def on_step(self, event):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)


@pytest.mark.slow
def test_the_ranks_get_only_the_time_allowed_for_a_last_save(tmp_path):
    slow = "+callbacks.slow._target_=tests.parallel.test_buckets.SlowToStop"
    job = "strategy=ddp", "processes=1", "data.rows=50", "trainer.shutdown_timeout=1"
    probe = "import sys, runpy, torch.distributed.elastic.multiprocessing.api as api\n"
    probe += "close = api.PContext.close\n"
    probe += "api.PContext.close = lambda *a, **k: print('seconds', *a[2:]) or close(*a, **k)\n"
    probe += "runpy.run_module('trainer', run_name='__main__')"
    done = python("-c", probe, *job, slow, cwd=tmp_path, check=False)
    if hasattr(LaunchConfig, "shutdown_timeout"):
        assert done.returncode == 143 and "seconds 1\n" in done.stdout
    else:
        assert "always allows 30 seconds" in done.stderr


def maps_of_used_parameters():
    """What DDP has seen used on this rank, at the end of each backward pass."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    batches = [(torch.randn(6, 4), torch.arange(6) % 2)] * 4
    used = []

    def note_map(ddp, inputs, output):
        def look():
            used.append(ddp.reducer._get_local_used_map().tolist())

        if isinstance(ddp, nn.parallel.DistributedDataParallel):
            output.register_hook(lambda _: engine.queue_callback(look))

    engine = torch.autograd.Variable._execution_engine
    with nn.modules.module.register_module_forward_hook(note_map):
        Trainer(model, Classification(), sgd(), [], strategy="ddp", max_epochs=1).fit(batches)
    return used


def test_ddp_finds_no_parameter_unused_and_gives_no_advice(capfd):
    # For one that is, DDP makes the host wait for the other ranks' GPUs.
    for used in on_ranks(maps_of_used_parameters):
        assert len(used) >= 3 and all(map(all, used))
    assert "find_unused_parameters" not in capfd.readouterr().err
