"""Which rows of the training data are held out for validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.errors import DataError

Rows = tuple[np.ndarray, np.ndarray]  # The training rows, and the validation rows.
Split = Callable[[int], Rows]


@dataclass(frozen=True)
class Holdout:
    """A `Split` that can also go by each row's class."""

    fraction: float
    method: str  # "stratified", "random" or "tail".
    seed: int

    def __call__(self, rows: int, classes: Any = None) -> Rows:
        held = max(round(rows * self.fraction), 1) if self.fraction else 0
        if held >= rows:
            raise DataError(
                f"data.train has {rows} row(s), so data.val_fraction={self.fraction} leaves none "
                "to train on; give more rows, or set data.val_fraction=0"
            )
        random = np.random.default_rng(self.seed)
        is_held = np.arange(rows) >= rows - held
        if self.method != "tail":
            random.shuffle(is_held)
        if self.method == "stratified" and classes is not None and held:
            by_class = _stratified(np.asarray(classes), held, random)
            is_held = by_class if by_class.any() else is_held
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def split_rows(split: Split, rows: int, classes: Any, groups: np.ndarray | None = None) -> Rows:
    """With `groups`, which count from 0, it is they that are split, so that none is divided."""
    if groups is None:
        return split(rows, classes) if isinstance(split, Holdout) else split(rows)
    count = int(groups.max()) + 1
    if count == 1 and isinstance(split, Holdout) and split.fraction:
        raise DataError(
            "all rows of data.train are of one group, so none can be held out; check data.group or "
            "qid, or set data.val_fraction=0"
        )
    training, validation = (np.flatnonzero(np.isin(groups, part)) for part in split(count))
    return training, validation


def _stratified(classes: np.ndarray, held: int, random: np.random.Generator) -> np.ndarray:
    names, sizes = np.unique(classes, return_counts=True)
    # NumPy sorts numbers of one or two bytes in linear time.
    numbers = names.searchsorted(classes).astype(np.min_scalar_type(len(names)))
    order = random.permutation(len(classes))
    order = order[np.argsort(numbers[order], kind="stable")]
    quotas = _quotas(sizes, held, random)
    # In that order, each class has its held rows first, and then the rest.
    runs = np.stack([quotas, sizes - quotas], axis=1).ravel()
    is_held = np.zeros(len(order), bool)
    is_held[order] = np.repeat(np.tile([True, False], len(sizes)), runs)
    return is_held


def _quotas(sizes: np.ndarray, held: int, random: np.random.Generator) -> np.ndarray:
    """Each class's share of `held` rows. It keeps a row to train on, and gives one if all can."""
    shares = sizes * held / sizes.sum()
    most = sizes - 1
    least = np.minimum(most, 1) if np.count_nonzero(most) <= held else 0 * sizes
    quotas = np.clip(shares.astype(int), least, most)
    while (lacking := min(held, most.sum()) - quotas.sum()) != 0:
        step = 1 if lacking > 0 else -1
        (able,) = np.nonzero(quotas < most if lacking > 0 else quotas > least)
        able = random.permutation(able)  # Ties must not favour the first classes.
        neediest = np.argsort(step * (quotas - shares)[able], kind="stable")
        quotas[able[neediest[: abs(lacking)]]] += step
    return quotas
