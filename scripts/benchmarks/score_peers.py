"""Tuning and scoring scikit-learn's models. `tune` never reads the test rows."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.preprocessing import FunctionTransformer

RESAMPLES = 1000


@dataclass(frozen=True)
class Metric:
    name: str  # As in a run's metrics.json.
    function: Callable[[np.ndarray, np.ndarray], float]
    methods: tuple[str, ...] = ("predict",)  # The first that a model has gives its outputs.
    greater_is_better: bool = True

    def outputs(self, model: BaseEstimator, x: Any) -> np.ndarray:
        method = next(name for name in self.methods if hasattr(model, name))
        return getattr(model, method)(x)

    def merit(self, model: BaseEstimator, x: Any, y: np.ndarray) -> float:
        """The score, signed so that a search can maximise it."""
        score = self.function(y, self.outputs(model, x))
        return score if self.greater_is_better else -score


def precision_at_1(y: np.ndarray, scores: np.ndarray) -> float:
    return y[np.arange(len(y)), scores.argmax(1)].mean()


def auroc(y: np.ndarray, scores: np.ndarray) -> float:
    # predict_proba gives a column for each class, and decision_function only the positive one.
    return roc_auc_score(y, scores[:, 1] if scores.ndim == 2 else scores)


RANKING = ("decision_function", "predict_proba")
ACCURACY = Metric("accuracy", accuracy_score)
AUROC = Metric("auroc", auroc, RANKING)
PRECISION_AT_1 = Metric("precision_at_1", precision_at_1, RANKING)
RMSE = Metric("rmse", root_mean_squared_error, greater_is_better=False)


@dataclass(frozen=True)
class Problem:
    x: Any
    y: np.ndarray
    test_x: Any
    test_y: np.ndarray
    metric: Metric
    peers: dict[str, Sequence[BaseEstimator]]  # The candidates of each kind of peer.
    features: BaseEstimator = field(default_factory=FunctionTransformer)
    folds: int = 5


def seeded(model: BaseEstimator, seed: int) -> BaseEstimator:
    keys = [key for key in model.get_params() if key.endswith("random_state")]
    return clone(model).set_params(**dict.fromkeys(keys, seed))


def describe(model: BaseEstimator) -> str:
    return " ".join(repr(model).split())


def tune(problem: Problem, candidates: Sequence[BaseEstimator]) -> BaseEstimator:
    """The candidate with the best cross-validated score on the training file."""
    merits = np.zeros(len(candidates))
    for train, held in KFold(problem.folds, shuffle=True, random_state=0).split(problem.y):
        # Fitted in each fold, or the held-out rows would shape the vocabulary and the scaling.
        features = clone(problem.features)
        x = features.fit_transform(problem.x[train])
        held_x = features.transform(problem.x[held])
        for number, candidate in enumerate(candidates):
            model = seeded(candidate, 0).fit(x, problem.y[train])
            merits[number] += problem.metric.merit(model, held_x, problem.y[held]) / problem.folds
    for candidate, merit in zip(candidates, merits, strict=True):
        print(f"cross-validated {abs(merit):.4f}: {describe(candidate)}", file=sys.stderr)
    return candidates[merits.argmax()]


def outputs_on_test_rows(
    problem: Problem, model: BaseEstimator, seeds: Sequence[int]
) -> list[np.ndarray]:
    """For each seed, the outputs of the model once it is fitted on the whole training file."""
    features = clone(problem.features)
    x = features.fit_transform(problem.x)
    test_x = features.transform(problem.test_x)
    fitted = (seeded(model, seed).fit(x, problem.y) for seed in seeds)
    return [problem.metric.outputs(each, test_x) for each in fitted]


def standard_error(problem: Problem, outputs: np.ndarray) -> float:
    """How far the score would move with another sample of test rows, by the bootstrap."""
    rows = len(outputs)
    samples = np.random.default_rng(0).integers(rows, size=(RESAMPLES, rows))
    scores = [problem.metric.function(problem.test_y[each], outputs[each]) for each in samples]
    return float(np.std(scores))
