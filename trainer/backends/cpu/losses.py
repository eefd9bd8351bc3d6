"""The bundled tasks' losses and their gradients, for the CPU's kernels."""

import functools
import math
from typing import Any

import numpy as np

from trainer.backends.cpu.kernels import Array
from trainer.utils.jit import inlined, kernel

LOGISTIC, SOFTMAX, SQUARED = range(3)
KINDS = {"logistic": LOGISTIC, "softmax": SOFTMAX, "squared": SQUARED}
LossArrays = tuple[int, Array, Array, Array]  # As `Loss`, with ones for weights that are absent.
_f32, _u64 = np.float32, np.uint64
_UNDERFLOW = _f32(87)  # Beyond it, exp(-x) is no normal float32.
_LOG_2_HIGH = _f32(0.693359375)  # It has so few bits that its multiples are exact.
_LOG_2_LOW = _f32(math.log(2) - 0.693359375)


@inlined
def loss_and_gradient(loss: LossArrays, row: int, outputs: Array, scale: float) -> float:
    """The row's loss. Its `outputs` are replaced by the gradient of `scale` times that."""
    kind, targets, row_weights, positive_weights = loss
    scale = _f32(scale) * row_weights[row]
    if kind == SOFTMAX:
        total = _softmax(outputs, int(targets[row, 0]), scale)
    elif kind == LOGISTIC:
        total = _logistic(outputs, targets[row], positive_weights, scale)
    else:
        total = _squared(outputs, targets[row], scale)
    return row_weights[row] * total


@inlined
def _softmax(outputs: Array, label: int, scale: float) -> float:
    highest, norm = outputs[0], _f32(0)
    for j in range(len(outputs)):
        highest = max(highest, outputs[j])
    shortfall = highest - outputs[label]
    for j in range(len(outputs)):
        outputs[j] = math.exp(outputs[j] - highest)
        norm += outputs[j]
    for j in range(len(outputs)):
        outputs[j] = scale * (outputs[j] / norm - _f32(j == label))
    return shortfall + math.log(np.float64(norm))


@inlined
def _logistic(outputs: Array, targets: Array, positive_weights: Array, scale: float) -> float:
    total = 0.0
    for j in range(len(outputs)):
        yes, no = positive_weights[j] * targets[j], _f32(1) - targets[j]
        term, slope = _logistic_term(outputs[j], yes, no)
        total += term
        outputs[j] = scale * slope
    return total


@inlined
def _squared(outputs: Array, targets: Array, scale: float) -> float:
    total = 0.0
    for j in range(len(outputs)):
        error = outputs[j] - targets[j]
        total += error * error
        outputs[j] = scale * _f32(2) * error
    return total


@functools.partial(kernel, fastmath={"contract"})
def logistic_terms(
    first: int,
    last: int,
    logits: Array,
    targets: Array,
    positive_weights: Array,
    terms: Array,
    slopes: Array,
) -> None:
    """Write each logit's loss and its derivative, for rows `first` to `last`."""
    for row in range(first, last):
        for j in range(logits.shape[1]):
            logit, target = logits[_u64(row), j], targets[_u64(row), j]
            term, slope = _logistic_term(logit, positive_weights[j] * target, _f32(1) - target)
            terms[_u64(row), j], slopes[_u64(row), j] = term, slope


@inlined
def _logistic_term(logit: float, yes: float, no: float) -> tuple[float, float]:
    """Return the loss of a logit whose two answers have those weights, and its derivative."""
    odds = _exp_of_minus(abs(logit))  # Of the less likely side, so that it cannot overflow.
    likely = _f32(1) / (_f32(1) + odds)
    chance, against = (likely, odds * likely) if logit >= 0 else (odds * likely, likely)
    wrong_side = no * logit if logit >= 0 else -yes * logit
    return wrong_side + (yes + no) * _log1p(odds), no * chance - yes * against


# The C library's functions are called for one number at a time, while these series are vectorised.


@inlined
def _exp_of_minus(x: Any) -> Any:
    halvings = np.int32((x if x < _UNDERFLOW else _UNDERFLOW) * _f32(1 / math.log(2)) + _f32(0.5))
    rest = _f32(halvings) * _LOG_2_HIGH - x + _f32(halvings) * _LOG_2_LOW
    series = _f32(1 / 720) + rest * _f32(1 / 5040)
    series = _f32(1 / 24) + rest * (_f32(1 / 120) + rest * series)
    series = _f32(1) + rest * (
        _f32(1) + rest * (_f32(1 / 2) + rest * (_f32(1 / 6) + rest * series))
    )
    power = np.int32(127 - halvings << 23).view(np.float32)
    return _f32(0) if x >= _UNDERFLOW else series * power


@inlined
def _log1p(x: Any) -> Any:
    """Return `log(1 + x)` for `x` up to 1, as twice an inverse hyperbolic tangent."""
    ratio = x / (_f32(2) + x)
    square = ratio * ratio
    series = _f32(1 / 9) + square * (_f32(1 / 11) + square * _f32(1 / 13))
    series = _f32(1 / 3) + square * (_f32(1 / 5) + square * (_f32(1 / 7) + square * series))
    return _f32(2) * ratio * (_f32(1) + square * series)
