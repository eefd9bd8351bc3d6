"""`ema_decay`."""

import functools
import itertools

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from tests.support.by_hand import decay_at, with_average
from tests.support.data import dataset, ids_of, sgd, weights
from tests.support.ranks import on_ranks
from tests.support.user_code import Net, Sequence, SignalAt, sequences
from trainer import Callback, SparseLoader, Trainer, load_checkpoint, models, optim
from trainer.errors import ConfigError, Interrupted
from trainer.readers import DatasetLoader
from trainer.tasks import Classification

STEPS, DECAY = 12, 0.2  # The decay is reached in the seventh step.
ADAGRAD = functools.partial(optim.Adagrad, initial_accumulator_value=0.1)
MODELS = {
    "net": lambda: Net(200, 1),
    "linear": lambda: models.Linear(200, 1),
    "fm": lambda: models.FactorizationMachine(200, 1),
}


def make(kind="net"):
    torch.manual_seed(0)
    model = MODELS[kind]()
    for name, parameter in model.named_parameters():  # Or the trainer would set it.
        if name in ("bias", "linear.bias"):
            nn.init.constant_(parameter, 0.1)
    return model


def loader(**options):
    """So sparse that most rows of the table rest for several steps."""
    return SparseLoader(dataset(21, 200), 4, shuffle=True, **options)


def fit(kind="net", device_ids=(), optimizer=ADAGRAD, stop=None, val=None, **options):
    options = {"max_steps": STEPS, "ema_decay": DECAY, "callbacks": [SignalAt(stop)], **options}
    trainer = Trainer(make(kind), Classification(), optimizer, device_ids, **options)
    try:
        trainer.fit(loader(), val, resume=options.get("folder") and "auto")
    except Interrupted:
        return None
    return trainer


def by_hand(kind="net", make_optimizer=None, decay=DECAY):
    model, batches = make(kind), loader(layout="dense")
    adagrad = functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1)
    optimizer = (make_optimizer or adagrad)(model.parameters())

    def steps():
        for x, y in itertools.islice(itertools.chain.from_iterable([batches] * 9), STEPS):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).backward()
            yield optimizer.step()

    with_average(model, steps(), decay)
    return weights(model)


@pytest.mark.parametrize("kind", MODELS)
def test_it_equals_the_dense_average(kind, device):
    assert_close(weights(fit(kind, ids_of(device)).model), by_hand(kind))


def test_on_two_gpus(two_gpus):
    assert_close(weights(fit(device_ids=[1, 0]).model), by_hand())


@pytest.mark.slow
def test_with_the_triton_kernels(one_gpu):
    pytest.importorskip("triton")
    assert_close(weights(fit(device_ids=[0], backend="triton").model), by_hand())


def test_with_an_optimizer_that_moves_every_row():
    adamw = functools.partial(torch.optim.AdamW, lr=0.05, weight_decay=0.3)
    assert_close(weights(fit(optimizer=adamw).model), by_hand(make_optimizer=adamw))


def test_an_embedding_and_weights_in_half_precision():
    def train(decay):
        torch.manual_seed(0)
        model, seen = Sequence("sparse").bfloat16(), []

        class Watch(Callback):
            def on_run_start(self, event):
                seen.append(model.embed.weight.detach().double())

            on_step = on_run_start

        options = {"max_epochs": 9, "ema_decay": decay, "callbacks": [Watch()]}
        Trainer(model, Classification(), sgd(lr=2), [], **options).fit(DatasetLoader(rows, 2))
        return model.embed.weight, seen

    rows = sequences()
    found, seen = train(0.995)
    expected = seen[0]
    for step, now in enumerate(seen[1:], start=1):
        expected = now.lerp(expected, decay_at(step, 0.995))
    assert_close(found, expected.bfloat16())


def on_this_rank(folder, shard):
    options = {"strategy": "ddp", "shard": shard, "checkpoint_every": 5}
    fit(folder=folder / "whole", **options)
    for stop in (4, 7, None):
        fit(folder=folder / "stopped", stop=stop, **options)
    fit(folder=folder / "moved", stop=7, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, "tables", "all"])
def test_on_two_ranks_and_through_resumes(tmp_path, shard):
    on_ranks(on_this_rank, tmp_path, shard)
    whole, stopped = (
        load_checkpoint(tmp_path / name / "checkpoints/last.pt")["model"]
        for name in ("whole", "stopped")
    )
    assert_close(whole, by_hand())
    assert_close(stopped, whole, atol=0, rtol=0)
    assert_close(weights(fit(folder=tmp_path / "moved").model), whole)


def test_a_stop_at_every_step_changes_no_bit(tmp_path):
    for stop in range(1, STEPS):
        assert fit(folder=tmp_path, stop=stop) is None
    for _ in range(2):  # Once more, when it is finished.
        assert_close(weights(fit(folder=tmp_path).model), weights(fit().model), atol=0, rtol=0)


def test_it_is_the_average_that_is_evaluated_and_saved(tmp_path):
    val = SparseLoader(dataset(30, 200, seed=1))
    trainer = fit(folder=tmp_path, val=val, eval_every=STEPS)
    assert_close(load_checkpoint(tmp_path / "checkpoints/best.pt")["model"], by_hand())
    assert trainer.progress.metrics == trainer.evaluate(val)


def test_a_resume_without_it_goes_on_from_the_training_weights(tmp_path):
    fit(folder=tmp_path, stop=5)
    assert_close(weights(fit(folder=tmp_path, ema_decay=None).model), by_hand(decay=0))


def test_a_step_touches_only_the_batchs_rows():
    class Profile(Callback):
        def on_step(self, event):
            if event.step in (2, 4):
                profiler.start() if event.step == 2 else profiler.stop()

    profiler = profile(profile_memory=True, record_shapes=True, acc_events=True)
    model = Net(100_000, 1)
    options = {"ema_decay": DECAY, "max_steps": 5, "callbacks": [Profile()]}
    x = torch.sparse_coo_tensor([[0, 1], [5, 70_000]], torch.ones(2), (2, 100_000))
    Trainer(model, Classification(), device_ids=[], **options).fit([(x, torch.tensor([0, 1]))] * 5)
    events = profiler.events()
    lerped = [event.input_shapes[0] for event in events if event.name == "aten::lerp"]
    assert lerped == [[2, 8]] * 2
    assert max(event.cpu_memory_usage for event in events) < 100_000


def test_a_change_that_the_average_cannot_follow_is_warned_of_and_one_that_is_lost_is_refused(
    caplog,
):
    def changing(hook):
        callback = Callback()
        setattr(callback, hook, lambda event: nn.init.zeros_(event.model.first.weight) is None)
        return [callback]

    fit()
    assert "was changed" not in caplog.text
    fit(callbacks=changing("on_step"))
    assert caplog.text.count("first.weight was changed") == 1
    with pytest.raises(ConfigError, match="Make it in on_step"):
        fit(callbacks=changing("on_evaluation"))


def test_a_short_runs_average_is_near_its_last_weights():
    plain, averaged = (fit(ema_decay=each, max_steps=60) for each in (None, 0.999))
    assert averaged.evaluate(loader())["loss"] < 1.15 * plain.evaluate(loader())["loss"]


def test_mistakes():
    with pytest.raises(ConfigError, match="average of its own"):
        fit(optimizer=schedulefree.AdamWScheduleFree)
    with pytest.raises(ConfigError, match="between 0 and 1"):
        fit(ema_decay=1)
