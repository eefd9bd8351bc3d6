"""`trainer.cuda_graph`: replayed steps give the bits of ordinary ones, or are not replayed."""

import functools
import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.data import weights
from trainer import (
    Callback,
    SparseDataset,
    SparseLinear,
    SparseLoader,
    StepOutput,
    Task,
    Trainer,
    models,
    optim,
)
from trainer.errors import ConfigError
from trainer.tasks import Classification

pytest.importorskip("triton")
STEPS = 9
ADAM = functools.partial(optim.Adam, lr=0.01, weight_decay=0.01)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = SparseLinear(30, 1)

    def forward(self, x):
        assert x.dim() == 2 and x.is_cuda
        return self.layer(x) * self.layer(x).tanh()


MODELS = {
    "linear": lambda: models.Linear(30, 1),
    "mlp": lambda: models.MLP(30, 2, [5], dropout=0.2),
    "fm": lambda: models.FactorizationMachine(30, 1, factors=3),
    "deepfm": lambda: models.DeepFM([10, 5, 15], 1, 4, [8]),
    "twice": Twice,
}


@pytest.fixture(autouse=True)
def replays(one_gpu, monkeypatch):
    """Lists the graphs as they are replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda own: seen.append(own) or replay(own))
    return seen


def loader(full_rows=(), extras=None, **options):
    """Ten batches of four rows and a short one. Rows that are full outgrow a graph's capacity."""
    generator = np.random.default_rng(0)
    x = generator.random((42, 30)) * (generator.random((42, 30)) < 0.15)
    x[list(full_rows)] = 0.1
    data = SparseDataset(scipy.sparse.csr_array(x), np.arange(42) % 2, extras=extras)
    return SparseLoader(data, 4, **options)


def train(make, batches=loader, optimizer=ADAM, task=Classification, resume=None, **options):
    torch.manual_seed(0)
    random.seed(0)
    model, losses = make(), []

    class Keeping(Callback):
        def on_step(self, event):
            losses.append(event.loss_sum)

    options = {"max_steps": STEPS, "backend": "triton"} | options
    options["callbacks"] = [Keeping(), *(each() for each in options.get("callbacks", ()))]
    trainer = Trainer(model, task(), optimizer, [0], **options)
    trainer.fit(batches(), resume=resume)
    return weights(model), trainer.progress.history, torch.stack(losses).cpu()


def assert_same_with_a_graph(*arguments, **options):
    actual = train(*arguments, cuda_graph=True, **options)
    assert_close(actual, train(*arguments, **options), atol=0, rtol=0)


@pytest.mark.wide
@pytest.mark.parametrize("model", MODELS)
def test_replayed_steps_follow_the_schedule_to_the_bit(model, replays):
    assert_same_with_a_graph(MODELS[model], scheduler=optim.WarmupCosine)
    assert len(replays) == 2 * (STEPS - 3) and len(set(replays)) == 2


def test_full_and_short_batches_take_the_ordinary_path(replays):
    batches = functools.partial(loader, full_rows=range(20, 24))
    assert_same_with_a_graph(MODELS["linear"], batches, max_steps=13)
    assert len(replays) == 2 * (13 - 3 - 2)


def test_batches_that_stay_too_full_get_a_larger_graph(replays):
    batches = functools.partial(loader, full_rows=range(16, 42))
    assert_same_with_a_graph(MODELS["linear"], batches)
    assert len(replays) == 2 * 4 and len(set(replays)) == 4


@pytest.mark.wide
@pytest.mark.parametrize("model", ["mlp", "fm"])
@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.05},
        {"optimizer": torch.optim.AdamW},
        {"optimizer": functools.partial(optim.SGD, momentum=0.9), "ema_decay": 0.9},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"batches": functools.partial(loader, resident=False)},
        {"batches": functools.partial(loader, layout="dense")},
        {"batches": functools.partial(loader, extras={"weight": np.arange(42.0)})},
    ],
    ids=["clip", "torch's", "average", "bf16", "fp16", "streamed", "dense", "weights"],
)
def test_other_settings_are_replayed_too(model, options, replays):
    assert_same_with_a_graph(MODELS[model], max_steps=6, **options)
    assert len(replays) >= 3


def test_a_resume_is_exact(tmp_path):
    run = functools.partial(train, MODELS["mlp"], cuda_graph=True, scheduler=ramp)
    run(folder=tmp_path, max_steps=5)
    resumed = run(folder=tmp_path, resume="auto", max_steps=10)
    assert_close(resumed[0], run(max_steps=10)[0], atol=0, rtol=0)


def ramp(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)


