"""Plain torch loops, for the trainer to agree with."""

import torch


def with_average(model, steps, decay):
    """Run the `steps`, a generator, and leave the dense moving average in the model."""
    averages = [parameter.detach().clone() for parameter in model.parameters()]
    for _ in steps:
        for average, parameter in zip(averages, model.parameters(), strict=True):
            average.mul_(decay).add_(parameter.detach(), alpha=1 - decay)
    with torch.no_grad():
        for average, parameter in zip(averages, model.parameters(), strict=True):
            parameter.copy_(average)
