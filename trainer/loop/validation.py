"""A run's validation data: one loader, or several by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainer.errors import CheckpointError, ConfigError
from trainer.loop.evaluation import Results, evaluate
from trainer.loop.feed import Feed
from trainer.parallel.strategies import Strategy

Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]


def by_name(val: Loaders | None) -> dict[str, Iterable[Any]]:
    """A single loader has the empty name."""
    if not isinstance(val, Mapping):
        return {} if val is None else {"": val}
    for name in val:
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise ConfigError(f"a validation set is named {name!r}; use letters, digits, _ and -")
    return dict(val)


class Validation:
    def __init__(self, val: Loaders | None, strategy: Strategy, limit: int | None) -> None:
        self.feeds = {name: Feed(each, strategy, limit) for name, each in by_name(val).items()}

    def __bool__(self) -> bool:
        return bool(self.feeds)

    def evaluate(self) -> Results:
        return joined({name: evaluate(feed) for name, feed in self.feeds.items()})

    def require_same_sets(self, history: Sequence[Mapping[str, float]]) -> None:
        """As in a resumed run's history, whose scores would otherwise not compare."""
        if not self.feeds or not history or "val_loss" not in history[-1]:
            return
        found = (re.fullmatch("val_(.+)/rows", column) for column in history[-1])
        old = [each[1] for each in found if each] or [""]
        if set(old) != set(self.feeds):
            before, now = (", ".join(names) or "a single one" for names in (old, self.feeds))
            raise CheckpointError(
                f"the run's validation sets were {before} but are now {now}. Resume with the same, "
                "or start from these weights in another folder, with checkpoint=."
            )


def joined(sets: Mapping[str, Results]) -> Results:
    """A set's metrics are named as `news/accuracy`. `loss` and `rows` are of all sets together."""
    if "" in sets:
        return sets[""]
    each_set = [results.metrics for results in sets.values()]
    rows = sum(metrics["rows"] for metrics in each_set)
    loss = sum(metrics["loss"] * metrics["rows"] for metrics in each_set) / (rows or 1)
    whole = Results({"loss": loss, "rows": rows}, {"loss": False})
    for name, results in sets.items():
        for key, value in results.metrics.items():
            whole.metrics[f"{name}/{key}"] = value
            whole.higher_is_better[f"{name}/{key}"] = results.higher_is_better.get(key)
    return whole
