"""The CPU back end, which passes float32 tensors to numba kernels as zero-copy NumPy arrays."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import final

import numpy as np
import torch
from torch import Tensor

from trainer.backends.base import (
    Backend,
    Dealt,
    Loss,
    Plan,
    Product,
    RowGradient,
    Rows,
    Rule,
    StoredRows,
)
from trainer.backends.cpu.threads import (
    ENTRY_COST,
    TORCH_GRAIN,
    column_blocks,
    over_blocks,
    over_rows,
    run_tasks,
    threads_for,
)
from trainer.errors import DataError
from trainer.placement.layouts import Csr

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # CSR offsets, columns and values.
Factors = tuple[np.ndarray, Arrays | None, np.ndarray]
# Beyond this many multiply-adds in a step, Python's overhead is small and threads gain more.
_MOST_COMPILED_WORK = 4_000_000
_MOST_SWEPT = 8  # Features for each of a batch's entries, up to which a step sweeps them all.
_LOSS_COST = 64  # The cost of one output's loss, in multiply-adds.


@final
class NumbaBackend(Backend):
    name = "numba"

    def supports(self, tensors: Sequence[Tensor], rule: Rule | None) -> bool:
        for tensor in tensors:
            if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()):
                return False
        return rule is None or rule.kernel in load("update").RULES

    def gather_rows(self, stored: StoredRows, rows: np.ndarray) -> Csr:
        entries = stored.columns.numpy(), stored.values.numpy()
        return Csr.from_arrays(
            load("kernels").gather_rows(stored.offsets, *entries, rows), stored.width
        )

    def check(self, matrix: Csr) -> None:
        offsets = np.ascontiguousarray(matrix.offsets.numpy())
        columns = np.ascontiguousarray(matrix.columns.numpy())
        has_all_values = matrix.values.shape == columns.shape
        if not (has_all_values and load("kernels").is_valid(offsets, columns, matrix.width)):
            raise DataError(
                f"the sparse batch has a column outside 0..{matrix.width - 1}, or row offsets that "
                "do not fit its entries; build it with check_invariants=True to see which"
            )

    def multiply(self, matrix: Csr, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        addend = None if bias is None else copied(bias)
        return torch.from_numpy(_multiply(_arrays(matrix), as_array(dense), addend))

    def sum_rows(self, matrix: Tensor) -> Tensor:
        return torch.from_numpy(load("dense").sum_rows(as_array(matrix)))

    def split_fields(self, matrix: Csr, starts: np.ndarray) -> Csr:
        self.check(matrix)
        offsets, columns = _int32(matrix.offsets), _int32(matrix.columns)
        offsets, is_sorted = load("kernels").split_fields(offsets, columns, starts)
        if not is_sorted:
            return super().split_fields(matrix, starts)
        return matrix._replace(offsets=torch.from_numpy(offsets), columns=torch.from_numpy(columns))

    def sum_pairs(self, vectors: Tensor, scale: float, is_total: bool) -> Tensor:
        rows, fields, width = vectors.shape
        out = np.empty((rows, width), np.float32)
        over_blocks(
            load("dense").sum_pairs, rows, rows * fields, width, as_array(vectors), scale, out
        )
        return torch.from_numpy(out).sum(1, keepdim=True) if is_total else torch.from_numpy(out)

    def add_pair_gradient(
        self, vectors: Tensor, scale: float, upstream: Tensor, other: Tensor
    ) -> Tensor:
        rows, fields, width = vectors.shape
        out = np.empty(vectors.shape, np.float32)
        arrays = (
            as_array(vectors),
            scale,
            _floats(upstream.expand(rows, width)),
            _floats(other),
            out,
        )
        over_blocks(load("dense").add_pair_gradient, rows, rows * fields, width, *arrays)
        return torch.from_numpy(out)

    def has_logistic_loss(
        self, logits: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> bool:
        return logits.numel() > TORCH_GRAIN and reduction in ("sum", "none")

    def logistic_loss(
        self, logits: Tensor, targets: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor]:
        terms, slopes = np.empty(logits.shape, np.float32), np.empty(logits.shape, np.float32)
        weights = _floats_or_ones(positive_weights, logits.shape[1])
        arrays = as_array(logits), _floats(targets), weights, terms, slopes
        over_rows(load("losses").logistic_terms, len(terms), _LOSS_COST * terms.size, *arrays)
        loss = terms if reduction == "none" else np.asarray(terms.sum())
        return torch.from_numpy(loss), torch.from_numpy(slopes)

    def compact(self, matrix: Csr) -> tuple[Tensor, Csr]:
        distinct, positions = load("kernels").rank_columns(_int32(matrix.columns), matrix.width)
        narrow = matrix.with_columns(torch.from_numpy(positions), len(distinct))
        return torch.from_numpy(distinct), narrow

    def deal(self, matrix: Csr, ranks: int) -> Dealt:
        return Dealt(*map(torch.from_numpy, load("kernels").deal(*_arrays(matrix), ranks)))

    def multiply_out(self, gradient: Product) -> Rows:
        rows, transposed, upstream = _transpose(
            _arrays(gradient.matrix), as_array(gradient.upstream), gradient.matrix.width
        )
        values = upstream if transposed is None else _multiply(transposed, upstream)
        return Rows(torch.from_numpy(rows), torch.from_numpy(values))

    def multiply_out_whole(self, gradient: Product) -> Tensor:
        kernels, upstream = load("kernels"), as_array(gradient.upstream)
        matrix = *_arrays(gradient.matrix), gradient.matrix.width
        if upstream.shape[1] == 1:
            return torch.from_numpy(kernels.sum_columns(*matrix, upstream.ravel())[:, None])
        return torch.from_numpy(_multiply(kernels.transpose(*matrix), upstream))

    def update(
        self, rule: Rule, gradient: RowGradient, weight: Tensor, state: Sequence[Tensor]
    ) -> None:
        plan = _encode(Plan([rule], [weight, *state]))
        if isinstance(gradient, Product):
            _update_in_parts(_arrays(gradient.matrix), as_array(gradient.upstream), plan)
        else:
            gradient = self.without_repeats(gradient, len(weight))
            rows, values = np.ascontiguousarray(gradient.rows.numpy()), _matrix(gradient.values)
            # These rows may be a user's, from any sparse gradient.
            if not load("kernels").are_within(rows, len(weight)):
                raise DataError(f"a sparse gradient names a row outside 0..{len(weight) - 1}")
            arguments = rows, *_identity(len(rows)), values, *plan
            over_blocks(
                load("update").update, len(rows), 2 * len(rows), values.shape[1], *arguments
            )
        torch.autograd.graph.increment_version(weight)

    def update_dense(
        self, rule: Rule, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]]
    ) -> None:
        """Update each large tensor in one pass. For small ones torch's operators are quicker."""
        small = []
        for group in zip(weights, grads, *state, strict=True):
            if group[0].numel() > TORCH_GRAIN and self.supports(group, rule):
                _update_whole(rule, *group)
            else:
                small.append(group)
        if small:
            weights, grads, *state = map(list, zip(*small, strict=True))
            rule.apply(weights, grads, state)

    def compiles_steps(self, rows: int, entries: float, outputs: int) -> bool:
        work = (entries + _LOSS_COST * rows) * outputs
        return outputs == 1 or work <= _MOST_COMPILED_WORK

    def train_linear(
        self,
        stored: StoredRows,
        rows: np.ndarray,
        batch_size: int,
        loss: Loss,
        weight: Plan,
        bias: Plan | None,
    ) -> list[float]:
        outputs = weight.tensors[0].shape[1]
        if bias is None:  # Use a bias of zeros, with a learning rate of zero.
            still = [dataclasses.replace(rule, lr=0.0, eps=1.0) for rule in weight.rules]
            bias = Plan(still, [tensor.new_zeros(outputs) for tensor in weight.tensors])
        entries = batch_size * len(stored.columns) / (len(stored.offsets) - 1)
        is_swept = stored.width <= _MOST_SWEPT * entries
        kind = "steps" if outputs > 1 else "swept_steps" if is_swept else "narrow_steps"
        loss_sums = load(kind).train(
            (stored.offsets, stored.columns.numpy(), stored.values.numpy()),
            rows,
            batch_size,
            (
                load("losses").KINDS[loss.kind],
                _floats(loss.targets),
                _floats_or_ones(loss.row_weights, len(rows)),
                _floats_or_ones(loss.positive_weights, outputs),
            ),
            _encode(weight),
            _encode(bias),
        )
        torch.autograd.graph.increment_version([weight.tensors[0], bias.tensors[0]])
        return loss_sums.tolist()


