"""The CPU kernel that sums a row's gradient and applies it in one pass over the table."""

import numpy as np

from trainer.backends.base import Rule
from trainer.backends.cpu import simd
from trainer.backends.cpu.kernels import AHEAD, Array, Lanes, kernel

PLAIN, MOMENTUM, ADAGRAD, ADAM = range(4)
RULES = {"plain": PLAIN, "momentum": MOMENTUM, "adagrad": ADAGRAD, "adam": ADAM}
_u64 = np.uint64


def encode(rule: Rule) -> tuple[int, Array]:
    """The kernel's `rule` and `settings`."""
    betas = [rule.beta, rule.beta2, 1 - rule.beta, 1 - rule.beta2]
    settings = np.array([rule.lr, rule.weight_decay, rule.eps, *betas], np.float32)
    return RULES[str(rule.kernel)], settings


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
    rule: int,
    settings: Array,
    table: Array,
    state: Array,
    state2: Array,
) -> None:
    """Update `rows[first:last]` by the gradient `csr(starts, sources, factors) @ upstream`."""
    width = table.shape[1]
    lr, decay, eps, beta, beta2, rest, rest2 = settings
    for i in range(first, last):
        later = rows[_u64(min(i + AHEAD, last - 1))] * width + column
        simd.prefetch(table, later, lanes)
        if rule != PLAIN:
            simd.prefetch(state, later, lanes)
        if rule == ADAM:
            simd.prefetch(state2, later, lanes)

        grad = simd.zeros(lanes)
        for k in range(_u64(starts[_u64(i)]), _u64(starts[_u64(i + 1)])):
            grad = grad + factors[k] * simd.load(upstream, sources[k] * width + column, lanes)
        at = rows[_u64(i)] * width + column
        weight = simd.load(table, at, lanes)
        grad = grad + decay * weight

        if rule == MOMENTUM:
            grad = beta * simd.load(state, at, lanes) + grad
            simd.store(state, at, grad)
        elif rule == ADAGRAD:
            squares = simd.load(state, at, lanes) + grad * grad
            simd.store(state, at, squares)
            grad = grad / (simd.sqrt(squares) + eps)
        elif rule == ADAM:
            mean = beta * simd.load(state, at, lanes) + rest * grad
            squares = beta2 * simd.load(state2, at, lanes) + rest2 * grad * grad
            simd.store(state, at, mean)
            simd.store(state2, at, squares)
            grad = mean / (simd.sqrt(squares) + eps)
        simd.store(table, at, weight - lr * grad)
