"""Notices other programs on this process's cores, and then has idle threads sleep and not spin.

Between operators, OpenMP's threads spin for milliseconds. On free cores that spares them a wake-up.
On shared ones they spin for a thread that has no core, and a step takes many times as long. The
number of threads is left alone, as it sets the order of torch's sums.
"""

import ctypes
import functools
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_TIMES = Path("/proc/stat")  # psutil's reading of it misnumbers the cores if one is offline.
_SECONDS = 0.2  # Between looks. Linux counts a core's time in hundredths of a second.
_TOLERATED = 0.25  # Of a core that our threads need, as the system always takes a little.
_USERS_CHOICES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"


@functools.cache
def torch_library() -> ctypes.CDLL:
    """Return a handle that also finds the functions of torch's OpenMP and MKL."""
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def start_team() -> Any:
    """Return the function that runs `Work` on a team of OpenMP's threads, or None without one."""
    start = getattr(torch_library(), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


class _IdleTeam(threading.Thread):
    """A team that does nothing. With more threads than cores, libgomp spins only briefly.

    Its documented switch is an environment variable, which is read once, as torch is imported.
    """

    def __init__(self, size: int) -> None:
        super().__init__(name="trainer-idle-team", daemon=True)
        self.size, self.is_formed, self.is_dismissed = size, threading.Event(), threading.Event()
        self.start()
        self.is_formed.wait()

    def run(self) -> None:
        start_team()(Work(lambda _: None), None, self.size, 0)
        self.is_formed.set()
        self.is_dismissed.wait()  # The team ends with this thread.


class _Sample(NamedTuple):
    clock: float
    spare: float  # Seconds of the cores' time that were idle, or spent on this process.

    @classmethod
    def now(cls) -> "_Sample":
        allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = [line.split() for line in _TIMES.read_text().splitlines()]
        ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in allowed)
        return cls(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") + time.process_time())


class Cores:
    """Knows whether each of torch's threads has a core to itself."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.are_shared = False
        self._next_look = 0.0
        self._sample = _Sample.now() if _TIMES.exists() else None
        self._team: _IdleTeam | None = None
        self._lock = threading.Lock()

    def watch(self) -> None:
        """Look again if that is due. Work on the CPU calls this as it goes."""
        if time.monotonic() < self._next_look:
            return
        with self._lock:
            self._next_look = time.monotonic() + _SECONDS
            threads = torch.get_num_threads()
            if threads > 1 and self._sample is not None and start_team() is not None:
                self._look(threads, self._sample)

    def _look(self, threads: int, before: _Sample) -> None:
        now = _Sample.now()
        if (seconds := now.clock - before.clock) >= _SECONDS:
            self._sample = now
            self.are_shared = (now.spare - before.spare) / seconds < threads - _TOLERATED
        if not self.are_shared or any(name in os.environ for name in _USERS_CHOICES):
            self._dismiss()
        elif self._team is None:
            self._team = _IdleTeam(max(len(os.sched_getaffinity(0)) - threads, 0) + 2)

    def _dismiss(self) -> None:
        if team := self._team:
            self._team = None
            team.is_dismissed.set()

    def release(self) -> None:
        """Leave OpenMP as it was, until the next `watch`."""
        with self._lock:
            self._dismiss()
            self._next_look = 0.0


cores = Cores()
