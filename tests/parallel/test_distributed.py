import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.support import user_code
from tests.support.command import SMALL, Result, environment, python
from tests.support.data import dataset, sgd, weights
from tests.support.ranks import on_ranks, record_linked_bytes
from trainer import SparseDataset, SparseLoader, Trainer
from trainer.models import FactorizationMachine
from trainer.readers import DatasetLoader
from trainer.tasks import Classification, ModelLoss

PLACES = "processes=2", "processes=3", "+device_ids=[1,0] simulate=true"
FRAGILE = "model._target_=tests.support.user_code.Fragile"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mostly_empty():
    """In the first batch only rank 0 has non-zeros; in the last only rank 0 has a row."""
    x, y = dataset(21).to_scipy().toarray(), dataset(21).targets
    x[3:10] = 0
    return SparseLoader(SparseDataset(x, y), 10)


class Buffered(torch.utils.data.IterableDataset):
    """Shuffles as it goes."""

    def __iter__(self):
        rows = list(user_code.images(21))
        while rows:
            yield rows.pop(random.randrange(len(rows)))


class Bags(nn.EmbeddingBag):
    def forward(self, flat):
        return super().forward(*flat)


def collate_bags(rows):
    """Flat ids, so the batch's first tensor says nothing of its rows, and may be empty."""
    sizes = torch.tensor([0, *(row % 10 < 3 for row in rows)])
    ids = torch.tensor([row for row in rows if row % 10 < 3], dtype=torch.long)
    return (ids, sizes.cumsum(0)[:-1]), torch.tensor(rows) % 2


CASES = {
    "bags": (
        lambda: Bags(21, 1, sparse=True),
        Classification,
        lambda: DatasetLoader(range(21), 10, collate_fn=collate_bags),
    ),
    "empty shards": (lambda: user_code.Net(30, 1), Classification, mostly_empty),
    "fm": (lambda: FactorizationMachine(30, 1), Classification, mostly_empty),
    "own loader": (
        user_code.cnn,
        Classification,
        lambda: DataLoader(user_code.images(21), 10, shuffle=True),
    ),
    "dataset": (
        lambda: user_code.Sequence("sparse"),
        Classification,
        lambda: DatasetLoader(user_code.sequences(21), 10, True),
    ),
    "tokens": (user_code.Tagger, ModelLoss, lambda: DatasetLoader(user_code.token_rows(21), 10)),
}


def outcomes(strategy, rank=0):
    results = {}
    for name, (make, task, batches) in CASES.items():
        for settings in ({}, {"accumulate": 2, "clip_norm": 0.1}):
            torch.manual_seed(rank)  # Rank 0's weights and order have to win.
            model, optimizer = make(), sgd(momentum=0.5, weight_decay=0.01)
            trainer = Trainer(
                model, task(), optimizer, [], strategy=strategy, max_epochs=2, **settings
            )
            metrics = trainer.fit(batches(), batches())
            results[f"{name} {settings}"] = weights(model), metrics, trainer.predict(batches())
    return results


def run_rank():
    rank = dist.get_rank()
    random.seed(rank)
    model = user_code.cnn()
    seen = model.seen = []  # On the model, so that trials leave nothing in it.
    model.register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0].sum((1, 2, 3)).tolist())
    )
    Trainer(model, Classification(), device_ids=[], strategy="ddp", max_epochs=1).fit(
        DataLoader(Buffered(), 4)
    )
    results, sent = outcomes("ddp", rank), record_linked_bytes()
    table = nn.Sequential(nn.EmbeddingBag(100_000, 8, sparse=True), nn.Linear(8, 2))
    Trainer(table, Classification(), device_ids=[], strategy="ddp", max_steps=1).fit(
        DatasetLoader(user_code.sequences())
    )
    return seen, results, sum(sent), table[0].weight.grad.is_sparse


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_equal_one_process_and_count_each_row_once(ranks):
    by_rank = on_ranks(run_rank, ranks=ranks)
    seen = [row for rows, *_ in by_rank for row in rows]
    assert len(seen) == len(set(seen)) == 21
    expected = outcomes("dp")
    assert {(metrics["rows"], len(scores)) for _, metrics, scores in expected.values()} == {
        (21, 21)
    }
    for _, results, sent, is_sparse in by_rank:
        assert_close(results, expected, atol=1e-5, rtol=1e-4)
        assert is_sparse and 0 < sent < 1500  # 20 rows of a 3.2 MB table, and some counts.


@pytest.mark.parametrize(
    "ranks",
    [
        *(f"{each} shard={shard}" for each in PLACES for shard in ("null", "tables")),
        "processes=2 shard=all",
    ],
)
@pytest.mark.slow
def test_a9a_matches_one_process(cli, data_dir, ranks):
    a9a = ["data=libsvm", f"data.train={data_dir}/a9a/a9a", f"data.test={data_dir}/a9a/a9a.t"]
    # From zero, Adagrad would turn rounding in a gradient of zero into a full step.
    a9a += [
        "trainer.max_epochs=2",
        "trainer.limit_batches=30",
        "optimizer.initial_accumulator_value=0.001",
    ]
    expected, run = cli(*a9a, "device_ids=[]"), cli(*a9a, "strategy=ddp", *ranks.split())
    assert_close(run.joined_weights(), expected.weights(), atol=1e-4, rtol=1e-4)
    assert run.metrics == {
        part: pytest.approx(each, abs=1e-5) for part, each in expected.metrics.items()
    }
    assert run.out.count("Run folder") == 1 and "Warning" not in run.err
    if "simulate=true" in ranks:
        rows = run.json("placement.json")["devices"]
        assert [(row["rank"], row["device"]) for row in rows] == [(0, "cuda:1"), (1, "cuda:0")]


