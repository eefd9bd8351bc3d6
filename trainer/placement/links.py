"""Sockets between the ranks of one machine, which the training thread reads and writes itself.

gloo hands each message to other threads. While the cores are busy, those wait a millisecond or
more for their turn, and a step has ten such messages.
"""

import contextlib
import math
import select
import socket
import tempfile
from collections.abc import Sequence
from typing import Any, Self

import torch.distributed as dist

_LONGEST_POLL = 2**31 - 1  # Milliseconds, or 24 days.
_SIZE_BYTES = 8  # A message begins with its size, so that ranks out of step are noticed.


class Links:
    """This rank's connection to each of the others."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets, self.world = sockets, dist.group.WORLD
        self.timeout = math.inf  # Seconds.
        for each in sockets.values():
            each.setblocking(False)

    @classmethod
    def connect(cls, hosts: Any) -> Self | None:
        """Connect all ranks, or return None on all, as where they are on several machines."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        sockets: dict[int, socket.socket] = {}
        with contextlib.ExitStack() as stack:
            server, path = stack.enter_context(socket.socket(socket.AF_UNIX)), None
            with contextlib.suppress(OSError):
                # Only this user can enter the folder, and so connect.
                wanted = f"{stack.enter_context(tempfile.TemporaryDirectory())}/rank"
                server.bind(wanted)
                server.listen(ranks)
                path = wanted
            paths = _from_all(path, hosts)
            has_all = len(set(paths) - {None}) == ranks
            is_connected = has_all and _call_lower_ranks(paths, rank, sockets)
            if not all(_from_all(is_connected, hosts)):
                for each in sockets.values():
                    each.close()
                return None
            for _ in range(rank + 1, ranks):
                caller = server.accept()[0]
                sockets[int.from_bytes(caller.recv(_SIZE_BYTES, socket.MSG_WAITALL))] = caller
        return cls(sockets)

    def exchange(self, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]) -> None:
        """Send each other rank its bytes, and fill each one's buffer with what it sends."""
        transfers = {
            connection.fileno(): _Transfer(connection, rank, outgoing[rank], incoming[rank])
            for rank, connection in self._sockets.items()
        }
        while transfers := {key: each for key, each in transfers.items() if not each.advance()}:
            poll = select.poll()
            for key, each in transfers.items():
                poll.register(key, each.awaited())
            if not poll.poll(min(self.timeout * 1000, _LONGEST_POLL)):
                late = min(each.rank for each in transfers.values())
                raise dist.DistError(f"Timed out waiting {self.timeout:g} s for rank {late}")

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()


def _from_all(value: Any, hosts: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, hosts)
    return values


def _call_lower_ranks(paths: Sequence[str], rank: int, sockets: dict[int, socket.socket]) -> bool:
    try:
        for other in range(rank):
            sockets[other] = socket.socket(socket.AF_UNIX)
            sockets[other].connect(paths[other])
            sockets[other].sendall(rank.to_bytes(_SIZE_BYTES))
    except OSError:
        return False
    return True


class _Transfer:
    """One message in each direction between two ranks."""

    def __init__(
        self, connection: socket.socket, rank: int, outgoing: memoryview, incoming: memoryview
    ) -> None:
        self.connection, self.rank = connection, rank
        self._expected, self._size = len(incoming), bytearray(_SIZE_BYTES)
        self._unsent = [memoryview(len(outgoing).to_bytes(_SIZE_BYTES)), outgoing]
        self._unfilled = [memoryview(self._size), incoming]

    def awaited(self) -> int:
        return select.POLLOUT * bool(self._unsent) | select.POLLIN * bool(self._unfilled)

    def advance(self) -> bool:
        """Move what can be moved without waiting, and return whether all has been."""
        try:
            with contextlib.suppress(BlockingIOError):
                if self._unsent:
                    _consume(self._unsent, self.connection.sendmsg(self._unsent))
            with contextlib.suppress(BlockingIOError):
                if self._unfilled:
                    self._receive()
        except ConnectionError as error:
            raise dist.DistError(f"rank {self.rank} has ended") from error
        return not (self._unsent or self._unfilled)

    def _receive(self) -> None:
        if not (count := self.connection.recvmsg_into(self._unfilled)[0]):
            raise ConnectionResetError
        _consume(self._unfilled, count)
        if len(self._unfilled) < 2 and (size := int.from_bytes(self._size)) != self._expected:
            raise dist.DistError(
                f"the ranks are out of step: rank {self.rank} sent {size:,} bytes in place of "
                f"{self._expected:,}"
            )


def _consume(buffers: list[memoryview], count: int) -> None:
    """Drop the first `count` bytes, and any buffer that is then empty."""
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if buffers:
        buffers[0] = buffers[0][count:]
