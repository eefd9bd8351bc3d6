"""What replicas are given, what they return, and the order in which their gradients are summed."""

import copy
import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm
from torch.testing import assert_close

from tests.parallel.test_data_parallel import Probe, assert_like_one_device, gradients
from tests.support.data import csr, matrix
from trainer import SparseLinear, parallelize, simulate
from trainer.errors import DataError


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd = nn.Parameter(torch.randn(3))
        self.turn = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        self.register_buffer("frequencies", torch.polar(torch.ones(2), torch.randn(2)))
        self.register_buffer("conjugate", torch.randn(2, dtype=torch.complex64).conj())

    def forward(self, x):
        return (x * self.frequencies * self.turn + self.conjugate).real + self.odd.sum()


def test_complex_buffers_and_parameters_stay_complex(two_gpus):
    assert_like_one_device(Rotary(), torch.randn(5, 2))


def test_torchs_communication_gives_complex_tensors_as_pairs_of_reals(two_gpus):
    z = torch.randn(4, dtype=torch.complex64).to("cuda:1")
    results = [
        comm.broadcast(z, [1, 0])[1],
        comm.broadcast_coalesced([z], [1, 0])[1][0],
        torch.cat([part.cpu() for part in comm.scatter(z, [1, 0])]),
        comm.gather(list(z.chunk(2)), destination=0),
    ]
    assert_close([each.cpu() for each in results], [torch.view_as_real(z).cpu()] * 4)


class Delayed(nn.Module):
    """Uses each weight twice. Autograd runs newer nodes first, so padding a replica's count of
    nodes moves its backward pass forward, as a faster GPU would.
    """

    def __init__(self):
        super().__init__()
        self.table, self.dense = SparseLinear(30, 8), nn.Linear(8, 8)
        self.bags = nn.Embedding(5, 8, sparse=True)
        self.padding = {}

    def forward(self, x, ids):
        for _ in range(self.padding[x.device.index]):
            self.dense.bias.neg()
        hidden = self.table(x) * self.table(x).sin() + self.bags(ids) * self.bags(ids).cos()
        return self.dense(self.dense(hidden).tanh())


def test_gradients_do_not_depend_on_which_gpu_finishes_first():
    torch.manual_seed(0)
    start, inputs = Delayed(), (csr(matrix(24, density=0.8)), torch.arange(24) % 5)
    results = []
    with simulate(4):
        for order in itertools.permutations([0, 100, 200]):
            model = copy.deepcopy(start)
            model.padding = {3: 100, **dict(enumerate(order))}
            parallelize(model, [3, 2, 0, 1])(*inputs).square().sum().backward()
            results.append(gradients(model))
    assert_close(results[1:], results[:1] * 5, atol=0, rtol=0)


class Cache:
    """As Hugging Face's: no container, but it yields its layers and can be made from them."""

    def __init__(self, layers):
        self.layers = [(keys, values) for keys, values, _ in layers]

    def __iter__(self):
        return ((keys, values, None) for keys, values in self.layers)


def test_outputs_are_joined_wherever_torch_joins_them(two_gpus):
    def body(self, x):
        out = nn.Linear.forward(self, x)
        return OrderedDict(out=out, cache=Cache([(out, x, None), (x, out, None)]), hidden=None)

    model, x = Probe(body).to("cuda:1"), torch.randn(5, 2)
    ours, theirs = parallelize(model, [1, 0])(x), nn.DataParallel(model, [1, 0])(x)
    assert type(ours) is OrderedDict and type(ours["cache"]) is Cache and ours["hidden"] is None
    assert_close((ours["out"], ours["cache"].layers), (theirs["out"], theirs["cache"].layers))
    assert ours["cache"].layers[1][0].shape == (5, 2)


def test_a_single_shards_output_is_not_rebuilt(sim):
    cache = Cache([(torch.ones(1), torch.ones(1), None)])
    assert parallelize(Probe(lambda self, x: cache), [1])(torch.ones(3)) is cache


def test_an_output_that_only_one_shard_has_is_not_dropped(sim):
    def body(self, x):
        return x, (x if len(x) == 1 else None)

    with pytest.raises(DataError, match="outputs differ"):
        parallelize(Probe(body), [1, 0])(torch.ones(3))
