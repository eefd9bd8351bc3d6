"""Draws the labels that stand for all others in a step's loss."""

from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    """Sorted, distinct labels. A sum over them, times their weights, estimates that over all."""

    labels: np.ndarray
    weights: np.ndarray


class Sampler:
    """Draws about `size` labels in proportion to their masses, which are all above zero.

    A label whose share comes to a whole draw is always taken, with the weight 1. The others are
    laid end to end, and one is drawn from each of as many equal stretches as there are draws left.
    A draw's time therefore follows `size`, and hardly the number of labels.
    """

    def __init__(self, masses: np.ndarray, size: int) -> None:
        self.count = len(masses)
        order = np.argsort(-masses, kind="stable")
        from_here = masses[order][::-1].cumsum()[::-1]
        is_uncertain = masses[order] * (size - np.arange(self.count)) < from_here
        certain = self.count if size >= self.count else min(int(is_uncertain.argmax()), size - 1)
        self._certain, self._others = order[:certain], np.sort(order[certain:])
        self._draws = min(size, self.count) - certain
        self._expected = masses[self._others] * (self._draws / (masses[self._others].sum() or 1))
        self._ends = self._expected.cumsum()[:-1]

    def draw(self, seed: int, step: int) -> Sample:
        """Return that step's sample, which is the same on every device and after a resume."""
        points = np.arange(self._draws) + np.random.default_rng([seed, step]).random(self._draws)
        places, times = np.unique(self._ends.searchsorted(points, "right"), return_counts=True)
        labels = np.concatenate([self._certain, self._others[places]])
        weights = np.concatenate([np.ones(len(self._certain)), times / self._expected[places]])
        order = labels.argsort()
        return Sample(labels[order], weights[order])