def test_the_host_launches_little_and_never_waits(one_gpu):
    if one_gpu is None:
        pytest.skip("only a simulation counts launches")
    counts = []

    class Counting(Callback):
        def on_step(self, event):
            counts.append((one_gpu.launches, one_gpu.synchronizations))

    train(MODELS["deepfm"], cuda_graph=True, callbacks=[Counting], max_steps=7)
    launches, waits = np.diff(counts[3:], axis=0).max(0)
    assert launches <= 8 and waits == 0


# A model and a loader of the user's.


def dense():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1)
    return nn.Sequential(*layers)


def pairs():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(6, 3, generator=generator), torch.arange(6) % 2) for _ in range(20)]


class Own(Task):
    def factor(self, outputs):
        return 1.0

    def step(self, model, batch):
        outputs = model(batch[0])[:, 0]
        loss = F.mse_loss(outputs, batch[1].float(), reduction="sum") * self.factor(outputs)
        return StepOutput(loss, (outputs == outputs).sum(), scalars={"mean": outputs.mean()})


def test_a_dense_model_with_its_own_task(replays):
    assert_same_with_a_graph(dense, pairs, torch.optim.Adam, Own)
    assert len(replays) == STEPS - 2


class Annealed(Own):
    def factor(self, outputs):
        return 1 / (1 + self.trainer_step)


class Counted(Own):
    calls = 0

    def factor(self, outputs):
        self.calls += 1
        return self.calls


class Remembering(Own):
    last = 1.0

    def factor(self, outputs):
        factor, self.last = self.last, outputs.detach().abs().mean()
        return factor


class Random(Own):
    def factor(self, outputs):
        return random.random()


class Switched(Own):
    def factor(self, outputs):
        return 3 if getattr(self, "trainer_step", 0) == 6 else 1


class Mixing(Own):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def factor(self, outputs):
        return self.generator.random()


class MixingByTorch(Own):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def factor(self, outputs):
        return torch.rand((), generator=self.generator).item()


@pytest.mark.parametrize("kind", [float, np.float32, np.array, torch.tensor])
def test_a_setting_deep_in_the_model_is_followed(kind, replays):
    class Configured(nn.Linear):
        def __init__(self):
            super().__init__(3, 1)
            self.config = SimpleNamespace(output={"scales": [kind(1.0)]})

        def forward(self, x):
            return super().forward(x) * float(self.config.output["scales"][0])

    class Annealing(Callback):
        def on_step(self, event):
            event.model.config.output["scales"][0] = kind(1 / (1 + event.step // 5))

    assert_same_with_a_graph(Configured, pairs, callbacks=[Annealing])
    assert replays


@pytest.mark.parametrize(
    "task", [Annealed, Switched, Counted, Remembering, Random, Mixing, MixingByTorch]
)
def test_a_step_that_python_varies_is_not_replayed(task, replays):
    assert_same_with_a_graph(dense, pairs, task=task)
    assert not replays


CHANGES = {
    "dropout": lambda event: setattr(event.model[2], "p", 0.1),
    "mode": lambda event: event.model[1].eval(),
    "freezing": lambda event: event.model[0].requires_grad_(False),
    "data": lambda event: setattr(event.model[3].weight, "data", event.model[3].weight.data * 2),
    "hook": lambda event: event.model[0].register_forward_hook(lambda *given: given[2] * 2),
    "rate": lambda event: event.optimizer.param_groups[0].update(lr=0.5),
    "state": lambda event: event.optimizer.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_takes_effect(change, replays):
    class Changing(Callback):
        def on_step(self, event):
            if event.step == 5:
                CHANGES[change](event)

    assert_same_with_a_graph(dense, pairs, callbacks=[Changing], max_steps=12)
    assert replays


class Peeking(Twice):
    def forward(self, x):
        return self.layer(x) * x.values().mean()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (Peeking, {}, "only the tables can read a sparse batch"),
        (MODELS["linear"], {"backend": "torch"}, "tables need trainer.backend=triton"),
        (MODELS["linear"], {"accumulate": 2}, "trainer.accumulate is set"),
        (MODELS["linear"], {"micro_batch": 2}, "taken in pieces"),
        (MODELS["linear"], {"batches": functools.partial(loader, layout="coo")}, "layout csr"),
    ],
)
def test_what_cannot_be_replayed_says_so_and_goes_on(make, options, reason, replays, caplog):
    with caplog.at_level(logging.WARNING, "trainer"):
        assert_same_with_a_graph(make, max_steps=5, **options)
    assert caplog.text.count(reason) == 1 and not replays


def test_a_step_that_waits_is_refused_by_the_key(one_gpu):
    if one_gpu is None:
        pytest.skip("a capture that fails may spoil the process for other tests")

    class Waiting(Own):
        def factor(self, outputs):
            return outputs.max().item()

    with pytest.raises(ConfigError, match=r"trainer.cuda_graph is true.* must not wait"):
        train(dense, pairs, task=Waiting, cuda_graph=True)
