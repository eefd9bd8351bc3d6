"""Sparse rows and their targets, checked once and kept on the host."""

import copy
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch

from trainer.batches import METRIC_GROUP, WEIGHT, Batch
from trainer.errors import DataError

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_WIDTH = 2**31 - 1  # Columns are stored as int32.


class SparseRows:
    """A CSR matrix with sorted, distinct columns in each row. The arrays may be mapped files.

    [[0, 5, 0],        offsets  [0, 1, 1, 3]   int64
     [0, 0, 0],        columns  [1, 0, 2]      int32
     [7, 0, 8]]        values   [5, 7, 8]      float32

    Kernels trust the arrays: anything from outside comes in through `from_scipy`.
    """

    def __init__(
        self, offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int
    ) -> None:
        self.offsets, self.columns, self.values, self.width = offsets, columns, values, width

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Check and copy a SciPy matrix or a dense array. Repeated entries are summed."""
        if not scipy.sparse.issparse(matrix):
            matrix = np.asarray(matrix)
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or matrix.shape[1] > MAX_WIDTH:
            raise DataError(
                f"expected a matrix of real numbers with at most {MAX_WIDTH:,} columns, but found "
                f"shape {matrix.shape} and dtype {matrix.dtype}"
            )
        try:
            matrix = matrix.copy()
            if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices.
                matrix.check_format(full_check=True)
        except ValueError as error:
            raise DataError(f"the sparse matrix is malformed: {error}") from None
        with np.errstate(over="ignore"):
            csr = scipy.sparse.csr_array(matrix.astype(np.float32, copy=False))
        csr.sum_duplicates()
        if len(bad := np.flatnonzero(~np.isfinite(csr.data))):
            row = np.searchsorted(csr.indptr, bad[0], side="right") - 1
            raise DataError(
                f"row {row}, column {csr.indices[bad[0]]} is {csr.data[bad[0]]} in float32; "
                "fill in or rescale that value"
            )
        columns = csr.indices.astype(np.int32, copy=False)
        return cls(csr.indptr.astype(np.int64), columns, csr.data, csr.shape[1])

    def to_scipy(self) -> scipy.sparse.csr_array:
        arrays = np.array(self.values), np.array(self.columns), np.array(self.offsets)
        return scipy.sparse.csr_array(arrays, shape=(len(self), self.width))

    @functools.cached_property
    def digest(self) -> bytes:
        return _digest(self.offsets, self.columns, self.values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: np.ndarray) -> "SparseRows":
        """Return a copy of the given rows, which must be in range and not negative."""
        from trainer.backends.cpu.kernels import gather_rows

        offsets, columns, values = gather_rows(self.offsets, self.columns, self.values, rows)
        return SparseRows(offsets, columns, values, self.width)


class SparseDataset:
    """Rows of sparse features and their targets, checked once and kept on the host.

    Args:
        matrix: Any SciPy sparse matrix. It is copied.
        targets: Class numbers from 0, floats, a sparse 0/1 matrix of label sets, or None.
        classes: The label that each class number stands for.
        extras: Named columns of numbers or strings, for a task to use. `weight` gives the rows'
            weights, and `group`, of integers, marks the queries whose rows stay together.
    """

    def __init__(
        self,
        matrix: Any,
        targets: Any = None,
        classes: Sequence[Any] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self.features = matrix if isinstance(matrix, SparseRows) else SparseRows.from_scipy(matrix)
        self.stored_targets = None if targets is None else _checked_targets(targets)
        self.classes = None if classes is None else list(classes)
        self.encoding: dict[str, Any] | None = None  # From `read_libsvm`: how its file was read.
        self.rows: np.ndarray | None = None  # In a subset, the stored rows that it shows.
        if self.stored_targets is not None and len(self.stored_targets) != len(self.features):
            raise DataError(
                f"the matrix has {len(self.features):,} rows but there are "
                f"{len(self.stored_targets):,} targets; give one target for each row"
            )
        self.stored_extras = {
            name: _checked_extra(name, column, len(self.features))
            for name, column in (extras or {}).items()
        }

    def __len__(self) -> int:
        return len(self.features if self.rows is None else self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.features.width

    @property
    def targets(self) -> Any:
        """The targets as a NumPy array, as a SciPy matrix for label sets, or None."""
        if self.stored_targets is None:
            return None
        targets = self.stored_targets[self.stored_rows()]
        return targets.to_scipy() if isinstance(targets, SparseRows) else targets

    @property
    def weights(self) -> np.ndarray | None:
        """The rows' weights as float64, if they have any."""
        if WEIGHT not in self.stored_extras:
            return None
        return self.stored_extras[WEIGHT][self.stored_rows()].astype(np.float64)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Return a copy of the features as a SciPy CSR array."""
        return self.features[self.stored_rows()].to_scipy()

    def stored_rows(self) -> np.ndarray:
        """Return the index of each of this dataset's rows in `features` and `stored_targets`."""
        return np.arange(len(self)) if self.rows is None else self.rows

    def subset(self, rows: Any) -> "SparseDataset":
        """Return a dataset of these rows, given as a NumPy index, that shares this one's memory."""
        subset = copy.copy(self)
        subset.rows = np.ascontiguousarray(self.stored_rows()[rows])
        return subset

    def __getitem__(self, index: int) -> Any:
        """Return a row as a SciPy matrix, with any target; as a `Batch` if rows have weights."""
        row = range(len(self))[index]
        rows = np.array([row if self.rows is None else self.rows[row]])
        x = self.features[rows].to_scipy()
        if self.stored_targets is None:
            return x
        y = self.stored_targets[rows]
        target = (y.to_scipy().toarray() if isinstance(y, SparseRows) else y)[0]
        if WEIGHT not in self.stored_extras:
            return x, target
        return Batch(x, target, {WEIGHT: self.stored_extras[WEIGHT][rows[0]]})

    def fingerprint(self) -> dict[str, Any]:
        """Return the shape, and a digest that changes with any feature, target, extra or row."""
        digest = hashlib.sha256()
        for part in (self.features, self.stored_targets, self.rows):
            if part is not None:
                digest.update(part.digest if isinstance(part, SparseRows) else _digest(part))
        for name, column in sorted(self.stored_extras.items()):
            if name == METRIC_GROUP:  # No step and no loss depends on it.
                continue
            digest.update(name.encode())
            is_text = column.dtype == object
            digest.update(json.dumps(column.tolist()).encode() if is_text else _digest(column))
        return {"shape": list(self.shape), "sha256": digest.hexdigest()}


