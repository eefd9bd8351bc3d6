"""Which parts of the model and the task are in eval mode, and when."""

import pytest
import torch
from torch import nn

from trainer import Callback, StepOutput, Task, Trainer

BATCHES = [torch.linspace(-1, 1, 32).view(8, 4)] * 2


class Distil(Task):
    def __init__(self):
        super().__init__()
        self.teacher = nn.BatchNorm1d(4).requires_grad_(False).eval()
        self.modes = []

    def step(self, model, batch):
        if self.training:
            self.modes.append((self.teacher.training, *(part.training for part in model)))
        return StepOutput((model(batch) - self.teacher(batch)).square().sum(), len(batch))


def modes_under(act):
    class Acting(Callback):
        def on_evaluation(self, event):
            assert event.epoch > 1 or not any(part.training for part in event.model.modules())
            act(event.model)

    model, task = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval()), Distil()
    Trainer(model, task, device_ids=[], callbacks=[Acting()], max_epochs=2).fit(BATCHES, BATCHES)
    return task.modes[0], task.modes[-1]


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda model: model(BATCHES[0]), (True, False)),
        (lambda model: model.eval(), (True, False)),
        (lambda model: model.eval().train(), (True, False)),
        (lambda model: model[0].eval()(BATCHES[0]), (True, False)),
        (lambda model: (model[0](BATCHES[0]), model[0].train(model[0].training)), (True, False)),
        (lambda model: model[0].eval(), (False, False)),
        (lambda model: model[1].train(), (True, True)),
    ],
)
def test_on_evaluation_sees_eval_mode_and_only_calls_on_parts_that_it_does_not_run_last(
    act, expected
):
    assert modes_under(act) == ((False, True, False), (False, *expected))
