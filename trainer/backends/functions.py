"""The back ends' dense kernels under autograd. Each falls back on torch's own operators."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends.choice import TORCH, backend_for
from trainer.backends.cpu.backend import as_array, copied, load
from trainer.backends.cpu.threads import TORCH_GRAIN, MklAlone

Gradients = tuple[Tensor | None, ...]
_PLAIN = Tensor, nn.Parameter
_MOST_ALONE = 4_000_000  # Multiply-adds in a layer that is too small to be cut into blocks.


def may_use_kernels(*tensors: Tensor | None) -> bool:
    """Return whether these are plain float32 tensors, and nothing traces or transforms the call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    for each in tensors:
        if each is not None and (type(each) not in _PLAIN or each.dtype != torch.float32):
            return False
    return True


def runs_in_blocks(x: Tensor, *parameters: Tensor | None) -> bool:
    """Return whether a dense layer can take these rows in the CPU's blocks."""
    if not may_use_kernels(x, *parameters) or torch.is_autocast_enabled("cpu"):
        return False
    is_matrix = x.layout == torch.strided and x.dim() == 2 and x.numel() > 0
    return is_matrix and x.is_cpu and all(each is None or each.is_cpu for each in parameters)


def _needs_torch(upstream: Tensor) -> bool:
    """Return whether this backward pass keeps a graph of its own, or takes a batch of gradients."""
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(upstream)


def _differentiable(ctx: Any, upstream: Tensor, plain: Callable[[], Tensor]) -> Gradients:
    """Compute the gradients through torch's operators."""
    given = list(zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False))
    wanted = [tensor for tensor, is_needed in given if is_needed]
    with torch.enable_grad():
        out = plain()
    found = iter(torch.autograd.grad(out, wanted, upstream, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


def _tensors(arrays: Any) -> Gradients:
    return tuple(None if each is None else torch.from_numpy(each) for each in arrays)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        addend = None if bias is None else copied(bias)
        return torch.from_numpy(load("dense").linear(as_array(x), weight.detach(), addend))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        x, weight, bias = ctx.saved_tensors
        if _needs_torch(upstream):
            return _differentiable(ctx, upstream, lambda: F.linear(x, weight, bias))
        arrays = as_array(upstream.contiguous()), as_array(x), weight.detach()
        return _tensors(load("dense").linear_gradients(*arrays, ctx.needs_input_grad))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, with the same bits on any number of the CPU's threads."""
    if not runs_in_blocks(x, weight, bias) or x.shape[1] != weight.shape[1]:
        return F.linear(x, weight, bias)
    if x.shape[0] * weight.shape[0] > TORCH_GRAIN or x.numel() * weight.shape[0] > _MOST_ALONE:
        return _Linear.apply(x, weight, bias)
    with (alone := MklAlone()):
        out = F.linear(x, weight, bias)
    if out.grad_fn is not None and torch.get_num_threads() > 1:
        out.grad_fn.register_prehook(alone.start)
        out.grad_fn.register_hook(alone.stop)
    return out


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, means, scales = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.save_for_backward(x, weight, bias)
        ctx.statistics, ctx.eps = (means.flatten(), scales.flatten()), eps
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        x, weight, bias = ctx.saved_tensors
        if _needs_torch(upstream):
            arguments = x, weight.shape, weight, bias, ctx.eps
            return _differentiable(ctx, upstream, lambda: F.layer_norm(*arguments))
        arrays = (as_array(each.contiguous()) for each in (upstream, x, *ctx.statistics))
        return *_tensors(load("dense").norm_gradients(*arrays, copied(weight))), None


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Compute `F.layer_norm` over the last dimension, likewise."""
    if runs_in_blocks(x, weight, bias):
        return _LayerNorm.apply(x, weight, bias, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Compute `F.dropout`, with the very masks that it would draw."""
    is_drawn = training and 0 < p < 1
    if is_drawn and runs_in_blocks(x) and x.is_contiguous() and load("dropout").draws_as_torch():
        noise = load("dropout").draw_noise(x.numel(), 1 - p, torch.default_generator)
        return x * noise.view(x.shape)
    return F.dropout(x, p, training)


class _Pairs(torch.autograd.Function):
    """It also passes the vectors on, so that their two gradients are added in the same pass."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, scale: float, is_total: bool) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(vectors)
        ctx.scale = scale
        return backend_for(vectors).sum_pairs(vectors, scale, is_total), vectors.flatten(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, other: Tensor) -> Gradients:
        (vectors,) = ctx.saved_tensors
        backend = TORCH if _needs_torch(upstream) else backend_for(vectors)
        other = other.reshape(vectors.shape)
        return backend.add_pair_gradient(vectors, ctx.scale, upstream, other), None, None


def sum_pairs(vectors: Tensor, scale: float, is_total: bool) -> tuple[Tensor, Tensor]:
    """Return `Backend.sum_pairs`, and each row's vectors laid end to end."""
    has_kernel = may_use_kernels(vectors)
    backend = backend_for(vectors) if has_kernel else TORCH
    if has_kernel and torch.is_grad_enabled():
        return _Pairs.apply(vectors, scale, is_total)
    return backend.sum_pairs(vectors, scale, is_total), vectors.flatten(1)


class _LogisticLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, weights: Tensor | None, reduction: str
    ) -> Tensor:
        loss, slopes = backend_for(logits).logistic_loss(logits, targets, weights, reduction)
        ctx.save_for_backward(logits, targets, weights, slopes)
        ctx.reduction = reduction
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        logits, targets, weights, slopes = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return slopes * upstream, None, None, None
        arguments = logits, targets.float(), weights, ctx.reduction
        return _differentiable(ctx, upstream, lambda: _torchs_logistic_loss(*arguments))


def _torchs_logistic_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None, reduction: str
) -> Tensor:
    return F.binary_cross_entropy_with_logits(
        logits, targets, reduction=reduction, pos_weight=weights
    )


def fuses_logistic_loss(
    logits: Tensor, targets: Tensor, positive_weights: Tensor | None, reduction: str
) -> bool:
    """Return whether a kernel takes this loss. `targets` need only have as many elements."""
    if logits.dim() != 2 or not may_use_kernels(logits, positive_weights):
        return False
    if not backend_for(logits).has_logistic_loss(logits, positive_weights, reduction):
        return False
    if type(targets) is not Tensor or targets.layout != torch.strided or targets.requires_grad:
        return False
    is_alike = targets.shape[:1] == logits.shape[:1] and targets.numel() == logits.numel()
    is_here = targets.device == logits.device
    return is_alike and is_here and targets.dtype in (torch.float32, torch.int64)


def logistic_loss(
    logits: Tensor, targets: Tensor, positive_weights: Tensor | None, reduction: str
) -> Tensor:
    """Compute the binary cross-entropy, and its gradient in the same pass if a kernel can."""
    if fuses_logistic_loss(logits, targets, positive_weights, reduction):
        return _LogisticLoss.apply(
            logits, targets.reshape(logits.shape), positive_weights, reduction
        )
    return _torchs_logistic_loss(logits, targets, positive_weights, reduction)