@functools.cache
def load(name: str) -> ModuleType:
    """Import a module of kernels when it is first needed, as numba takes a third of a second."""
    return importlib.import_module(f"{__package__}.{name}")


def _multiply(matrix: Arrays, dense: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    rows, width = len(matrix[0]) - 1, dense.shape[1]
    bias = np.zeros(width, np.float32) if bias is None else bias
    out = np.empty((rows, width), np.float32)
    over_blocks(load("kernels").multiply, rows, len(matrix[1]), width, *matrix, dense, bias, out)
    return out


def _transpose(matrix: Arrays, upstream: np.ndarray, height: int) -> Factors:
    """Return the table's rows in use, and two factors of their gradient. None is the identity."""
    kernels, (offsets, columns, values) = load("kernels"), matrix
    rows, positions = kernels.rank_columns(columns, height)
    narrow = offsets, positions, values, len(rows)
    if upstream.shape[1] == 1:  # Adding up single floats is cheaper than transposing.
        return rows, None, kernels.sum_columns(*narrow, upstream.ravel())[:, None]
    return rows, kernels.transpose(*narrow), upstream


def _update_in_parts(matrix: Arrays, upstream: np.ndarray, plan: tuple[np.ndarray, Arrays]) -> None:
    """Have each thread pick its own part of the table's rows, and sort, sum and update those."""
    height, width = plan[1][0].shape
    parts = threads_for(len(matrix[1]) * (width + ENTRY_COST) // 2)

    def run(part: int) -> None:
        own = matrix if parts == 1 else load("kernels").select_part(*matrix, part, parts)
        rows, transposed, terms = _transpose(own, upstream, height)
        arguments = rows, *(transposed or _identity(len(rows))), terms, *plan
        for column, lanes in column_blocks(width):
            load("update").update(0, len(rows), column, lanes, *arguments)

    run_tasks(run, parts, parts)


def _update_whole(rule: Rule, weight: Tensor, grad: Tensor, *state: Tensor) -> None:
    update, (settings, tensors) = load("update"), _encode(Plan([rule], [weight, *state]))
    flat = as_array(grad).ravel()
    lines = math.ceil(len(flat) / len(load("kernels").LINE))
    over_rows(update.update_dense, lines, ENTRY_COST * len(flat), flat, settings, tensors)
    torch.autograd.graph.increment_version(weight)


def _encode(plan: Plan) -> tuple[np.ndarray, Arrays]:
    tensors = [_matrix(tensor) for tensor in plan.tensors]
    tensors += tensors[:1] * (3 - len(tensors))  # Stand-ins that the rule does not touch.
    return load("update").encode(plan.rules), (tensors[0], tensors[1], tensors[2])


def _floats(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(as_array(tensor), np.float32)


def _floats_or_ones(tensor: Tensor | None, count: int) -> np.ndarray:
    return np.ones(count, np.float32) if tensor is None else _floats(tensor)


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def copied(parameter: Tensor) -> np.ndarray:
    """Copy a small dense parameter. FSDP2 could not free memory that NumPy has shared."""
    return parameter.detach().clone().numpy()


def _matrix(tensor: Tensor) -> np.ndarray:
    array = as_array(tensor)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _int32(indices: Tensor) -> np.ndarray:
    return np.ascontiguousarray(indices.numpy(), np.int32)


def _arrays(matrix: Csr) -> Arrays:
    return _int32(matrix.offsets), _int32(matrix.columns), as_array(matrix.values)


def _identity(count: int) -> Arrays:
    counting, ones = _counting_and_ones(1 << count.bit_length())
    return counting[: count + 1], counting[:count], ones[:count]


@functools.cache
def _counting_and_ones(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(size, dtype=np.int32), np.ones(size, np.float32)
