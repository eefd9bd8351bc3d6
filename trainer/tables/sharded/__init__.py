"""Tables whose rows are divided among the ranks."""

from trainer.tables.sharded.installing import require_no_hooks, shard_tables, state_with_shares
from trainer.tables.sharded.lookups import END, Lookups
from trainer.tables.sharded.weight import SHARE, ShardedWeight

__all__ = [
    "END",
    "SHARE",
    "Lookups",
    "ShardedWeight",
    "require_no_hooks",
    "shard_tables",
    "state_with_shares",
]
