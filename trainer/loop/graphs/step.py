"""Decides when a step is captured, replayed, or taken as usual. All three give the same bits."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.backends import backend_for
from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.loop.compiled_steps import has_hooks
from trainer.loop.graphs import inputs
from trainer.loop.graphs.captures import CapturedPasses, CapturedUpdate, can_capture, signature_of
from trainer.loop.mean_weight import MeanWeight
from trainer.loop.meter import Loss, LossMeter
from trainer.loop.micro_batches import Pass
from trainer.loop.optimizers import ManagedOptimizer, Optimizers
from trainer.loop.settings import Settings
from trainer.optim.lazy import LazyOptimizer, has_own_step
from trainer.parallel.strategies import Strategy
from trainer.placement import randomness
from trainer.placement.shortage import release_memory
from trainer.tables import Table
from trainer.utils.notices import Notices

log = logging.getLogger("trainer")
_WARM_UP = 2  # Steps like it that have to come before one is captured. They compile the kernels.
_PATIENCE = 100  # Steps with no replay, after which the user is told.


class StepGraph:
    """Stands between `TrainStep` and its passes and update, and replays them where it can."""

    def __init__(self, strategy: Strategy, managed: ManagedOptimizer) -> None:
        self.strategy, self.managed = strategy, managed
        self._passes: CapturedPasses | None = None
        self._update: CapturedUpdate | None = None
        self._captured: Any = None  # A description of the step that was captured,
        self._latest: Any = None  # and one of the latest step that was not replayed.
        self._repeats = self._most_entries = self._misses = 0
        self._has_given_up = self._has_replayed = False
        self._notices = Notices()

    @classmethod
    def if_possible(
        cls, settings: Settings, strategy: Strategy, optimizers: Optimizers
    ) -> Self | None:
        if not settings.cuda_graph:
            return None
        if obstacle := _obstacle_in_run(settings, strategy, optimizers):
            log.warning(f"trainer.cuda_graph has no effect, as {obstacle}.")
            return None
        return cls(strategy, optimizers.first)

    def run(
        self,
        forward_and_backward: Callable[..., Loss],
        mean_weight: MeanWeight,
        managed: ManagedOptimizer,
        passes: Sequence[Pass],
        pieces: float,
        meter: LossMeter | None,
        fused: Collection[Table],
    ) -> Loss:
        """Do what `forward_and_backward` would with the last five arguments."""
        self._has_replayed = False
        if len(passes) > 1:
            self._give_up("the batch is taken in pieces")
        if len(passes) > 1 or meter is None:
            return forward_and_backward(managed, passes, pieces, meter, fused)

        # A graph cannot write a sparse gradient out, so every step leaves that until afterwards.
        tables, batch = managed.deferrable_tables(), passes[0][0].moved()

        def take(given: Any, counter: LossMeter) -> Loss:
            shards = [Shard(given, self.strategy.device)]
            return forward_and_backward(managed, [shards], 1, counter, tables)

        if not self._has_given_up and (captured := self._graph_for(batch, take, tables)):
            loss, self._has_replayed = captured.replay(batch, meter), True
        else:
            loss = take(batch, meter)
            self._give_up(_obstacle_in_step(managed, mean_weight, batch))
        for table in tables:
            if table not in fused:
                table.write_out()
        return loss

    def _graph_for(
        self, batch: Any, take: Callable[[Any, LossMeter], Loss], tables: Sequence[Table]
    ) -> CapturedPasses | None:
        """Return a graph that fits this step, if there is one or it is time to capture one."""
        module = self.strategy.module
        if any(map(has_hooks, module.modules())):
            self._notices.warn("No CUDA graph is replayed while the model has hooks.")
            return None
        entries = sum(matrix._nnz() for matrix in inputs.sparse_in(batch))
        described = inputs.describe_batch(batch), inputs.describe_module(module)
        if self._passes and described == self._captured and entries <= self._passes.batch.capacity:
            self._latest, self._misses = None, 0
            return self._passes

        self._most_entries = max(self._most_entries, entries)
        self._repeats = self._repeats + 1 if described == self._latest else 0
        self._latest, self._misses = described, self._misses + 1
        if self._repeats >= _WARM_UP:
            self._capture(batch, take, tables)
            self._captured, self._latest = described, None
            return self._passes
        if self._misses == _PATIENCE:
            self._notices.warn(
                "No CUDA graph is replayed, as the batches' shapes, or the attributes of the model "
                "or the task, keep changing."
            )
        return None

    def _capture(
        self, batch: Any, take: Callable[[Any, LossMeter], Loss], tables: Sequence[Table]
    ) -> None:
        self._passes = self._update = None
        meter, parameters = LossMeter(self.strategy, {}), self.managed.parameters
        before = randomness.capture()
        try:
            static = inputs.StaticBatch(batch, self._most_entries)
            with _without_progress(self.strategy.module.task):
                self._passes = CapturedPasses(
                    lambda: take(static.batch, meter), static, meter, parameters, tables
                )
        except torch.OutOfMemoryError:
            self._give_up("the GPU has no room for one")
        except RuntimeError as error:  # CUDA may be left in a state in which the run cannot go on.
            raise ConfigError(
                "trainer.cuda_graph is true, but the step cannot be captured. It must not wait for "
                f"the GPU, as .item() and masks do. Mend that, or leave the key out.\n{error}"
            ) from error
        except Exception as error:
            self._give_up(
                "only the tables can read a sparse batch in one, and nothing can read the task's "
                f"trainer_step or trainer_epoch ({type(error).__name__}: {error})"
            )
        if randomness.capture() != before:
            randomness.restore(before)
            self._give_up("the step draws random numbers on the host")
        self.managed.forget_gradients()
        if self._passes is not None and self._captured is None:
            log.info("The step is now replayed as a CUDA graph.")

    def _give_up(self, obstacle: str | None) -> None:
        if obstacle and not self._has_given_up:
            log.warning(f"Going on with no CUDA graph, as {obstacle}.")
            self._has_given_up, self._passes, self._update = True, None, None
            release_memory()

    def replay_update(self, fused: Mapping[Tensor, Table]) -> bool:
        """Update the weights after replayed passes, and return whether that was possible."""
        optimizer, passes = self.managed.optimizer, self._passes
        if not (self._has_replayed and passes and isinstance(optimizer, LazyOptimizer)):
            return False
        if has_own_step(optimizer) or optimizer.has_step_hooks():
            return False
        # A table that is used twice has its gradients joined in the graph, and not here.
        used = [each for each, table in fused.items() if table.pending]
        used += [each for each in self.managed.parameters if each.grad is not None]
        updates = optimizer.next_rules(set(used))
        if self._update is None or self._update.signature != signature_of(updates):
            self._update, gradients = None, optimizer.take_gradients(fused)
            if not can_capture(updates, gradients):
                with torch.no_grad():
                    optimizer.apply(updates, gradients, fused)
                return True
            self._update = CapturedUpdate(updates, optimizer, fused, passes)
        self._update.replay(updates)
        for table in fused.values():
            table.pending = []
        return True


class _Unreadable:
    """Fails in any arithmetic or test."""

    def __eq__(self, other: object = None) -> bool:
        raise TypeError("trainer_step or trainer_epoch was read")

    __bool__ = __eq__


@contextlib.contextmanager
def _without_progress(task: nn.Module) -> Iterator[None]:
    """Within this, reading the task's step or epoch is an error. A graph would keep the value."""
    progress = {name: vars(task)[name] for name in inputs.PROGRESS}
    vars(task).update(dict.fromkeys(progress, _Unreadable()))
    try:
        yield
    finally:
        vars(task).update(progress)


