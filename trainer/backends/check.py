"""Quick comparisons of a back end with torch's, on the device where it is about to train.

A case yields named results for some sizes, which are those that a kernel is compiled for.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.backends.base import Backend, Product, Rule, StoredRows
from trainer.backends.reference import TorchBackend
from trainer.backends.rules import AdagradRule, AdamRule, MomentumRule, PlainRule
from trainer.errors import TrainingError
from trainer.placement.layouts import Csr

Results = Iterator[tuple[str, Tensor]]
Case = Callable[..., Results]
_REPAIR = "Set trainer.backend=torch, and please report this with the output of scripts/check_gpus."
_REFERENCE = TorchBackend()
_RULES = [
    kind(lr=0.1, weight_decay=0.01, eps=1e-3, beta=0.8, beta2=0.9)
    for kind in (AdagradRule, AdamRule, MomentumRule, PlainRule)
]


def require_agreement(backend: Backend, case: Case, device: torch.device, sizes: Any) -> None:
    def results(of: Backend) -> dict[str, Tensor]:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return {name: each.cpu() for name, each in case(of, _Inputs(device), *sizes)}

    expected = results(_REFERENCE)
    try:
        actual = results(backend)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # From the compiler, the C toolchain or the driver.
        raise TrainingError(
            f"the {backend.name} kernels cannot run on {device} "
            f"({type(error).__name__}: {error}). {_REPAIR}"
        ) from error
    for name, tensor in expected.items():
        if not torch.allclose(actual[name], tensor, rtol=1e-4, atol=1e-4):
            raise TrainingError(
                f"the {backend.name} kernels differ from torch's on {device}, in {name}. {_REPAIR}"
            )


class _Inputs:
    """Makes the same inputs for each back end, and leaves the run's generators as they are."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.random = device, np.random.default_rng(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.random.random(shape, np.float32)).to(self.device)

    def stored(self, lengths: list[int]) -> StoredRows:
        """Make rows that each hold the first columns, as many as their length."""
        columns = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        entries = torch.from_numpy(columns).to(self.device), self.floats(len(columns))
        return StoredRows(np.cumsum([0, *lengths]), *entries, max(lengths) + 1)

    def matrix(self, lengths: list[int]) -> Csr:
        return _REFERENCE.gather_rows(self.stored(lengths), np.arange(len(lengths)))


_LENGTHS = [0, 2, 40, 0, *[1] * 14, 0]


def _joined(matrix: Csr) -> Tensor:
    return torch.cat([part.float() for part in matrix[:3]])


def batches(backend: Backend, inputs: _Inputs) -> Results:
    stored = inputs.stored([300, 0, 1, 2])
    yield "a batch", _joined(backend.gather_rows(stored, np.array([1, 3, 0, 1, 2, 2, 1])))


def products(backend: Backend, inputs: _Inputs, width: int) -> Results:
    matrix = inputs.matrix(_LENGTHS)
    table, bias = inputs.floats(matrix.width, width), inputs.floats(width)
    yield f"the product at width {width}", backend.multiply(matrix, table, bias)


def gradients(backend: Backend, inputs: _Inputs, width: int) -> Results:
    # Column 0 is in more rows than one program takes.
    matrix = inputs.matrix([0, 5, *[1] * (300 if width == 1 else 70), 0])
    gradient = Product(matrix, inputs.floats(len(matrix.offsets) - 1, width))
    yield f"the gradient at width {width}", backend.multiply_out_whole(gradient)
    for rule in _RULES:
        tensors = _weight_and_state(inputs, rule, matrix.width, width)
        backend.update(rule, gradient, tensors[0], tensors[1:])
        yield f"the {rule.kernel} update at width {width}", torch.stack(tensors)


def dense_updates(backend: Backend, inputs: _Inputs) -> Results:
    for rule in _RULES:
        members = [_weight_and_state(inputs, rule, size) for size in (260, 1)]
        weights, *state = map(list, zip(*members, strict=True))
        backend.update_dense(rule, weights, [inputs.floats(len(each)) for each in weights], state)
        yield f"the dense {rule.kernel} update", torch.cat([torch.cat(each) for each in members])


def _weight_and_state(inputs: _Inputs, rule: Rule, *shape: int) -> list[Tensor]:
    return [inputs.floats(*shape) for _ in range(1 + len(rule.state))]


def fields(backend: Backend, inputs: _Inputs) -> Results:
    yield "the fields", _joined(backend.split_fields(inputs.matrix(_LENGTHS), np.array([1, 1, 7])))


def pairs(backend: Backend, inputs: _Inputs, width: int) -> Results:
    vectors, other = inputs.floats(3, 4, width), inputs.floats(3, 4, width)
    for is_total in (False, True):
        summed = backend.sum_pairs(vectors, 0.5, is_total)
        gradient = backend.add_pair_gradient(vectors, 0.5, inputs.floats(*summed.shape), other)
        yield (
            f"the pairs of {list(summed.shape)}",
            torch.cat([summed.flatten(), gradient.flatten()]),
        )


def pooling(backend: Backend, inputs: _Inputs, outputs: int, factors: int) -> Results:
    matrix = inputs.matrix([0, 2, 35, 1])
    table, upstream = inputs.floats(matrix.width, outputs * factors), inputs.floats(4, outputs)
    if backend.pools_pairs(factors):
        pooled = backend.pool_pairs(matrix, table, outputs, is_mean=True)
        factored = backend.pooled_gradient(matrix, table, pooled, upstream)
        result, gradient = pooled.pairs, _REFERENCE.multiply_out_whole(factored)
    else:
        x = matrix.as_layout("dense")
        terms = x[:, :, None, None] * table.view(-1, outputs, factors)
        others = terms.sum(1, keepdim=True) - terms
        features = x.square().sum(1, keepdim=True)
        scales = 1 / (features * (features - 1) / 2).clamp(min=1)
        result = (terms * others).sum((1, 3)) / 2 * scales
        slopes = x[:, :, None] * (upstream * scales)[:, None]
        gradient = (slopes[..., None] * others).sum(0).flatten(1)
    yield f"the pairs of {factors} factors", result
    yield f"the gradient of {factors} factors", gradient


def logistic_loss(backend: Backend, inputs: _Inputs, dtype: torch.dtype) -> Results:
    logits, targets = 20 * inputs.floats(1100, 1) - 10, inputs.floats(1100, 1).round()
    if backend.has_logistic_loss(logits, None, "sum"):
        loss, slopes = backend.logistic_loss(logits, targets.to(dtype), None, "sum")
    else:
        loss = (torch.nn.functional.softplus(logits) - targets * logits).sum()
        slopes = logits.sigmoid() - targets
    yield "the loss", loss
    yield "the loss's gradient", slopes