@pytest.mark.slow
def test_resume_under_another_strategy_and_predict_on_ranks(cli):
    expected, run = cli(*SMALL), cli(*SMALL, "trainer.max_steps=3")
    resume = f"resume={run.folder}"
    cli(resume, "strategy=ddp", "processes=2", "trainer.max_steps=7", folder=run.folder)
    cli(resume, "strategy=dp", "trainer.max_steps=null", folder=run.folder)
    assert_close(run.weights(), expected.weights(), atol=1e-4, rtol=1e-4)
    predict = "mode=predict", f"checkpoint={run.folder}"
    assert cli(*predict, "strategy=ddp", "processes=2").table("predictions.csv") == cli(
        *predict
    ).table("predictions.csv")


@pytest.mark.parametrize(
    ("how", "message"), [("kill", "rank 1 died (SIGKILL)"), ("raise", "rank one's own error")]
)
@pytest.mark.slow
def test_a_dying_rank_ends_the_job_with_its_error(cli, how, message):
    before = set(psutil.Process().children())
    fault = "model.marker=marker", "model.call=3", f"model.how={how}"
    run = cli.attempt(*SMALL, "strategy=ddp", "processes=2", FRAGILE, *fault)
    assert run.code == 1 and message in run.err and "Connection" not in run.err
    left = [" ".join(each.cmdline()) for each in set(psutil.Process().children()) - before]
    assert all("resource_tracker" in command for command in left)


@pytest.mark.slow
def test_a_mistake_in_the_ranks_is_one_message(cli):
    assert (
        cli.refusal("strategy=ddp", "processes=2", "data=libsvm", "data.train=absent").count(
            "Error"
        )
        == 1
    )


@pytest.mark.slow
def test_ending_the_other_ranks_adds_nothing_to_the_message(tmp_path):
    model = "model._target_=tests.support.user_code.RefusingOnRankZero"
    arguments = *SMALL, "strategy=ddp", "processes=2", model
    # A process of its own, since pytest does not capture the log of every release of torch.
    done = python("-m", "trainer", *arguments, cwd=tmp_path, check=False)
    assert done.returncode == 1 and done.stderr == "Error: rank zero's mistake\n"


@pytest.mark.slow
def test_a_signal_to_the_launcher_saves_every_rank(tmp_path):
    arguments = [
        *SMALL,
        "strategy=ddp",
        "processes=2",
        "trainer.max_epochs=100000",
        "trainer.patience=null",
    ]
    command = [sys.executable, "-m", "trainer", *arguments, "hydra.run.dir=run"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        while not (tmp_path / "run/checkpoints/last.pt").exists() and job.poll() is None:
            time.sleep(0.1)
        family = psutil.Process(job.pid).children(recursive=True)
        os.kill(job.pid, signal.SIGTERM)
        message = job.communicate(timeout=120)[1]
    assert job.returncode == 143 and f"resume={tmp_path / 'run'}" in message
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, 10)[1])


LAST_COLLECTIVE = """
import os, sys, time
import torch, torch.distributed as dist
from trainer.parallel.launcher import join

os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
if sys.argv[2] == "the caller's":
    dist.init_process_group("gloo")
join(torch.device("cpu"))
group = dist.group.WORLD  # As torch's own default arguments keep it.
sys.setswitchinterval(100)  # So gloo's thread is still waiting for the GIL at the end.
dist.all_reduce(torch.ones(10**7), async_op=True)
until = time.monotonic() + 0.5
while time.monotonic() < until:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("group", ["ours", "the caller's"])
def test_a_rank_that_ends_right_after_a_collective_does_not_abort(tmp_path, group):
    done = python("-c", LAST_COLLECTIVE, free_port(), group, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stderr


def under_two_agents(cli, *arguments):
    """A job whose ranks may be started again once. Returns its result."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    launcher += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]
    fault = f"model.marker={cli.home / 'marker'}", "resume=auto"
    command = [*launcher, "-m", "trainer", *arguments, *fault, f"hydra.run.dir={cli.home / 'job'}"]
    agents = []
    try:
        for name in "ab":
            (cli.home / name).mkdir()
            with (cli.home / f"{name}.log").open("w") as log:
                agents.append(
                    subprocess.Popen(
                        command, cwd=cli.home / name, env=environment(), stdout=log, stderr=log
                    )
                )
        codes = [agent.wait(timeout=400) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate(), agent.wait()
    logs = "".join(path.read_text() for path in cli.home.glob("*.log"))
    assert codes == [0, 0] and (cli.home / "marker").exists(), logs
    assert not [path for name in "ab" for path in (cli.home / name).iterdir()]
    return Result(0, logs, "", cli.home / "job")


@pytest.mark.slow
def test_two_torchrun_agents_survive_a_killed_rank(cli):
    arguments = [*SMALL, FRAGILE, "strategy=ddp", "trainer.checkpoint_every=2", "device_ids=[]"]
    restarted = under_two_agents(cli, *arguments, "model.call=10")
    assert "Resuming after step 8" in restarted.out
    assert_close(restarted.weights(), cli(*arguments, "processes=2").weights(), atol=0, rtol=0)
