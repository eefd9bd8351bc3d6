"""A user's code that the released runs name. It must stay as it is, as theirs would."""

import os
import signal

import torch
from torch import nn

from trainer import Callback, DeviceMixin, SparseLinear


class PartlyFrozen(DeviceMixin):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.first = SparseLinear(in_features, 8)
        self.middle = nn.Linear(8, 8).requires_grad_(False)
        self.head = nn.Linear(8, out_features)

    def forward(self, x):
        return self.head(self.middle(self.first(x).tanh()))


class CountSteps(Callback):
    def __init__(self):
        self.count = 0

    def on_step(self, event):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class TerminateAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def points():
    x = torch.arange(57 * 4.0).view(57, 4).square().sin()
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())


def dense():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
