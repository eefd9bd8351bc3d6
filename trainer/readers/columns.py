"""Joining rows, and fitting them to a model's width by dropping or hashing columns."""

import logging
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from trainer.errors import DataError
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")


def row_of(offsets: np.ndarray, entry: int | np.integer) -> int:
    return int(np.searchsorted(offsets, entry, side="right")) - 1


def join_offsets(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([[0], *map(np.diff, parts)]).cumsum()


def stack(parts: Sequence[SparseRows]) -> SparseRows:
    """The parts' rows in order, as wide as the widest."""
    if len(parts) == 1:
        return parts[0]
    return SparseRows(
        join_offsets([part.offsets for part in parts]),
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.values for part in parts]),
        max(part.width for part in parts),
    )


def drop_columns(
    offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int
) -> SparseRows:
    """The rows without their entries in column `width` and beyond."""
    if len(beyond := np.flatnonzero(columns >= width)):
        offsets = offsets - np.searchsorted(beyond, offsets)
        columns, values = np.delete(columns, beyond), np.delete(values, beyond)
    return SparseRows(offsets, columns.astype(np.int32, copy=False), values, width)


def report_dropped(name: str, count: int, width: int) -> None:
    if count:
        log.warning(
            f"{name}: dropped {count:,} {'value' if count == 1 else 'values'} of features "
            f"beyond the training width of {width:,}"
        )


def hash_columns(
    offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int
) -> SparseRows:
    """Send each column to one of `width`, summing the values that meet.

    The hash is SplitMix64's output function. Saved models depend on it, so it must never change.
    """
    mixed = columns.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    hashed = (mixed % np.uint64(width)).astype(np.int32)
    arrays = values.copy(), hashed, offsets.copy()
    matrix = scipy.sparse.csr_array(arrays, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        raise DataError(
            "values that data.hash_features sends to one column add up to more than float32 "
            "holds; rescale the features"
        )
    return SparseRows(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, width
    )
