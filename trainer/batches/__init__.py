"""A batch: what it holds, and how it is split among devices and joined again."""

from trainer.batches.batch import GROUP, METRIC_GROUP, WEIGHT, Batch, inputs_of
from trainer.batches.joining import Joiner
from trainer.batches.shards import Shard, Shards, count_rows
from trainer.batches.splitter import Collation, Splitter

__all__ = [
    "GROUP",
    "METRIC_GROUP",
    "WEIGHT",
    "Batch",
    "Collation",
    "Joiner",
    "Shard",
    "Shards",
    "Splitter",
    "count_rows",
    "inputs_of",
]
