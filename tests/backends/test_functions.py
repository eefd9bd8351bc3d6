"""The CPU's dense kernels under autograd, held to torch's own functions in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from trainer import models
from trainer.backends import functions
from trainer.backends.cpu import dropout
from trainer.backends.cpu.threads import TORCH_GRAIN
from trainer.tables import tables_in


def assert_like(ours, theirs, *inputs, tolerance=1e-5):
    """Compares the result, the gradients, and the gradients of those."""

    def derivatives(function, dtype):
        own = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = function(*own)
        upstream = torch.linspace(-1, 2, out.numel(), dtype=dtype).view(out.shape)
        first = torch.autograd.grad(out, own, upstream, retain_graph=True)
        (again,) = torch.autograd.grad(out.square(), own[0], upstream, create_graph=True)
        return [out, *first, *torch.autograd.grad(again.square().sum(), own[0])]

    expected = derivatives(theirs, torch.float64)
    for actual, right in zip(derivatives(ours, torch.float32), expected, strict=True):
        assert_close(actual.double(), right, atol=tolerance * right.abs().max().item(), rtol=0)


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(2100, 70, 130), (7, 3, 2), (40_000, 3, 1), (1, 2100, 2000)])
def test_a_linear_layer(shape):
    rows, inputs, outputs = shape
    tensors = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    assert_like(functions.linear, F.linear, *tensors, tolerance=1e-4)
    assert_like(lambda *given: functions.linear(*given, None), F.linear, *tensors[:2])


@pytest.mark.parametrize("shape", [(5, 3), (1500, 100)])
def test_a_layer_norm(shape):
    assert_like(
        lambda x, weight, bias: functions.layer_norm(x, weight, bias, 0.01),
        lambda x, weight, bias: F.layer_norm(x, shape[1:], weight, bias, 0.01),
        *(torch.randn(shape) + 3, torch.randn(shape[1]), torch.randn(shape[1])),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_logistic_loss(reduction):
    logits = 5 * torch.randn(TORCH_GRAIN // 30, 31)
    targets, weights = torch.rand_like(logits), torch.rand(31)
    assert functions.fuses_logistic_loss(logits, targets, weights, reduction)
    assert_like(
        lambda x: functions.logistic_loss(x, targets, weights, reduction),
        lambda x: F.binary_cross_entropy_with_logits(
            x, targets.double(), pos_weight=weights.double(), reduction=reduction
        ),
        logits,
        tolerance=1e-4,
    )


def test_the_logistic_loss_is_precise_for_any_logit_and_keeps_nan():
    logits = torch.cat(
        [torch.linspace(-80, 80, TORCH_GRAIN), torch.tensor([-1e30, 1e30, torch.nan])]
    )
    logits = logits[:, None].requires_grad_()
    losses = functions.logistic_loss(logits, torch.zeros_like(logits), None, "none")
    losses.sum().backward()
    expected = F.softplus(logits.double(), threshold=40).float(), logits.double().sigmoid().float()
    assert_close((losses, logits.grad), expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("drawn_before", [0, 1, 623, 624])
def test_dropout_draws_torchs_masks_and_leaves_its_generator_alike(drawn_before):
    def draw(function):
        torch.manual_seed(drawn_before)
        torch.rand(drawn_before)
        shapes = (1, 1), (312, 1), (40, 77), (1, 311)
        return [function(torch.ones(each), 0.3, True) for each in shapes], torch.get_rng_state()

    assert_close(draw(functions.dropout), draw(F.dropout), atol=0, rtol=0)


def test_this_torchs_dropout_is_drawn_by_the_kernel():
    assert dropout.draws_as_torch()


def test_transforms_get_torchs_own_operators():
    x, weight = torch.randn(400, 100), torch.randn(100, 100)
    gradient = torch.func.grad(lambda own: functions.linear(x, own, None).sum())(weight)
    assert_close(gradient, x.sum(0).expand(100, 100), atol=1e-4, rtol=0)


def test_a_batch_of_gradients():
    x, weight = torch.randn(400, 100, requires_grad=True), torch.randn(100, 100)
    upstream = torch.randn(2, 400, 100)
    out = functions.linear(x, weight, None)
    (gradients,) = torch.autograd.grad(out, x, upstream, is_grads_batched=True)
    assert_close(gradients, upstream @ weight, atol=1e-4, rtol=0)


def test_dense_parameters_can_still_be_freed_as_fsdp_frees_them():
    model = models.DeepFM([10, 20], 1, 8, [64])
    model(torch.rand(3000, 30).to_sparse_csr()).sum().backward()
    dense = set(model.parameters()) - set(tables_in(model))
    assert len(dense) == 6 and all(each.untyped_storage().resizable() for each in dense)
