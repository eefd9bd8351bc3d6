"""`data=torch`: datasets that differ from the run's, and using its model."""

import os

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainer import load_model
from trainer.errors import DataError
from trainer.loop.fingerprints import are_alike, sketch_of
from trainer.readers import DatasetLoader


def rows(classes="ab", is_subset=False):
    seed = int(os.environ.get("VERSION", 0))
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(seed))
    data = TensorDataset(x, (x[:, 0] > 0).long())
    data.classes = list(classes)
    return Subset(data, range(90)) if is_subset else data


class Unrepeatable(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.tensor(np.random.default_rng().random(4)).float(), row % 2


NET = "model._target_=torch.nn.Linear"
OWN = "data=torch", f"data.train._target_={__name__}.rows", NET, "trainer.max_epochs=1"


@pytest.mark.parametrize("is_subset", [False, True])
def test_a_dataset_that_numbers_its_classes_otherwise_is_refused(cli, is_subset):
    test = f"data.test._target_={__name__}.rows", "data.test.classes=ba"
    subsets = (f"data.{part}.is_subset={is_subset}" for part in ("train", "test"))
    assert "has the classes ['b', 'a']" in cli.refusal(*OWN, *test, *subsets)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_on_other_rows_of_the_same_count_is_refused(cli, monkeypatch, workers):
    run = cli(*OWN)
    again = *OWN, f"resume={run.folder}", "trainer.max_epochs=2", f"data.num_workers={workers}"
    cli(*again)
    monkeypatch.setenv("VERSION", "1")
    assert "training data has changed" in cli.refusal(*again)


def test_rows_that_are_never_the_same_can_still_be_resumed(cli):
    job = *OWN, f"data.train._target_={__name__}.Unrepeatable"
    assert "Resuming" in cli(*job, f"resume={cli(*job).folder}", "trainer.max_epochs=2").out


def test_its_model_predicts_for_tensors_arrays_datasets_and_loaders(cli):
    model = load_model(cli(*OWN, "data.batch_size=16").folder, allow=["torch.nn.Linear"])
    data = rows()
    x = data.tensors[0]
    expected = model.model(x).detach().double().sigmoid()[:, 0]
    shuffled = DataLoader(data, 32, shuffle=True, drop_last=True), DatasetLoader(data, 7, True)
    for given in (x, x.double().numpy(), data, *shuffled):
        assert_close(model.scores(given), expected)
        assert model.predict(given).tolist() == ["ab"[int(each > 0.5)] for each in expected]
    with pytest.raises(DataError, match="a Dataset or a loader"):
        model.predict("rows.csv")


def test_a_sketch_takes_any_array_and_allows_for_rounding_and_moved_files():
    x = np.random.default_rng(0).random((4, 5))
    sketch = sketch_of([x[:, ::-1], "/here/cat.png", x.astype(">u2")])
    assert are_alike(sketch, sketch_of([x[:, ::-1] + 1e-9, "/there/cat.png", x.astype(int)]))
    assert not are_alike(sketch, sketch_of([x, "/here/cat.png", x.astype(int)]))
    assert not are_alike(sketch, sketch_of([x[:, ::-1], "/here/dog.png", x.astype(int)]))


def doubled(samples):
    features, targets = zip(*samples, strict=True)
    return 2 * torch.stack(features), torch.stack(targets)


@pytest.mark.parametrize("group", [[], ["data=torch"]])
def test_training_further_keeps_the_kind_of_data_and_its_collate_fn(cli, group):
    first = cli(*OWN, f"data.collate_fn={__name__}.doubled")
    further = f"checkpoint={first.folder}", *group, *OWN[1:], "optimizer.lr=1e-30"
    assert f"allow=['{__name__}.doubled']" in cli.refusal(*further)
    second = cli(*further, f"allow=[{__name__}.doubled]")
    losses = [run.json("metrics.json")["val"]["loss"] for run in (first, second)]
    assert losses[1] == pytest.approx(losses[0])
