"""Work on several columns at once. Arrow, NumPy and the kernels release Python's lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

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
