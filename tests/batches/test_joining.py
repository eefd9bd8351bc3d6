"""What a task returns is joined to what one call on all the rows would return."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from trainer import Task, Trainer


def boxes(rows):
    return [torch.full((row + 1, 4), float(row)) for row in rows.tolist()]


OUTPUTS = {
    "a masked pair": lambda rows: (rows[rows % 2 == 0], -rows[rows % 2 == 0]),
    "a masked list": lambda rows: [rows[rows % 2 == 0] / 2, rows[rows % 2 == 0]],
    "a pair": lambda rows: (rows, -rows),
    "boxes": boxes,
    "targets as zip gives them": lambda rows: tuple({"boxes": each} for each in boxes(rows)),
    "numbers": lambda rows: rows.tolist(),
    "two lists": lambda rows: (rows.tolist(), (-rows).tolist()),
}


class Giving(Task):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def predict(self, model, batch):
        return self.output(batch)


class Chunking(Giving):
    def split_batch(self, batch, parts):
        return batch.chunk(parts)


def predict(task, loader, device_ids):
    return Trainer(nn.Linear(1, 1), task, device_ids=device_ids).predict(loader)


@pytest.mark.parametrize("kind", [Giving, Chunking])
@pytest.mark.parametrize("name", OUTPUTS)
def test_whatever_the_sizes_of_batches_and_shards(sim, caplog, name, kind):
    expected = OUTPUTS[name](torch.arange(12))
    for device_ids, batch_size in ([], 2), ([], 5), ([1, 0], 4), ([1, 0], 6), ([1, 0], 7):
        actual = predict(kind(OUTPUTS[name]), DataLoader(range(12), batch_size), device_ids)
        assert_close(actual, expected)
    assert not caplog.text


@pytest.mark.parametrize(
    ("output", "loader", "reading"),
    [
        (lambda rows: [rows, -rows], DataLoader(range(4), 2), "fields"),
        (lambda rows: [*rows[:, None]], DataLoader(range(4), 2), "an item for each row"),
        (lambda rows: [row[:1] for row in rows], [[torch.ones(3), torch.ones(3)]] * 2, "fields"),
    ],
)
def test_a_guess_is_said(caplog, output, loader, reading):
    predict(Giving(output), loader, [])
    assert caplog.text.count(f"It is joined as {reading}.") == 1
