"""Running a function on several CPU ranks."""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.command import quick_processes
from trainer.placement.links import Links


def _rank(function, arguments, rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.save(function(*arguments), Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


def on_ranks(function, *arguments, ranks=2):
    """What the function returns on each rank. A job that hangs fails."""
    with tempfile.TemporaryDirectory() as folder:
        context = quick_processes()
        children = [
            context.Process(target=_rank, args=(function, arguments, rank, ranks, folder))
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + 900  # Three ranks on two busy cores are very slow.
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(max(deadline - time.monotonic(), 0))
            codes = [child.exitcode for child in children]
            assert codes == [0] * ranks, f"the ranks ended with {codes}"
        finally:
            for child in children:
                child.kill()
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(ranks)]


def record_linked_bytes():
    """A list of the bytes that this rank sends to another from now on, a message at a time."""
    sent, exchange = [], Links.exchange

    def record(links, outgoing, incoming):
        sent.append(max(map(len, outgoing)))
        exchange(links, outgoing, incoming)

    Links.exchange = record
    return sent
