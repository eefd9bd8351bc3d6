"""Calls that are made in order by a thread, so that a slow server never holds up the loop."""

import collections
import threading
import time
from collections.abc import Callable


class Background:
    def __init__(self) -> None:
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()
        self._busy_since: float | None = None  # When the present call began.

    def submit(self, call: Callable[[], None]) -> None:
        """The call has to catch its own errors."""
        with self._changed:
            self._calls.append(call)
            if self._busy_since is None:
                self._busy_since = time.monotonic()
                # A daemon, so that a call that is stuck cannot keep the process alive.
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy_since = time.monotonic() if self._calls else None
                self._changed.notify_all()
                if not self._calls:
                    return
                call = self._calls.popleft()
            call()

    def finish(self, patience: float, limit: float) -> bool:
        """Wait for all calls. False if one takes `patience` seconds, or all of them `limit`."""
        deadline = time.monotonic() + limit
        with self._changed:
            while self._busy_since is not None:
                left = min(self._busy_since + patience, deadline) - time.monotonic()
                if left <= 0:
                    self._calls.clear()
                    return False
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return True
