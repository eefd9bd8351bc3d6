"""The CPU kernel that sums a row's gradient and applies it in one pass over the table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.backends.base import Rule
from trainer.backends.cpu import simd
from trainer.backends.cpu.kernels import AHEAD, LINE, ONE, Array, Lanes
from trainer.utils.jit import inlined, kernel

Tensors = tuple[Array, Array, Array]  # A weight and its state. A rule touches only what it has.
PlanArrays = tuple[Array, Tensors]  # As `Plan`: the settings of each step, and the tensors.

PLAIN, MOMENTUM, ADAGRAD, ADAM = range(4)
RULES = {"plain": PLAIN, "momentum": MOMENTUM, "adagrad": ADAGRAD, "adam": ADAM}
_u64 = np.uint64


def encode(rules: Sequence[Rule]) -> Array:
    """Return the kernels' `settings` array, which has a row for each rule."""
    rows = [(RULES[str(rule.kernel)], *rule.numbers()) for rule in rules]
    return np.array(rows, np.float32)


@inlined
def unpack(settings: Array, step: int) -> tuple[int, tuple[float, ...]]:
    """The rule and its numbers, in a form that stays in registers."""
    at = settings[step]
    return int(at[0]), (at[1], at[2], at[3], at[4], at[5], at[6], at[7])


@inlined
def prefetch_row(at: int, lanes: Lanes, rule: int, tensors: Tensors) -> None:
    simd.prefetch(tensors[0], at, lanes)
    if rule != PLAIN:
        simd.prefetch(tensors[1], at, lanes)
    if rule == ADAM:
        simd.prefetch(tensors[2], at, lanes)


@inlined
def update_row(
    at: int, lanes: Lanes, grad: Any, rule: int, numbers: tuple[float, ...], tensors: Tensors
) -> None:
    update_lanes(at, lanes, None, grad, rule, numbers, tensors)


@inlined
def update_lanes(
    at: int,
    lanes: Lanes,
    used: Any,
    grad: Any,
    rule: int,
    numbers: tuple[float, ...],
    tensors: Tensors,
) -> None:
    """Apply a rule to the weights from `at` on. A mask, `used`, may spare some lanes."""
    table, state, state2 = tensors
    lr, decay, eps, beta, beta2, rest, rest2 = numbers
    weight = simd.load(table, at, lanes)
    grad = grad + decay * weight
    if rule == MOMENTUM:
        grad = beta * simd.load(state, at, lanes) + grad
        _store(state, at, lanes, used, grad)
    elif rule == ADAGRAD:
        squares = simd.load(state, at, lanes) + grad * grad
        _store(state, at, lanes, used, squares)
        grad = grad / (simd.sqrt(squares) + eps)
    elif rule == ADAM:
        mean = beta * simd.load(state, at, lanes) + rest * grad
        squares = beta2 * simd.load(state2, at, lanes) + rest2 * grad * grad
        _store(state, at, lanes, used, mean)
        _store(state2, at, lanes, used, squares)
        grad = mean / (simd.sqrt(squares) + eps)
    _store(table, at, lanes, used, weight - lr * grad)


@inlined
def _store(array: Array, at: int, lanes: Lanes, used: Any, new: Any) -> None:
    if used is None:
        simd.store(array, at, new)
    else:
        simd.store(array, at, simd.blend(used, new, simd.load(array, at, lanes)))


@kernel
def update_dense(first: int, last: int, grads: Array, settings: Array, tensors: Tensors) -> None:
    """Update the flat tensors' lines `first` to `last`, of 16 weights each or what is left."""
    rule, numbers = unpack(settings, 0)
    for start in range(first * len(LINE), last * len(LINE), len(LINE)):
        if start + len(LINE) <= len(grads):
            update_row(start, LINE, simd.load(grads, start, LINE), rule, numbers, tensors)
        else:
            for at in range(start, len(grads)):
                update_row(at, ONE, simd.load(grads, at, ONE), rule, numbers, tensors)


@kernel
def update(
    first: int,
    last: int,
    column: int,
    lanes: Lanes,
    rows: Array,
    starts: Array,
    sources: Array,
    factors: Array,
    upstream: Array,
    settings: Array,
    tensors: Tensors,
) -> None:
    """Update `rows[first:last]` by the gradient `csr(starts, sources, factors) @ upstream`."""
    width = tensors[0].shape[1]
    rule, numbers = unpack(settings, 0)
    for i in range(first, last):
        prefetch_row(rows[_u64(min(i + AHEAD, last - 1))] * width + column, lanes, rule, tensors)
        grad = simd.zeros(lanes)
        for k in range(_u64(starts[_u64(i)]), _u64(starts[_u64(i + 1)])):
            grad = grad + factors[k] * simd.load(upstream, sources[k] * width + column, lanes)
        update_row(rows[_u64(i)] * width + column, lanes, grad, rule, numbers, tensors)
