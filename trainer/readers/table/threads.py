"""Work on several columns or blocks at once. Arrow, NumPy and the kernels release Python's lock."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_FEWEST_ROWS = 10_000  # For fewer, starting threads costs more than they save.
_MOST_THREADS = 8  # Each has a column's work in memory.


def map_columns(function: Callable[..., T], *arguments: Iterable[Any], rows: int) -> Iterator[T]:
    """As `map`, so the first column's error is the one that is raised."""
    if rows < _FEWEST_ROWS:
        yield from map(function, *arguments)
        return
    import pyarrow as pa

    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as threads:
        yield from threads.map(function, *arguments)


def one_ahead(items: Iterable[T]) -> Generator[T, None, None]:
    """The items, none of which is None. A thread makes the next while this one is in use."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, remaining, None)
        while (item := following.result()) is not None:
            following = thread.submit(next, remaining, None)
            yield item


class unlocked_cached_property(Generic[T]):
    """Before Python 3.12, functools' own makes threads wait for each other's objects."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, _: type | None = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
