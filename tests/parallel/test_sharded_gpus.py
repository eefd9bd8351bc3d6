"""Sharding on simulated GPUs."""

import pytest
import torch.distributed as dist
from torch.testing import assert_close

from tests.parallel.test_sharding import outcomes
from tests.support.command import python
from tests.support.ranks import on_ranks
from trainer import simulate

pytestmark = pytest.mark.slow
CASES = "mlp", "fm", "padded bags", "attending"


def join_again_with_nccl(folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=ranks)


def on_own_gpu(folder, shard, cases=CASES, backend="torch"):
    own = [1, 0][dist.get_rank()]
    with simulate(2, allowed=[own]):
        join_again_with_nccl(folder)
        return outcomes(
            folder, cases, device_ids=[1, 0], strategy="ddp", shard=shard, backend=backend
        )


@pytest.mark.parametrize("shard", [None, "tables", "all"])
def test_each_rank_keeps_to_its_gpu_and_the_results_are_one_process_s(tmp_path, shard):
    expected = outcomes(tmp_path / "alone", CASES)
    assert_close(on_ranks(on_own_gpu, tmp_path, shard)[0], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shard", [None, "tables"])
def test_with_triton_s_kernels(tmp_path, shard):
    pytest.importorskip("triton")
    found = on_ranks(on_own_gpu, tmp_path, shard, ["fm"], "triton")[0]
    assert_close(found, outcomes(tmp_path / "alone", ["fm"]), atol=1e-5, rtol=1e-4)


def test_a_table_that_overflows_one_gpu_trains_on_four(tmp_path):
    # The table and its state take 26 MB.
    job = "-m", "trainer", "model=mlp", "data.features=50000", "data.rows=64", "trainer.max_steps=2"
    rehearse = "-m", "trainer.rehearse", "--gpus", 4, "--memory", "12MiB", *job
    alone = python(*rehearse, cwd=tmp_path, check=False)
    assert alone.returncode == 1 and "strategy=ddp shard=tables" in alone.stderr
    assert "GPU 0  0 bytes" in alone.stderr
    python(*rehearse, "strategy=ddp", "shard=tables", "device_ids=[0,1,2,3]", cwd=tmp_path)
