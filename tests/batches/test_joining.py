"""What a task returns is joined to what one call on all the rows would return."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from trainer import Task, Trainer
from trainer.errors import DataError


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


def test_a_list_that_can_be_read_both_ways_is_refused_unless_an_earlier_batch_has_told(sim):
    task = Giving(lambda rows: [rows, -rows])
    with pytest.raises(DataError, match="fields or an item for each row"):
        predict(task, DataLoader(range(4), 2), [])
    trainer = Trainer(nn.Linear(1, 1), task, device_ids=[1, 0])
    *_, last = trainer.predict_batches(DataLoader(range(10), 6))
    assert_close(last, [torch.arange(6, 10), -torch.arange(6, 10)])