def _digest(*arrays: np.ndarray) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _checked_extra(name: str, column: Any, rows: int) -> np.ndarray:
    """Check a column, and return numbers as float32, int64 or bool, and texts as `str` objects."""
    array = np.asarray(column.cpu() if isinstance(column, torch.Tensor) else column)
    if array.shape[:1] != (rows,):
        raise DataError(
            f"the matrix has {rows:,} rows but extras[{name!r}] has shape {array.shape}; "
            "give one value for each row"
        )
    if array.dtype.kind in "biuf":
        if name == WEIGHT and not (is_fit := (array >= 0) & (array <= FLOAT32_MAX)).all():
            raise DataError(
                f"extras['weight'] has {array.flat[is_fit.argmin()]} at {is_fit.argmin():,}; rows' "
                "weights are numbers from 0 up. Correct it, or give the column another name."
            )
        dtypes = {"b": np.bool_, "f": np.float32}
        return array.astype(dtypes.get(array.dtype.kind, np.int64))
    if array.ndim != 1 or not all(isinstance(each, str) for each in array):
        raise DataError(f"extras[{name!r}] has dtype {array.dtype}; give all numbers or all texts")
    return array.astype(object)


def _checked_targets(targets: Any) -> np.ndarray | SparseRows:
    if isinstance(targets, SparseRows):
        return targets
    if scipy.sparse.issparse(targets):
        return SparseRows.from_scipy(targets)
    array = np.asarray(targets.cpu() if isinstance(targets, torch.Tensor) else targets)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise DataError(
            f"targets must be an array of numbers, but found shape {array.shape} and dtype "
            f"{array.dtype}; number the classes with numpy.unique(labels, return_inverse=True)"
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise DataError(
            f"the target of row {bad[0][0]} is {array[tuple(bad[0])]} in float32; "
            "correct or drop that row"
        )
    return array
