"""Tables whose rows are divided among the ranks."""

from trainer.tables.sharded.installing import shard_tables, state_with_shares
from trainer.tables.sharded.lookups import Lookups
from trainer.tables.sharded.weight import SHARE, ShardedWeight

__all__ = ["SHARE", "Lookups", "ShardedWeight", "shard_tables", "state_with_shares"]
