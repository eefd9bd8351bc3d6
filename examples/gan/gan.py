"""A small GAN that learns to draw points on a ring of radius 2."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from trainer import StepOutput, Task

NOISE = 4


def ring(rows=20_000):
    """Each row brings its own noise, so the result is the same on any number of devices."""
    generator = torch.Generator().manual_seed(0)
    angles = 2 * math.pi * torch.rand(rows, generator=generator)
    points = 2 * torch.stack([angles.cos(), angles.sin()], dim=1)
    points += 0.05 * torch.randn(rows, 2, generator=generator)
    return torch.utils.data.TensorDataset(points, torch.randn(rows, NOISE, generator=generator))


def mlp(inputs, width, outputs):
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class GAN(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.generator = mlp(NOISE, width, 2)
        self.discriminator = mlp(2, width, 1)

    def forward(self, noise):
        return self.generator(noise)


class Adversarial(Task):
    """Each optimizer calls the method with its name. Meanwhile the other's weights are frozen."""

    def discriminator_step(self, model, batch):
        real, noise = batch
        fake = model.generator(noise)
        losses = F.softplus(-model.discriminator(real)) + F.softplus(model.discriminator(fake))
        return StepOutput(losses.sum(), len(real))

    def generator_step(self, model, batch):
        _, noise = batch
        losses = F.softplus(-model.discriminator(model.generator(noise)))
        return StepOutput(losses.sum(), len(noise))
