"""The trainer's own collectives over sockets, held to torch's over gloo."""

import os
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.support.data import dataset, sgd
from tests.support.ranks import on_ranks, record_linked_bytes
from trainer import SparseLoader, Trainer, models
from trainer.placement import collectives
from trainer.tasks import Classification


def compare_with_gloo():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    collectives.link_ranks(None, 60)
    sent = record_linked_bytes()
    torch.manual_seed(rank)
    # The last is far more than a socket's buffer holds.
    for shape in [(), (0, 3), (1,), (5, 2), (700_000, 2)]:
        for dtype in torch.float32, torch.bfloat16, torch.int64:
            own = (10 * torch.randn(shape)).round().to(dtype)
            expected = [torch.empty_like(own) for _ in range(ranks)]
            dist.all_gather(expected, own)
            assert_close(collectives.all_gather(own), expected, atol=0, rtol=0)
            collectives.all_reduce_sum(own)
            assert_close(own, sum(expected), atol=0, rtol=0)

    counts = [(rank + 2 * other) % 3 for other in range(ranks)]
    received = [(other + 2 * rank) % 3 for other in range(ranks)]
    own, (actual, expected) = torch.randn(sum(counts), 2), torch.empty(2, sum(received), 2)
    assert collectives.start_all_to_all(actual, own, received, counts) is None
    dist.all_to_all_single(expected, own, received, counts)
    assert_close(actual, expected, atol=0, rtol=0)
    return collectives.all_reduce_maxima([rank, -rank], None), len(sent)


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [2, 3])
def test_each_collective_equals_gloos(ranks):
    for maxima, messages in on_ranks(compare_with_gloo, ranks=ranks):
        assert maxima == [ranks - 1, 0] and messages > 15


def train(**options):
    torch.manual_seed(0)
    model = models.MLP(30, 1, [4])
    trainer = Trainer(model, Classification(), sgd(), [], max_steps=4, **options)
    trainer.fit(SparseLoader(dataset(), 20))
    return trainer.predict(SparseLoader(dataset(), 20))


def train_out_of_reach(shard):
    if dist.get_rank() == 0:  # As on another machine, its socket cannot be found.
        tempfile.tempdir = os.devnull
    sent = record_linked_bytes()
    return train(strategy="ddp", shard=shard), sent


@pytest.mark.wide
@pytest.mark.parametrize("shard", [None, "tables"])
def test_ranks_that_cannot_reach_each_other_use_gloo(shard):
    for scores, sent in on_ranks(train_out_of_reach, shard):
        assert_close(scores, train(), atol=1e-6, rtol=0)
        assert not sent


def error_beside(fault):
    collectives.link_ranks(None, 0.5)
    if dist.get_rank() == 1 and fault != "size":
        time.sleep(1.5) if fault == "late" else collectives._unlink()
        return None
    with pytest.raises(dist.DistError) as caught:
        collectives.all_gather(torch.zeros(1 + dist.get_rank()))
    return str(caught.value)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("fault", "message"),
    [("size", "sent 8 bytes in place of 4"), ("late", "0.5 s for rank 1"), ("gone", "has ended")],
)
def test_a_rank_that_does_not_answer_in_kind_is_named(fault, message):
    assert message in on_ranks(error_beside, fault)[0]
