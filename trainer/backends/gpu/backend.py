"""The GPU back end, which passes float32 tensors to Triton kernels without syncing the host."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends import check as cases
from trainer.backends.base import Backend, Pooled, Product, RowGradient, Rows, Rule, StoredRows
from trainer.backends.gpu import fields, gather, losses, products, sums, update
from trainer.errors import DataError
from trainer.placement.devices import upload
from trainer.placement.layouts import Csr

_FLAT_CHUNK = 256
_ROWS, _ROW_TILE, _ROW_WARPS = 16, 2048, 4  # A batch's rows, numbers and warps in a program.
_PAIR_TILE = 16, 16
_SLOTS = 12  # Dense tensors in one launch. The number is fixed, so that there is one binary.
_MOST_FACTORS = 128  # A program holds an output's whole vector.
_MOST_LOGITS = 1 << 16  # One program takes them all.
_INDEX_LIMIT = 2**31 - 1  # Indices are int32, and padding needs one beyond the last.


class _Runs(NamedTuple):
    """The terms to be summed, once the first kernel has run. The `sums` module describes them."""

    keys: Tensor
    sources: Tensor
    factors: Tensor
    dense: Tensor
    tails: Tensor


@final
class TritonBackend(Backend):
    name = "triton"
    pads = is_capturable = True

    def __init__(self, is_checked: bool = True) -> None:
        """If it `is_checked`, each kernel is compared with torch's operators before it is used."""
        self._is_checked = is_checked
        self._passed: set[Any] = set()
        self._constants: dict[Any, Tensor] = {}

    def require_agreement(self, case: cases.Case, device: torch.device, *sizes: Any) -> None:
        if self._is_checked and (case, device, sizes) not in self._passed:
            _check_once(case, device, sizes, torch.cuda.get_device_name(device))
            self._passed.add((case, device, sizes))

    def _constant(self, numbers: np.ndarray, device: torch.device) -> Tensor:
        """Return these int64 numbers on the device, to which they are sent only once."""
        if (key := (numbers.tobytes(), device)) not in self._constants:
            self._constants[key] = upload(torch.from_numpy(numbers), device)
        return self._constants[key]

    def supports(self, tensors: Sequence[Tensor], rule: Rule | None) -> bool:
        device = tensors[0].device
        for tensor in tensors:
            if not (tensor.is_cuda and tensor.dtype == torch.float32 and tensor.is_contiguous()):
                return False
            if tensor.device != device:  # Leave the error to torch's operators.
                return False
        is_too_high = tensors[0].dim() > 0 and tensors[0].shape[0] >= _INDEX_LIMIT
        return not is_too_high and (rule is None or rule.kernel in update.RULES)

    def gather_rows(self, stored: StoredRows, rows: np.ndarray) -> Csr:
        self.require_agreement(cases.batches, stored.values.device)
        starts = stored.offsets[rows]
        ends = np.concatenate([[0], (stored.offsets[rows + 1] - starts).cumsum()])
        plan = torch.from_numpy(np.concatenate([ends, starts - ends[:-1]]))
        count, device = int(ends[-1]), stored.values.device
        offsets = stored.columns.new_empty(len(ends))
        columns, values = stored.columns.new_empty(count), stored.values.new_empty(count)
        tensors = upload(plan, device), stored.columns, stored.values, offsets, columns, values
        _launch_flat(gather.gather_rows, max(count, len(ends)), *tensors, count, len(rows))
        return Csr(offsets, columns, values, stored.width)

    def check(self, matrix: Csr) -> None:
        """Check only the sizes, since the kernels stay in bounds whatever the indices are."""
        if matrix.values.shape != matrix.columns.shape:
            raise DataError(
                f"the sparse batch has {len(matrix.columns)} columns but values of shape "
                f"{list(matrix.values.shape)}; give one number for each entry"
            )

    def multiply(self, matrix: Csr, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        count, rows, (height, width) = _count(matrix), _rows(matrix), dense.shape
        self.require_agreement(cases.products, dense.device, width)
        out, block = dense.new_empty(rows, width), _tile(width)[1]
        tile = _row_tile(block)
        tensors = *_parts(matrix), dense, dense if bias is None else bias, out
        sizes = int(bias is not None), count, rows, height, width
        grid = math.ceil(rows / tile[0]), math.ceil(width / block)
        _run(products.multiply, grid, *tensors, *sizes, *tile, warps=_ROW_WARPS)
        return out

    def split_fields(self, matrix: Csr, starts: np.ndarray) -> Csr:
        count, rows = _count(matrix), _rows(matrix)
        cell_count = rows * (len(starts) + 1)
        if matrix.values.requires_grad or not count or cell_count >= _INDEX_LIMIT:
            return super().split_fields(matrix, starts)
        self.check(matrix)
        offsets, columns, values = _parts(matrix)
        self.require_agreement(cases.fields, values.device)
        cells, boundaries = torch.empty_like(columns), self._constant(starts, values.device)
        sizes = count, rows, len(starts) + 1
        _launch_flat(fields.number_cells, count, offsets, columns, boundaries, cells, *sizes)
        new = offsets.new_empty(cell_count + 1), torch.empty_like(columns), torch.empty_like(values)
        tensors = *cells.sort(stable=True), columns, values, *new
        _launch_flat(fields.arrange_cells, max(count, cell_count + 1), *tensors, count, cell_count)
        return Csr(*new, matrix.width)

    def sum_pairs(self, vectors: Tensor, scale: float, is_total: bool) -> Tensor:
        rows, _, width = vectors.shape
        self.require_agreement(cases.pairs, vectors.device, width)
        out = vectors.new_empty(rows, 1 if is_total else width)
        arguments = vectors, out, float(scale), int(is_total), *vectors.shape, *_PAIR_TILE
        _run(fields.sum_pairs, (math.ceil(rows / _PAIR_TILE[0]),), *arguments)
        return out

    def add_pair_gradient(
        self, vectors: Tensor, scale: float, upstream: Tensor, other: Tensor
    ) -> Tensor:
        (rows, _, width), out = vectors.shape, torch.empty_like(vectors)
        tensors = vectors, upstream.contiguous(), other.contiguous(), out
        sizes = int(upstream.shape[1] == 1), *vectors.shape, *_PAIR_TILE
        grid = math.ceil(rows / _PAIR_TILE[0]), math.ceil(width / _PAIR_TILE[1])
        _run(fields.add_pair_gradient, grid, *tensors, float(scale), *sizes)
        return out

    def pools_pairs(self, factors: int) -> bool:
        return factors <= _MOST_FACTORS

    def pool_pairs(self, matrix: Csr, table: Tensor, outputs: int, is_mean: bool) -> Pooled:
        count, rows, (height, width) = _count(matrix), _rows(matrix), table.shape
        factors = width // outputs
        self.require_agreement(cases.pooling, table.device, outputs, factors)
        shapes = (rows, outputs), (rows, width), (rows,)
        pooled = Pooled(*map(table.new_empty, shapes))
        tile = _row_tile(1 << (factors - 1).bit_length())
        sizes = int(is_mean), count, rows, height, width, factors, *tile
        grid = math.ceil(rows / tile[0]), outputs
        _run(products.pool_pairs, grid, *_parts(matrix), table, *pooled, *sizes, warps=_ROW_WARPS)
        return pooled

    def pooled_gradient(
        self, matrix: Csr, table: Tensor, pooled: Pooled, upstream: Tensor
    ) -> Product:
        count, rows, (height, width) = _count(matrix), _rows(matrix), table.shape
        offsets, columns, values = _parts(matrix)
        new_offsets, terms = offsets[:1], table.new_empty(count, width)
        if count:
            new_offsets, (chunk, block) = offsets.new_empty(count + 1), _tile(width)
            tensors = table, pooled.sums, pooled.scales, upstream.contiguous(), new_offsets, terms
            sizes = count, rows, height, width, width // upstream.shape[1], chunk, block
            grid = math.ceil((count + 1) / chunk), math.ceil(width / block)
            _run(products.pooled_gradient, grid, offsets, columns, values, *tensors, *sizes)
        return Product(Csr(new_offsets, columns, values, height), terms)

    def has_logistic_loss(
        self, logits: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> bool:
        is_plain = positive_weights is None and reduction == "sum"
        return is_plain and logits.shape[1] == 1 and 0 < len(logits) <= _MOST_LOGITS

    def logistic_loss(
        self, logits: Tensor, targets: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor]:
        self.require_agreement(cases.logistic_loss, logits.device, targets.dtype)
        loss, slopes = logits.new_empty(()), torch.empty_like(logits)
        tensors = logits, targets.contiguous(), loss, slopes
        _run(losses.logistic_loss, (1,), *tensors, len(logits), 1024, warps=8)
        return loss, slopes

    def compact(self, matrix: Csr) -> tuple[Tensor, Csr]:
        keys, order = matrix.columns.sort()
        rows, ranks = _rank(keys, matrix.width)
        return rows, matrix.with_columns(ranks.scatter(0, order, ranks), len(rows))

    def multiply_out(self, gradient: Product) -> Rows:
        runs = self._sort(gradient)
        rows, ranks = _rank(runs.keys, gradient.matrix.width)
        out = runs.dense.new_zeros(len(rows), runs.dense.shape[1])
        return Rows(rows, _store(runs._replace(keys=ranks.int()), out), is_distinct=False)

    def multiply_out_whole(self, gradient: Product) -> Tensor:
        matrix, upstream = gradient
        return _store(self._sort(gradient), upstream.new_zeros(matrix.width, upstream.shape[1]))

    def update(
        self, rule: Rule, gradient: RowGradient, weight: Tensor, state: Sequence[Tensor]
    ) -> None:
        if isinstance(gradient, Rows):
            gradient = gradient.as_product(len(weight))
        runs = self._sort(gradient)
        count, (rows, width) = runs.keys.numel(), runs.dense.shape
        arguments = *runs, _with_state(weight, state), *_encode(rule, weight)
        _launch(update.update_rows, count, width, *arguments, count, rows, weight.shape[0])
        torch.autograd.graph.increment_version(weight)

    def update_dense(
        self, rule: Rule, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]]
    ) -> None:
        groups, device = list(zip(grads, weights, *state, strict=True)), weights[0].device
        if not all(self.supports(group, rule) for group in groups):
            rule.apply(weights, grads, state)
            return
        self.require_agreement(cases.dense_updates, device)
        for first in range(0, len(groups), _SLOTS):
            own = groups[first : first + _SLOTS]
            slots = [(grad, *_with_state(weight, rest)) for grad, weight, *rest in own]
            sizes = [slot[0].numel() for slot in slots]
            programs = sum(math.ceil(size / _FLAT_CHUNK) for size in sizes)
            spare = _SLOTS - len(slots)
            on_device = self._constant(np.array(sizes + [0] * spare, np.int64), device)
            tensors = sum(slots + slots[:1] * spare, ())
            arguments = on_device, tensors, *_encode(rule, weights[0]), _SLOTS, _FLAT_CHUNK
            _run(update.update_dense, (programs,), *arguments)
        torch.autograd.graph.increment_version(weights)

    def _sort(self, gradient: Product) -> _Runs:
        """Sort a gradient's terms by the table's row, and then by the batch's row."""
        (offsets, columns, values), upstream = _parts(gradient.matrix), gradient.upstream
        count, (rows, width) = columns.numel(), upstream.shape
        self.require_agreement(cases.gradients, upstream.device, width)
        keys, order = columns.sort(stable=True)
        sources, factors = torch.empty_like(keys), torch.empty_like(values)
        tails = upstream.new_empty(math.ceil(count / _tile(width)[0]), width)
        tensors = offsets, keys, order, values, upstream, sources, factors, tails
        _launch(sums.start_gradient, count, width, *tensors, count, rows)
        return _Runs(keys, sources, factors, upstream, tails)


