"""MovieLens-100k as a log of users and items, of which each user's latest are held out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

VALIDATION_ITEMS = 3  # For each user. With one, the choice of settings would be mostly chance.


def split(source: Path, part: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows to train on, and the held-out ones of "test" or "val"."""
    names = ["user", "item", "rating", "time"]
    log = pd.read_csv(source / "ml-100k.inter", sep="\t", header=0, names=names)
    log = log.sort_values("time", kind="stable")[["user", "item"]]
    age = log.groupby("user").cumcount(ascending=False)
    if part == "test":
        return log[age > 0], log[age == 0]
    return log[age > VALIDATION_ITEMS], log[age.between(1, VALIDATION_ITEMS)]


def seen_items(train: pd.DataFrame, held: pd.DataFrame) -> list[list[int]]:
    return train.groupby("user").item.agg(list)[held.user].tolist()


def ndcg(lists: Sequence[Sequence[int]], held: pd.DataFrame) -> float:
    """Score a list of items for each held-out row, whose own item is the only right one."""
    hits = np.array(lists) == held.item.to_numpy()[:, None]
    return float((hits / np.log2(np.arange(hits.shape[1]) + 2)).sum(1).mean())
