"""A model, a task, a metric and a callback of one's own. my_conf/experiment/mine.yaml names them.

From this folder: python -m trainer --config-dir my_conf experiment=mine
"""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric

from trainer import Callback, DeviceMixin, SparseLinear, StepOutput, Task


class GatedNet(DeviceMixin, nn.Module):
    def __init__(self, in_features, out_features, width=16):  # The first two come from the data.
        super().__init__()
        self.first = SparseLinear(in_features, 2 * width)
        self.head = nn.Linear(width, out_features)

    def forward(self, x):
        hidden = F.glu(self.first(x))
        if self.training:
            hidden = hidden + 0.01 * torch.randn(hidden.shape, device=self.device)
        return self.head(hidden)


class HingeTask(Task):
    def step(self, model, batch):
        x, y = batch
        margins = model(x)[:, 0]
        losses = F.relu(1 - margins * (2 * y - 1))
        active = (losses > 0).float().mean()
        return StepOutput(losses.sum(), len(y), margins, y, scalars={"active": active})

    def predict(self, model, batch):  # Rows to predict have no targets.
        return model(batch)[:, 0]


class SignAgreement(MeanMetric):
    higher_is_better = True

    def update(self, margins, targets):
        super().update(((margins > 0) == targets.bool()).float())


class StopWhenGood(Callback):
    def __init__(self, goal):
        self.goal = goal

    def on_evaluation(self, event):
        return event.metrics["agreement"] >= self.goal
