"""The memory that a call adds. It needs Linux."""

import threading
from collections.abc import Callable

import psutil


def private_memory(work: Callable[[], object]) -> tuple[int, int]:
    """Resident bytes that no file backs: before the call, and at their peak."""
    process, done = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(private())

    samples = [private()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    result = work()
    done.set()
    watcher.join()
    samples.append(private())
    del result
    return samples[0], max(samples)
