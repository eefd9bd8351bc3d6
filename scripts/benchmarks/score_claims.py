"""What "ahead", "level" and "behind" mean, for the benchmark and for the test of its claims."""

from collections.abc import Sequence
from statistics import mean

SEEDS = (0, 1, 2)


def lead(metric: str, ours: float, theirs: float) -> float:
    """How much better our score is. Negative if it is worse."""
    return theirs - ours if metric == "rmse" else ours - theirs


def spread(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The wider of the two sides' ranges over the seeds."""
    return max(max(scores) - min(scores) for scores in (ours, theirs))


def verdict(metric: str, ours: Sequence[float], theirs: Sequence[float]) -> str:
    gap = lead(metric, mean(ours), mean(theirs))
    if abs(gap) <= spread(ours, theirs):
        return "level"
    return "ahead" if gap > 0 else "behind"
