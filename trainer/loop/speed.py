"""How fast a run trains. It is kept out of the history, which a resume has to repeat exactly."""

import contextlib
import math
import time
from collections.abc import Iterator

from trainer.loop.feed import Feed


class Speedometer:
    def __init__(self, train: Feed) -> None:
        self.train, self._seconds = train, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    def take(self) -> dict[str, float]:
        """The figures since the last call, of those that are known."""
        train, seconds = self.train, self._seconds
        rows, waited = train.rows_given, train.seconds_waited
        self._seconds = train.rows_given = train.seconds_waited = 0
        if not rows:
            return {}
        speed = {"rows_per_second": rows / seconds, "data_wait": min(waited / seconds, 1)}
        return {name: value for name, value in speed.items() if math.isfinite(value)}
