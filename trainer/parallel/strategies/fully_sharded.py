"""`shard=all`: as `shard=tables`, and FSDP2 shards the dense parameters.

The optimizer gets plain parameters that share the memory of FSDP2's. So to it, to clipping and to
checkpoints they are shares like a table's, and nothing else has to know `DTensor`.
"""

import functools
from collections.abc import Sequence
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from trainer.errors import ConfigError
from trainer.parallel import lazy_modules
from trainer.parallel.blocks import choose_blocks
from trainer.parallel.strategies.sharded_tables import ShardedTablesStrategy
from trainer.placement import named_tensors, place, require_on
from trainer.placement.collectives import all_gather
from trainer.placement.devices import CPU
from trainer.placement.shares import BLOCKS, Split, is_distributed, local
from trainer.tables import tables_in
from trainer.tables.sharded import END, require_no_hooks


@final
class FullyShardedStrategy(ShardedTablesStrategy):
    _needs_every_rank = True  # FSDP2 gathers each block from all of them.

    def _place(self) -> None:
        module = self.module
        if names := list(lazy_modules.uninitialized(module)):
            raise ConfigError(f"shard=all needs the shape of {names[0]}; give its layer its sizes")
        blocks = choose_blocks(module.model, self.options.blocks)
        for name, parameter in module.parameters_by_name().items():
            require_no_hooks(name, parameter)
        self._shard_tables()

        # The dense parameters wait on the host, and go to the device a block at a time.
        kept_whole = {weight for weight, table in tables_in(module).items() if not table.is_sharded}
        kept_whole |= {each for each in module.parameters() if not each.dim()}
        for name, tensor in named_tensors(module):
            if tensor.is_meta:
                place(module.get_submodule(name.rpartition(".")[0]), CPU)  # It raises the error.
            if tensor not in self.splits:
                tensor.data = tensor.data.to(CPU)
                self._broadcast([tensor], self.hosts)
        for tensor in [*kept_whole, *module.buffers()]:
            tensor.data = tensor.data.to(self.device)

        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        ignored: Any = kept_whole | self.splits.keys()
        for block in [*blocks, module]:
            fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
        for point, block in enumerate(blocks, start=END + 1):
            # Ranks at different blocks of one shape would mix their weights, and in silence.
            block.register_forward_pre_hook(functools.partial(self._meet, point), prepend=True)
        require_on(module, self.device)

        self._plain: dict[Tensor, nn.Parameter] = {}
        for parameter in filter(is_distributed, module.parameters()):
            plain = self._plain[parameter] = nn.Parameter(local(parameter), False)
            self.splits[plain] = Split(BLOCKS, len(parameter), self.rank, self.world_size)

    def _meet(self, point: int, *_: Any) -> None:
        self._lookups.meet(point)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        self._follow_fsdp()
        named = self.module.parameters_by_name()
        return {name: self._plain.get(each, each) for name, each in named.items()}

    def _follow_fsdp(self) -> None:
        for parameter, plain in self._plain.items():
            plain.data = local(parameter)  # Loading may have given it new memory.
            plain.requires_grad = parameter.requires_grad

    def backward(
        self, loss_sum: Tensor | None, divisor: Any, parameters: Sequence[Tensor], is_last: bool
    ) -> None:
        try:
            super().backward(loss_sum, divisor, parameters, is_last)
        except NotImplementedError as error:
            if "fsdp::" not in str(error) or "Sparse" not in str(error):
                raise
            raise ConfigError(
                "a parameter that is no table has a sparse gradient, which FSDP2 cannot take. Make "
                "it an nn.Embedding with sparse=True, give it a dense one, or use shard=tables."
            ) from None
        self._require_resharded()
        self._require_same_use()
        self._follow_fsdp()
        for parameter, plain in self._plain.items():
            if parameter.grad is not None:
                own, parameter.grad = local(parameter.grad), None
                plain.grad = own if plain.grad is None else plain.grad.add_(own)

    def _require_resharded(self) -> None:
        """Refuse a block that is still gathered: FSDP2 has not added up its gradients."""
        divided = sum(map(is_distributed, self.module.parameters()))
        if self.all_reduce_max(int(divided < len(self._plain))):
            raise ConfigError(
                "FSDP2 lost a block's gradient, as it does if the block runs twice under reentrant "
                "checkpointing. Pass use_reentrant=False, or use shard=tables."
            )

    def _require_same_use(self) -> None:
        """Refuse ranks that used different parameters: FSDP2 has just mixed their gradients."""
        own = torch.tensor([each.grad is not None for each in self._plain], device=CPU)
        if any(not torch.equal(own, theirs) for theirs in all_gather(own, self.hosts)):
            raise ConfigError(
                "the ranks' batches used different parameters, which FSDP2 cannot follow. Use "
                "shard=tables, or make every batch use them all."
            )

    def end_training(self) -> None:
        super().end_training()
        for parameter in self._plain:  # After an error in mid-step.
            parameter.grad = None
