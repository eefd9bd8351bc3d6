"""The Triton kernels that apply an optimizer's rule. A rule touches only the state that it has."""

import triton
import triton.language as tl

from trainer.backends.gpu.common import Tensor, kernel
from trainer.backends.gpu.sums import sum_runs

RULES = {"plain": 0, "momentum": 1, "adagrad": 2, "adam": 3}
_MOMENTUM = tl.constexpr(RULES["momentum"])
_ADAGRAD = tl.constexpr(RULES["adagrad"])
_ADAM = tl.constexpr(RULES["adam"])


@triton.jit
def _numbers(given: tl.tuple, stored: Tensor, is_stored: Tensor) -> tl.tuple:
    """Return a rule's numbers. A CUDA graph would keep the `given` ones, so it has them stored."""
    mask = is_stored != 0
    return (
        tl.load(stored, mask, other=given[0]),
        tl.load(stored + 1, mask, other=given[1]),
        tl.load(stored + 2, mask, other=given[2]),
        tl.load(stored + 3, mask, other=given[3]),
        tl.load(stored + 4, mask, other=given[4]),
        tl.load(stored + 5, mask, other=given[5]),
        tl.load(stored + 6, mask, other=given[6]),
    )


@triton.jit
def _apply(
    grad: Tensor, places: Tensor, mask: Tensor, tensors: tl.tuple, rule: Tensor, numbers: tl.tuple
) -> None:
    weights, state, state2 = tensors
    lr, decay, eps, beta, beta2, rest, rest2 = numbers
    weight = tl.load(weights + places, mask, other=0.0)
    grad += decay * weight
    if rule == _MOMENTUM:
        grad += beta * tl.load(state + places, mask, other=0.0)
        tl.store(state + places, grad, mask)
    elif rule == _ADAGRAD:
        squares = tl.load(state + places, mask, other=1.0) + grad * grad
        tl.store(state + places, squares, mask)
        grad = tl.div_rn(grad, tl.sqrt_rn(squares) + eps)
    elif rule == _ADAM:
        mean = beta * tl.load(state + places, mask, other=0.0) + rest * grad
        squares = beta2 * tl.load(state2 + places, mask, other=1.0) + rest2 * grad * grad
        tl.store(state + places, mean, mask)
        tl.store(state2 + places, squares, mask)
        grad = tl.div_rn(mean, tl.sqrt_rn(squares) + eps)
    tl.store(weights + places, weight - lr * grad, mask)


@kernel
def update_rows(
    keys: Tensor,
    sources: Tensor,
    factors: Tensor,
    dense: Tensor,
    tails: Tensor,
    tensors: tl.tuple,
    rule: Tensor,
    numbers: tl.tuple,
    stored: Tensor,
    is_stored: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum each row's gradient and apply it, without writing it out."""
    grad, places, mask = sum_runs(
        keys, sources, factors, dense, tails, count, rows, height, width, CHUNK, BLOCK
    )
    _apply(grad, places, mask, tensors, rule, _numbers(numbers, stored, is_stored))


@kernel
def update_dense(
    sizes: Tensor,
    slots: tl.tuple,
    rule: Tensor,
    numbers: tl.tuple,
    stored: Tensor,
    is_stored: Tensor,
    SLOTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Update several whole tensors. Each slot is a gradient, a weight and two tensors of state."""
    first_program = 0
    for slot in tl.static_range(SLOTS):
        size = tl.load(sizes + slot)
        programs = ((size + CHUNK - 1) // CHUNK).to(tl.int32)
        chunk = tl.program_id(0) - first_program
        if (chunk >= 0) & (chunk < programs):
            places = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
            grad = tl.load(slots[4 * slot] + places, places < size, other=0.0)
            tensors = slots[4 * slot + 1], slots[4 * slot + 2], slots[4 * slot + 3]
            _apply(grad, places, places < size, tensors, rule, _numbers(numbers, stored, is_stored))
        first_program += programs
