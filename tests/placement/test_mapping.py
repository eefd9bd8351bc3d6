import dataclasses
import pickle
import random
import threading
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn

from trainer import DeviceMixin, Placement, PlacementError, device_guard
from trainer.placement import resolve_device_ids, tensors_in

CPU, G0, G1 = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
SWAP = Placement({"cuda:0": "cuda:1", "cuda:1": "cuda:0"})


def test_lookup_is_entry_then_default_then_source():
    assert [SWAP(each) for each in ("cuda:0", 1, "cpu")] == [G1, G0, CPU]
    assert [Placement({G0: G1}, default="cpu")(each) for each in (G0, G1)] == [G1, CPU]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Placement({"cuda": "cpu"}),
        lambda: Placement({"cpu": "cuda"}),
        lambda: Placement(default="cuda"),
        lambda: SWAP("cuda"),
    ],
)
def test_bare_cuda_is_refused(make):
    with pytest.raises(PlacementError, match="has no index"):
        make()


def test_text_form():
    entries = {"cuda:10": "cpu", "cuda:1": "cuda:0", "cuda:2": "cpu", "cuda:0": "cuda:1"}
    text = "cuda:0|cuda:1,cuda:1|cuda:0,cuda:2|cpu,cuda:10|cpu,|cpu"
    assert str(Placement(entries, "cpu")) == text
    rng, names = random.Random(0), ["cpu", "meta", *(f"cuda:{index}" for index in range(12))]
    for _ in range(200):
        entries = {name: rng.choice(names) for name in rng.sample(names, rng.randrange(5))}
        placement = Placement(entries, rng.choice([None, *names]))
        assert {Placement.parse(str(placement)), pickle.loads(pickle.dumps(placement))} == {
            placement
        }


@pytest.mark.parametrize("text", ["cuda:0", "cpu|cpu,cpu|meta", "|cpu,|cpu", "cpu|", "gpu|cpu"])
def test_bad_text_is_refused(text):
    with pytest.raises(PlacementError):
        Placement.parse(text)


def test_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        SWAP.default = CPU


def test_a_spread_module_swaps_once_and_keeps_ties(two_gpus):
    shared, empty = nn.Linear(2, 2).to(G0), DeviceMixin().to(G0)
    model = nn.Sequential(shared, nn.Linear(2, 2).to(G1), nn.Sequential(shared, empty), empty)
    model.tied = nn.Linear(2, 2).to(G0)
    model.tied.weight = shared.weight
    for part in (model[0], model.tied):
        part.register_buffer("scale", getattr(model[0], "scale", torch.ones(1, device=G0)))
    shared(torch.ones(2, device=G0)).sum().backward()
    assert SWAP.apply(model) is model
    assert (shared.weight.device, shared.weight.grad.device, empty.device) == (G1, G1, G1)
    assert model[1].weight.device == G0
    assert model.tied.weight is shared.weight and model.tied.scale is shared.scale


def test_ties_survive_a_move_to_meta():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    Placement(default="meta").apply(model)
    assert model[1].weight is model[0].weight and model[0].weight.is_meta


def test_optimizer_state_follows(two_gpus):
    model = nn.Linear(2, 2).to(G0)
    optimizer = torch.optim.Adam(model.parameters())
    for placement, device in ((Placement(), G0), (Placement(default=G1), G1)):
        placement.apply([model, optimizer])
        model(torch.ones(2, device=device)).sum().backward()
        optimizer.step()
    state = optimizer.state[model.weight]
    assert (state["exp_avg"].device, state["step"].device, state["step"].item()) == (G1, CPU, 2)


def test_nested_dense_and_sparse(two_gpus):
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: torch.Tensor

    dense = torch.eye(2, device=G0)
    pair = namedtuple("Pair", "coo csr")(dense.to_sparse(), dense.to_sparse_csr())
    tree = {"a": [dense, "text"], "b": UserDict(c=Frozen(dense)), "d": pair}
    moved = SWAP.apply(tree)
    assert [tensor.device for tensor in tensors_in(moved)] == [G1] * 4
    assert [tensor.device for tensor in tensors_in(tree)] == [G0] * 4
    assert moved["a"][0] is moved["b"]["c"].x and moved["d"].csr.values().device == G1


def test_guard_nests_restores_and_is_per_thread(two_gpus):
    seen = []
    with pytest.raises(ZeroDivisionError), device_guard("cuda:1"):
        with device_guard(0):
            seen.append(torch.cuda.current_device())
        with device_guard("cpu"), device_guard("cuda"):
            seen.append(torch.zeros(1, device="cuda").device.index)
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
        thread.start(), thread.join()
        raise ZeroDivisionError
    assert [*seen, torch.cuda.current_device()] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 1], "repeats 1"),
        ([-1], "holds -1"),
        ([True], "holds True"),
        ([1.0], "holds 1.0"),
        (["0"], "holds '0'"),
        (1, "must be a list"),
        ([0, 2], "cuda:2, which does not exist.*cuda:0, cuda:1"),
    ],
)
def test_bad_ids(sim, ids, message):
    with pytest.raises(PlacementError, match=message):
        resolve_device_ids(ids)


def test_ids_keep_their_order(sim):
    assert [resolve_device_ids(ids) for ids in ([1, 0], [], None)] == [[G1, G0], [CPU], [G0]]
