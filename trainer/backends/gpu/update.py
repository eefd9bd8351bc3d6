"""The Triton kernels that apply an optimizer's rule. A rule touches only the state that it has."""

import triton
import triton.language as tl

from trainer.backends.gpu.sums import Tensor, kernel, own_entries, sum_runs

RULES = {"plain": 0, "momentum": 1, "adagrad": 2, "adam": 3}
_MOMENTUM = tl.constexpr(RULES["momentum"])
_ADAGRAD = tl.constexpr(RULES["adagrad"])
_ADAM = tl.constexpr(RULES["adam"])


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
    upstream: Tensor,
    tails: Tensor,
    tensors: tl.tuple,
    rule: Tensor,
    numbers: tl.tuple,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum each row's gradient and apply it, without writing it out."""
    grad, places, mask = sum_runs(
        keys, sources, factors, upstream, tails, count, rows, height, width, CHUNK, BLOCK
    )
    _apply(grad, places, mask, tensors, rule, numbers)


@kernel
def update_dense(
    grads: Tensor,
    tensors: tl.tuple,
    rule: Tensor,
    numbers: tl.tuple,
    count: Tensor,
    CHUNK: tl.constexpr,
) -> None:
    places = own_entries(CHUNK)
    mask = places < count
    _apply(tl.load(grads + places, mask, other=0.0), places, mask, tensors, rule, numbers)
