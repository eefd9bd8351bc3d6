"""`shard=tables` and `shard=all` give what one process gives, and refuse what they cannot."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.parallel.test_distributed import Bags, collate_bags, mostly_empty
from tests.support.command import ON_HOST
from tests.support.data import dataset, sgd
from tests.support.ranks import on_ranks
from trainer import (
    Callback,
    SparseLoader,
    Trainer,
    load_checkpoint,
    optim,
)
from trainer.errors import TrainerError
from trainer.models import MLP, DeepFM, FactorizationMachine, Linear
from trainer.parallel.blocks import choose_blocks
from trainer.readers import DatasetLoader
from trainer.tables.sharded import installing, lookups
from trainer.tasks import Classification, StepOutput

IDS = [(torch.tensor([row % 7, 0, row * 3 % 11]), row % 2) for row in range(21)]


def ids():
    return DatasetLoader(IDS, 10)


class Embedded(nn.Module):
    def __init__(self, make=nn.Embedding, **options):
        super().__init__()
        self.table, self.head = make(11, 4, sparse=True, **options), nn.Linear(4, 1)

    def forward(self, x):
        found = self.table(x)
        return self.head(found.sum(1) if found.dim() == 3 else found)


class Attending(Embedded):
    """One table gives the weights of another's bag, and a third layer is tied to the first."""

    def __init__(self):
        super().__init__(nn.EmbeddingBag, mode="sum")
        self.scores, self.tied = (
            nn.Embedding(11, 1, sparse=True),
            nn.EmbeddingBag(11, 4, sparse=True),
        )
        self.tied.weight = self.table.weight
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        weights = self.scores(x).squeeze(2) / self.temperature
        return self.head(self.table(x, per_sample_weights=weights) + self.tied(x))


