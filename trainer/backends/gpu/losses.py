"""The Triton kernel that computes the logistic loss and its gradient in one launch."""

import triton.language as tl

from trainer.backends.gpu.common import Tensor, kernel


@kernel
def logistic_loss(
    logits: Tensor,
    targets: Tensor,
    loss: Tensor,
    slopes: Tensor,
    count: Tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Write the summed loss and each logit's derivative. One program does it all, in order."""
    total = tl.full([CHUNK], 0.0, tl.float32)
    for first in range(0, count, CHUNK):
        places = first + tl.arange(0, CHUNK)
        mask = places < count
        logit = tl.load(logits + places, mask, other=0.0)
        target = tl.load(targets + places, mask, other=0).to(tl.float32)
        # Unchecked on a GPU, a stray label must spoil the loss, and not only the model.
        target = tl.where((target >= 0) & (target <= 1), target, float("nan"))
        odds = tl.exp(-tl.abs(logit))  # Of the less likely side, so that it cannot overflow.
        softplus = tl.where(odds < 0.001, odds - odds * odds / 2, tl.log(1 + odds))
        total += tl.where(mask, tl.maximum(logit, 0.0) - target * logit + softplus, 0.0)
        tl.store(slopes + places, tl.where(logit >= 0, 1.0, odds) / (1 + odds) - target, mask)
    tl.store(loss, tl.sum(total, 0))