@functools.cache
def _check_once(case: cases.Case, device: torch.device, sizes: Any, device_name: str) -> None:
    """Check once per GPU. The name is in the key, as an index can mean another GPU later on."""
    cases.require_agreement(TritonBackend(is_checked=False), case, device, sizes)


def _count(matrix: Csr) -> int:
    return matrix.columns.numel()


def _rows(matrix: Csr) -> int:
    return matrix.offsets.numel() - 1


def _parts(matrix: Csr) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrix's tensors in the one form for which the kernels are compiled."""
    offsets, columns, values, _ = matrix
    return offsets.int().contiguous(), columns.int().contiguous(), values.contiguous()


def _rank(keys: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Return the distinct values of sorted `keys`, padded, and each key's position among them."""
    keys = keys.long()
    if not len(keys):
        return keys, keys
    ranks = F.pad((keys[1:] != keys[:-1]).cumsum(0), (1, 0))
    padding = keys[-1].expand(min(len(keys), height))
    return padding.scatter(0, ranks, keys), ranks


def _store(runs: _Runs, out: Tensor) -> Tensor:
    count, (height, width) = len(runs.keys), out.shape
    _launch(sums.store_sums, count, width, *runs, out, count, len(runs.dense), height)
    return out


def _with_state(weight: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (weight, *state, weight, weight)[:3]  # The weight stands in for state that is absent.


def _encode(rule: Rule, stand_in: Tensor) -> tuple[Any, ...]:
    stored = (stand_in, 0) if rule.on_device is None else (rule.on_device, 1)
    return update.RULES[str(rule.kernel)], tuple(map(float, rule.numbers())), *stored


def _row_tile(block: int) -> tuple[int, int, int]:
    """Return how many rows, entries of each, and columns a program of `products` takes at once."""
    entries = min(max(_ROW_TILE // (_ROWS * block), 1), 32)
    return _ROWS, entries, block


def _tile(width: int) -> tuple[int, int]:
    """Return how many entries and how many columns one Triton program handles."""
    if width == 1:
        return 256, 1
    return (64, 8) if width <= 16 else (16, 32)  # A larger tile spills registers.


def _launch(kernel: Any, entries: int, width: int, *arguments: Any) -> None:
    chunk, block = _tile(width)
    grid = math.ceil(entries / chunk), math.ceil(width / block)
    # With one warp: across several, `tl.gather` on so small a tile fails to compile.
    _run(kernel, grid, *arguments, width, chunk, block)


def _launch_flat(kernel: Any, entries: int, *arguments: Any) -> None:
    _run(kernel, (math.ceil(entries / _FLAT_CHUNK),), *arguments, _FLAT_CHUNK)


def _run(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 1) -> None:
    if not all(grid):
        return
    # Triton takes the thread's current GPU, and that GPU's current stream.
    with torch.accelerator.device_index(arguments[0].device.index):
        kernel[grid](*arguments, num_warps=warps)
