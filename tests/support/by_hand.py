"""Plain torch loops, for the trainer to agree with."""

import torch


def decay_at(step, decay):
    return min(decay, (1 - 1 / step) ** 10)


def with_average(model, steps, decay):
    """Run the `steps`, a generator, and leave the dense moving average in the model."""
    averages = [parameter.detach().clone() for parameter in model.parameters()]
    for step, _ in enumerate(steps, start=1):
        kept = decay_at(step, decay)
        for average, parameter in zip(averages, model.parameters(), strict=True):
            average.mul_(kept).add_(parameter.detach(), alpha=1 - kept)
    with torch.no_grad():
        for average, parameter in zip(averages, model.parameters(), strict=True):
            parameter.copy_(average)
