import math

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torchmetrics.classification import MulticlassRecall

from tests.support.data import ids_of
from trainer import Trainer
from trainer.errors import ConfigError, DataError
from trainer.tasks import Classification, ModelLoss, Multilabel, Regression

RANDOM = np.random.default_rng(0)


def evaluate(task, outputs, targets, device_ids=()):
    """Uneven batches whose inputs are the model's outputs."""
    x, y = torch.tensor(outputs, dtype=torch.float32), torch.as_tensor(targets)
    batches = list(zip(x.split(13), y.split(13), strict=True))
    return Trainer(nn.Identity(), task, device_ids=device_ids).evaluate(batches)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("logits", ["flat", "one", "two"])
def test_two_classes(device, logits):
    z, y = RANDOM.normal(size=40), RANDOM.integers(2, size=40)
    z[:13] = RANDOM.random(13)  # A batch whose logits could be taken for probabilities.
    outputs = {"flat": z, "one": z[:, None], "two": np.stack([0 * z, z], 1)}[logits]
    assert evaluate(Classification(), outputs, y, ids_of(device)) == pytest.approx(
        {
            "loss": reference.log_loss(y, sigmoid(z)),
            "rows": 40,
            "accuracy": reference.accuracy_score(y, z > 0),
            "auroc": reference.roc_auc_score(y, z),
            "calibration": sigmoid(z).sum() / y.sum(),
        },
        abs=1e-6,
    )


def test_auroc_of_one_class_is_not_a_number():
    assert math.isnan(evaluate(Classification(), [0.3, -1.0], [1, 1])["auroc"])


@pytest.mark.parametrize("classes", [2, 4])
def test_class_weights_and_own_metrics(device, classes):
    z, y = RANDOM.normal(size=(40, classes)), RANDOM.integers(classes, size=40)
    weights = np.arange(1.0, classes + 1)
    chances = np.exp(z) / np.exp(z).sum(1, keepdims=True)
    own = {"recall": MulticlassRecall(4, average=None)} if classes == 4 else {}
    outputs = z if classes == 4 else z[:, 1] - z[:, 0]
    result = evaluate(Classification(weights.tolist(), own), outputs, y, ids_of(device))
    total = reference.log_loss(y, chances, sample_weight=weights[y], normalize=False)
    assert result["loss"] == pytest.approx(total / 40, abs=1e-5)
    assert result["accuracy"] == pytest.approx(reference.accuracy_score(y, z.argmax(1)))
    if own:
        recalls = reference.recall_score(y, z.argmax(1), average=None)
        assert [result[f"recall_{k}"] for k in range(4)] == pytest.approx(recalls)


def test_label_sets(device):
    z, y = RANDOM.normal(size=(40, 7)), (RANDOM.random((40, 7)) < 0.3).astype(np.float32)
    ranked = np.take_along_axis(y, np.argsort(-z), 1)
    assert evaluate(Multilabel(), z, y, ids_of(device)) == pytest.approx(
        {
            "loss": reference.log_loss(y.ravel(), sigmoid(z).ravel()) * 7,
            "rows": 40,
            "micro_f1": reference.f1_score(y, z > 0, average="micro"),
            **{f"precision_at_{k}": ranked[:, :k].mean() for k in (1, 3, 5)},
        },
        abs=1e-5,
    )


@pytest.mark.parametrize("shape", [(40,), (40, 1)])
def test_regression(device, shape):
    z, y = RANDOM.normal(size=(40, 1)), RANDOM.normal(size=shape).astype(np.float32)
    error = reference.mean_squared_error(y, z)
    expected = {"loss": error, "rows": 40, "rmse": error**0.5}
    assert evaluate(Regression(), z, y, ids_of(device)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "outputs", "targets", "message"),
    [
        (Classification(), [0.1, 0.2], [-1, 1], "run from -1 to 1"),
        (Classification(), [0.1, 0.2], [1, 2], "run from 1 to 2"),
        (Classification(), [0.1, 0.2], [0.5, 1.5], "task=regression"),
        (Classification([1, 2, 3]), [0.1, 0.2], [0, 1], "3 entries for 2 classes"),
        (Regression(), [0.1, 0.2], [0, 1], "labels='values'"),
        (Regression(), [[0.1, 0.2]], [1.0], "one output for each target"),
        (ModelLoss(), [0.1], [1], "return a dict"),
    ],
)
def test_targets_that_do_not_fit_are_refused(task, outputs, targets, message):
    with pytest.raises((DataError, ConfigError), match=message):
        evaluate(task, outputs, targets)


def test_a_language_model_that_shifts_its_labels_is_counted_so():
    def model(labels):
        return type("CausalLMOutputWithPast", (dict,), {})(loss=torch.tensor(1.0))

    batch = {"labels": torch.ones(2, 3, dtype=torch.long)}
    assert ModelLoss().step(model, batch).count == 4
    assert ModelLoss(shifted=False).step(model, batch).count == 6