class Skipping(Embedded):
    """Only a rank that has one of the first rows uses the second table, and uses it first."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Embedding(11, 1, sparse=True)

    def forward(self, x):
        is_rare, extra = x[:, 2] == 3, x.new_zeros(len(x), 1, dtype=torch.float)
        if is_rare.any():
            extra = extra.index_put((is_rare,), self.rare(x[is_rare, 0]))
        return super().forward(x) + extra


CASES = {
    "linear": (lambda: Linear(30, 1), mostly_empty),
    "mlp": (lambda: MLP(30, 1, [8, 5]), mostly_empty),
    "fm": (lambda: FactorizationMachine(30, 1), mostly_empty),
    "bags": (
        lambda: Bags(21, 1, sparse=True),
        lambda: DatasetLoader(range(21), 10, collate_fn=collate_bags),
    ),
    "padded bags": (lambda: Embedded(nn.EmbeddingBag, padding_idx=0), ids),
    "embedding": (lambda: Embedded(padding_idx=3, max_norm=5.0), ids),
    "attending": (Attending, ids),
    "skipping": (Skipping, ids),
}
SETTINGS = {
    "fused": {"optimizer": functools.partial(optim.Adam, lr=0.05, eps=1e-3, weight_decay=0.01)},
    "written out": {
        "optimizer": sgd(momentum=0.5, weight_decay=0.01),
        "accumulate": 2,
        "clip_norm": 0.1,
    },
}


def outcomes(folder, cases=CASES, seed=0, device_ids=(), **how):
    results = {}
    for name in cases:
        make, batches = CASES[name]
        for kind, settings in SETTINGS.items():
            torch.manual_seed(seed)
            own = folder / f"{name} {kind}"
            options = {"device_ids": list(device_ids), "folder": own, "max_epochs": 2}
            trainer = Trainer(make(), Classification(), **options, **settings, **how)
            metrics = trainer.fit(batches(), batches())
            saved = load_checkpoint(own / "checkpoints/last.pt", ON_HOST)
            state = saved["model"], saved["optimizer"]["state"]
            results[name, kind] = state, metrics, trainer.predict(batches())
    return results


def sharded_outcomes(folder, shard):
    # Rank 0's weights have to win.
    return outcomes(folder, seed=dist.get_rank(), strategy="ddp", shard=shard)


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["tables", "all"])
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_weights_state_metrics_and_predictions_equal_one_process(tmp_path, shard, ranks):
    expected = outcomes(tmp_path / "alone")
    for found in on_ranks(sharded_outcomes, tmp_path / "ranks", shard, ranks=ranks):
        assert_close(found, expected, atol=1e-5, rtol=1e-4)


def drawn(make, shard, folder):
    installing.PIECE_ELEMENTS = 64
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = make()
    options = {"strategy": "ddp", "shard": shard, "folder": folder, "max_steps": 1}
    batches = ids() if isinstance(model, Embedded) else SparseLoader(dataset(width=99))
    # As a list, so that the bias is not set from the dataset.
    Trainer(model, Classification(), sgd(lr=0), [], **options).fit(list(batches))
    return load_checkpoint(folder / "checkpoints/last.pt")["model"]


ON_META = {
    "mlp": functools.partial(MLP, 99, 1, [5]),
    "fm": functools.partial(FactorizationMachine, 99, 1, 3),
    "embedding": functools.partial(Embedded, padding_idx=3),
}


def all_drawn(folder):
    return {name: drawn(make, "tables", folder / name) for name, make in ON_META.items()}


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_model_on_meta_starts_as_it_would_have_whole(tmp_path, ranks):
    found = on_ranks(all_drawn, tmp_path, ranks=ranks)[0]
    for name, make in ON_META.items():
        torch.manual_seed(0)
        assert_close(found[name], make().state_dict(), atol=0, rtol=0)


class Overflowing(Classification):
    """At the second step the gradient is infinite in one row of the table, and so on one rank."""

    steps = 0

    def step(self, model, batch):
        self.steps += 1
        output = super().step(model, batch)
        row = model.table(torch.tensor([1]))
        return output._replace(
            loss_sum=output.loss_sum + (row - row.detach()).sum() * (1e38 if self.steps == 2 else 0)
        )


def with_an_overflow(**how):
    torch.manual_seed(0)
    trainer = Trainer(Embedded(), Overflowing(), sgd(), [], precision="fp16", max_steps=5, **how)
    trainer.fit(DatasetLoader(IDS[:20], 10))
    return trainer.predict(ids())


def test_an_overflow_in_one_share_skips_the_step_on_all_ranks():
    run = functools.partial(with_an_overflow, strategy="ddp", shard="tables")
    assert_close(on_ranks(run), [with_an_overflow()] * 2, atol=2e-3, rtol=0)


def best_without_a_folder(**how):
    torch.manual_seed(0)
    trainer = Trainer(MLP(30, 1), Classification(), device_ids=[], max_epochs=8, **how)
    trainer.fit(SparseLoader(dataset(), 10), SparseLoader(dataset(seed=1)))
    assert trainer.progress.best_step < trainer.progress.step
    return trainer.evaluate(SparseLoader(dataset(seed=2)))


@pytest.mark.slow
def test_the_best_weights_come_back_from_memory():
    run = functools.partial(best_without_a_folder, strategy="ddp", shard="all")
    assert_close(on_ranks(run), [best_without_a_folder()] * 2, atol=1e-4, rtol=0)


class Misusing(Classification):
    def __init__(self, misuse):
        super().__init__()
        self.misuse = misuse

    def step(self, model, batch):
        output = super().step(model, batch)
        return StepOutput(output.loss_sum + self.misuse(model, batch[0]), output.count)


class Peek(Callback):
    def on_run_start(self, event):
        event.model(next(iter(SparseLoader(dataset())))[0])


def hook_all(model):
    for parameter in model.parameters():
        parameter.register_hook(torch.neg)
    return 0


def twice_reentrant(model, _):
    x = torch.ones(1, requires_grad=True)
    for block in (*model.some, model.some[0]):
        x = checkpoint(block, x, use_reentrant=True)
    return x.sum()


def refusals():
    def attempt(misuse=lambda *_: 0, model=None, layout="csr", shard="tables", **options):
        try:
            options |= {"device_ids": [], "strategy": "ddp", "shard": shard, "max_steps": 1}
            options |= {"check_shards": False}
            trainer = Trainer(model or MLP(30, 1), Misusing(misuse), **options)
            trainer.fit(SparseLoader(dataset(), layout=layout))
        except TrainerError as error:
            return str(error)
        return "accepted"

    used, other, early, hooked = (MLP(30, 1) for _ in range(4))
    made_early = optim.SGD(early.parameters())
    hooked.first.weight.register_hook(torch.neg)
    experts, layers = MLP(30, 1), MLP(30, 1)
    experts.some = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    layers.some = nn.ParameterList([torch.ones(2), torch.ones(2)])
    bare, repeating = MLP(30, 1), MLP(30, 1)
    bare.bare = nn.Parameter(torch.ones(3, 2))
    repeating.some = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    rank, rows = dist.get_rank(), torch.tensor([1])
    return {
        "accepted": [attempt(model=used)],
        "sharded already": [attempt(model=used)],
        "first.weight is sharded": [
            attempt(lambda model, _: model.first.weight.sum()),
            attempt(lambda model, _: model.first.weight[3] * 2),
            attempt(lambda model, _: torch.cat([model.first.weight])),
            attempt(lambda model, _: setattr(model.first.weight, "data", None)),
            attempt(layout="dense"),
        ],
        "only this rank's rows": [attempt(lambda m, _: sum(p.sum() for p in m.parameters()))],
        "trainer's own backward": [attempt(lambda model, x: model(x).sum().backward())],
        "outside the checkpointed": [
            attempt(lambda model, x: checkpoint(model, x, use_reentrant=False).sum())
        ],
        "LBFGS cannot be used": [attempt(optimizer=torch.optim.LBFGS)],
        "that it is given": [
            attempt(model=other, shard="all", optimizer=lambda _: optim.SGD(other.parameters()))
        ],
        "make a new optimizer": [attempt(model=early, optimizer=lambda _: made_early)],
        "gradient hook": [attempt(model=hooked), attempt(model=hooked, shard="all")],
        "has a gradient hook": [
            attempt(lambda m, _: hook_all(m), shard=shard) for shard in ("tables", "all")
        ],
        "no table has a sparse": [
            attempt(lambda m, _: F.embedding(rows, m.bare, sparse=True).sum(), bare, shard="all")
        ],
        "use_reentrant=False": [attempt(twice_reentrant, repeating, shard="all")],
        "layer's own options": [attempt(lambda m, _: F.embedding(rows, m.first.weight).sum())],
        "different blocks": [
            attempt(lambda m, _: m.some[rank](torch.ones(1)).sum(), experts, shard="all")
        ],
        "different parameters": [attempt(lambda m, _: m.some[rank].sum(), layers, shard="all")],
        "fits no module": [attempt(shard="all", shard_blocks=["Block"])],
    }


def test_each_misuse_is_refused_by_name():
    for expected, messages in on_ranks(refusals)[0].items():
        assert all(expected in message for message in messages), (expected, messages)


class Clamp(Callback):
    def on_step(self, event):
        with torch.no_grad():
            event.model.rest[0].weight.clamp_(-0.01, 0.01)


class ChangeData(Callback):
    def on_step(self, event):
        next(event.model.parameters()).data.mul_(0.5)


class ReplaceData(Callback):
    def on_step(self, event):
        weight = next(event.model.parameters())
        weight.data = weight.data * 0.5


class ChangeDenseData(Callback):
    def on_step(self, event):
        event.model.rest[0].weight.data.mul_(0.5)


def with_callback(kind, shard):
    options = {"strategy": "ddp", "shard": shard, "callbacks": [kind()]}
    trainer = Trainer(MLP(30, 1), Classification(), device_ids=[], **options)
    with pytest.raises((TrainerError, RuntimeError)) as error:
        trainer.fit(SparseLoader(dataset()))
    return str(error.value)


@pytest.mark.slow
def test_a_callback_that_reads_a_table_or_changes_a_share_is_an_error_and_no_hang():
    assert "Peek.on_run_start called a collective" in on_ranks(with_callback, Peek, "tables")[0]
    assert "Clamp.on_step changed a sharded" in on_ranks(with_callback, Clamp, "all")[0]
    for case in ((ChangeData, "tables"), (ReplaceData, "tables"), (ChangeDenseData, "all")):
        assert "on_step changed a sharded" in on_ranks(with_callback, *case)[0]


class Freeze(Callback):
    def on_step(self, event):
        event.model.table.weight.requires_grad = event.step % 2 == 0


def loaded_and_frozen_by_turns(**how):
    torch.manual_seed(0)
    options = {"callbacks": [Freeze()], "max_steps": 5, **how}
    trainer = Trainer(Embedded(), Classification(), sgd(), [], **options)
    trainer.model.load_state_dict(Embedded().state_dict())
    trainer.fit(ids())
    return trainer.predict(ids())


def test_a_sharded_table_takes_whole_weights_and_can_be_frozen():
    run = functools.partial(loaded_and_frozen_by_turns, strategy="ddp", shard="tables")
    assert_close(on_ranks(run), [loaded_and_frozen_by_turns()] * 2)


def bytes_in_a_step(make):
    sent, send = [], lookups.start_all_to_all
    lookups.start_all_to_all = lambda *given: sent.append(given[1].nbytes) or send(*given)
    options = {"device_ids": [], "strategy": "ddp", "shard": "tables", "max_steps": 1}
    data = dataset(40, 2000)
    Trainer(make(2000, 1), Classification(), **options).fit(SparseLoader(data, 40))
    return sum(sent) - 8 * data.to_scipy().nnz / 2


@pytest.mark.wide
@pytest.mark.parametrize(("make", "width"), [(MLP, 64), (FactorizationMachine, 10)])
def test_no_row_of_a_pooled_table_travels(make, width):
    entries_again = 8 * dataset(40, 2000).to_scipy().nnz / 2 * (make is FactorizationMachine)
    mean = sum(on_ranks(bytes_in_a_step, make)) / 2 - entries_again
    assert 2 * 40 * width * 4 <= mean <= 2 * 40 * (width + 1) * 4


def test_blocks_by_default_by_class_and_by_path():
    inner = nn.ModuleList([nn.Linear(2, 2)])
    layers = nn.ModuleList([nn.Sequential(inner), nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU()])
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(2, 2)})
    model.head.weight = layers[2].weight
    assert choose_blocks(model, None) == [layers[1], layers[0]]
    assert choose_blocks(model, ["layers.*"]) == [layers[1], layers[0]]
    assert choose_blocks(model, ["Linear", "Sequential"]) == [layers[1], inner[0], layers[0]]
    model._no_split_modules = ["Sequential"]
    assert choose_blocks(model, None) == [layers[0]]


def scores_of_deepfm(**options):
    torch.manual_seed(0)
    model, loader = DeepFM([10, 20], 1, 4, [64], dropout=0), SparseLoader(dataset(1200), 1200)
    trainer = Trainer(model, Classification(), sgd(), [], max_steps=2, **options)
    trainer.fit(loader)
    return trainer.predict(loader)


@pytest.mark.slow
def test_fsdp_takes_dense_layers_that_run_in_blocks():
    run = functools.partial(scores_of_deepfm, strategy="ddp", shard="all")
    assert_close(on_ranks(run), [scores_of_deepfm()] * 2, atol=1e-5, rtol=0)
