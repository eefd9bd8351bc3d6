"""Layers that a callback freezes and unfreezes."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from tests.support.data import dataset, sgd, weights
from tests.support.ranks import on_ranks
from tests.support.user_code import Net, Record, SignalAt
from trainer import Callback, SparseLoader, Trainer, optim
from trainer.errors import ConfigError, Interrupted
from trainer.tasks import Classification

STEPS, THAW = 8, 3
GROUPS = [{"match": "first.*", "lr": 0.3}]
ADAGRAD = functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)


def frozen_net():
    torch.manual_seed(0)
    model = Net(30, 1)
    model.first.requires_grad_(False)
    return model


class Thaw(Callback):
    """Unfreezes the table after one step, and freezes the head's bias after a later one."""

    def __init__(self, model):
        self.model = model

    def on_step(self, event):
        if event.step == THAW:
            self.model.first.requires_grad_(True)
        if event.step == THAW + 3:
            self.model.head.bias.requires_grad_(False)


def loader(**options):
    return SparseLoader(dataset(53), 8, shuffle=True, **options)


def fit(folder=None, stop=None, device_ids=(), make=frozen_net, thaw=Thaw, val=None, **options):
    model = make()
    options = {
        "optimizer": ADAGRAD,
        "scheduler": optim.WarmupCosine,
        "param_groups": GROUPS,
        "callbacks": [thaw(model), SignalAt(stop)],
        **options,
    }
    trainer = Trainer(
        model, Classification(), device_ids=device_ids, folder=folder, max_steps=STEPS, **options
    )
    try:
        trainer.fit(loader(), val, resume=folder and "auto")
    except Interrupted:
        return None
    return weights(model)


def by_hand():
    """With every parameter in the optimizer from the start, where no gradient means no update."""
    model, batches = frozen_net(), loader(layout="dense")
    groups = [{"params": model.head.parameters()}, {"params": model.first.parameters(), "lr": 0.3}]
    optimizer = ADAGRAD(groups)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step, (x, y) in enumerate(itertools.islice(itertools.chain(batches, batches), STEPS), 1):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).backward()
        optimizer.step(), scheduler.step()
        Thaw(model).on_step(type("Event", (), {"step": step}))
    return weights(model)


@pytest.mark.parametrize("device_ids", [[], [1], [1, 0]])
@pytest.mark.parametrize("ours", [False, True])
def test_an_unfrozen_layer_trains_with_its_group_and_schedule(sim, device_ids, ours):
    optimizer = functools.partial(optim.Adagrad, **ADAGRAD.keywords) if ours else ADAGRAD
    actual = fit(device_ids=device_ids, optimizer=optimizer)
    assert_close(actual, by_hand())
    assert not torch.equal(actual["first.weight"], frozen_net().first.weight)


SCHEDULERS = {
    "none": None,
    "cosine": optim.WarmupCosine,
    "one cycle": functools.partial(lr_scheduler.OneCycleLR, max_lr=0.2),
    "lambda": functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step),
    "plateau": functools.partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_stop_at_every_step_changes_no_bit(tmp_path, name):
    options = {"scheduler": SCHEDULERS[name], "optimizer": optim.Adam, "eval_every": 1}
    run = functools.partial(fit, val=loader(), **options)
    for step in range(1, STEPS):
        assert run(tmp_path / "parts", step) is None
    assert_close(run(tmp_path / "parts"), run(tmp_path / "whole"), atol=0, rtol=0)


def test_a_plateaus_cuts_so_far_apply_to_the_newcomers():
    model, record = frozen_net(), Record()
    options = {"scheduler": SCHEDULERS["plateau"], "param_groups": GROUPS, "eval_every": 1}
    callbacks = [Thaw(model), record]
    trainer = Trainer(model, Classification(), sgd(), callbacks=callbacks, max_steps=5, **options)
    trainer.fit(loader(), loader())
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    assert rates == pytest.approx([0.1 * 0.1**4, 0.3 * 0.1**4])


def with_batch_norm():
    torch.manual_seed(0)
    model = Net(30, 1)
    model.head = nn.Sequential(nn.BatchNorm1d(8), model.head)
    return model


class FreezeAtTheStart(Callback):
    """As Lightning's fine-tuning callback does, which at a resume would freeze again."""

    def __init__(self, model):
        self.norm = model.head[0]

    def on_run_start(self, event):
        self.norm.requires_grad_(False).eval()

    def on_step(self, event):
        if event.step == THAW:
            self.norm.requires_grad_(True).train()


def test_a_resume_keeps_what_was_unfrozen_and_its_mode(tmp_path):
    run = functools.partial(fit, make=with_batch_norm, thaw=FreezeAtTheStart)
    for step in (THAW - 1, THAW, THAW + 1):
        run(tmp_path, step)
    assert_close(run(tmp_path), run(), atol=0, rtol=0)
    assert run()["head.0.num_batches_tracked"] == STEPS - THAW


def whole_and_in_parts(folder):
    for step in (THAW, THAW + 1, THAW + 3):
        fit(folder, step, strategy="ddp")
    return fit(strategy="ddp"), fit(folder, strategy="ddp")


def test_every_rank_follows_rank_0s_callback(tmp_path):
    for whole, resumed in on_ranks(whole_and_in_parts, tmp_path):
        assert_close(whole, by_hand())
        assert_close(resumed, whole, atol=0, rtol=0)


def test_an_optimizer_that_cannot_take_newcomers_says_so():
    with pytest.raises(ConfigError, match=r"first\.weight.*LBFGS cannot take new parameters"):
        fit(optimizer=torch.optim.LBFGS, param_groups=(), scheduler=None)
    model = frozen_net()
    with pytest.raises(ConfigError, match="would not train"):
        fit(make=lambda: model, optimizer=lambda _: optim.SGD(model.head.parameters()))


def test_the_same_model_can_be_resumed_after_it_was_unfrozen(tmp_path):
    model = frozen_net()
    for step in (THAW + 1, THAW + 4):
        fit(tmp_path, step, make=lambda: model)
    assert_close(fit(tmp_path, make=lambda: model), fit(), atol=0, rtol=0)


def test_a_scheduler_with_a_list_for_the_groups_is_told_what_to_change():
    with pytest.raises(ConfigError, match="one value for all groups"):
        fit(
            optimizer=optim.Adam, scheduler=functools.partial(lr_scheduler.OneCycleLR, max_lr=[0.2])
        )


@pytest.mark.parametrize(
    ("key", "meant"), [("weight_decya", "weight_decay"), ("learning_rate", "lr")]
)
def test_a_misspelt_option_of_a_group_is_refused(key, meant):
    with pytest.raises(ConfigError, match=f"{key} is not an option.*mean {meant}"):
        fit(param_groups=[{"match": "first.*", key: 0.1, "name": "table"}])