def _obstacle_in_run(settings: Settings, strategy: Strategy, optimizers: Optimizers) -> str | None:
    if strategy.device.type != "cuda":
        return "the run is not on a GPU"
    if strategy.is_distributed or len(strategy.all_devices) > 1:
        return "the run is not one process on one device"
    if settings.accumulate > 1:
        return "trainer.accumulate is set"
    if optimizers.by_name or optimizers.first.needs_closure:
        return "a step has several backward passes"
    for table in optimizers.first.deferrable_tables():
        if not backend_for(table.weight).is_capturable:
            return "tables need trainer.backend=triton for it, and float32"
    return None


def _obstacle_in_step(managed: ManagedOptimizer, mean_weight: MeanWeight, batch: Any) -> str | None:
    """Say what rules a graph out, from a step that has just been taken as usual."""
    if mean_weight.follows_batches:
        return "the rows have weights whose mean is not known beforehand"
    if any(each.grad is not None and each.grad.is_sparse for each in managed.parameters):
        return "a layer writes out a sparse gradient"
    sparse = inputs.sparse_in(batch)
    if len(sparse) > 1 or any(each.layout != torch.sparse_csr for each in sparse):
        return "a batch may hold only one sparse matrix, in the layout csr"
    for matrix in sparse:
        if matrix.dtype != torch.float32 or not backend_for(matrix.values()).is_capturable:
            return "a sparse batch needs trainer.backend=triton, and float32"
    return None
