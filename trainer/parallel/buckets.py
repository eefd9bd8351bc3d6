"""Dense gradients, averaged over the ranks by torch's DDP while the backward pass goes on.

DDP wraps the parameters and not the model, and is shown only the finished loss. So a task may call
the model as it likes, and a rank may have no rows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from trainer.placement.devices import CPU

Backward = Callable[[Tensor], None]


class _Holder(nn.Module):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        # DDP starts at the first gradient, so a rank without a loss needs one too.
        self.anchor = nn.Parameter(parameters[0].detach().real.new_zeros(()))
        # Unless one is never used, DDP advises the user not to look for unused ones.
        self.spare = nn.Parameter(self.anchor.detach().clone())
        self.spare.grad = torch.zeros_like(self.spare)
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor | None) -> Tensor:
        return self.anchor * 0 if loss is None else loss + self.anchor


class Buckets:
    def __init__(self, parameters: Sequence[Tensor], hosts: Any) -> None:
        self.parameters, self._hosts = list(parameters), hosts
        self._holder = _Holder(parameters)
        # Looking for unused ones also keeps DDP from reordering its buckets after a step, which
        # would change the order of sums, and so the bits of a resumed run.
        self._ddp: Any = DistributedDataParallel(
            self._holder, find_unused_parameters=True, init_sync=False
        )
        # By the custom functions in a graph. Any of them might run a pass within the pass.
        self._may_overlap: dict[frozenset[type], bool] = {frozenset(): True}

    def holds_just(self, parameters: Sequence[Tensor]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    def backward(self, loss: Tensor | None, run: Backward) -> dict[Tensor, Tensor] | None:
        """`run` the backward pass, and leave the mean over ranks in each `.grad`.

        DDP cannot take sparse gradients. If any rank had one, this rank's are returned instead.
        """
        sparse: dict[Tensor, Tensor] = {}

        def set_aside(parameter: Tensor) -> None:
            if (grad := parameter.grad) is not None and grad.is_sparse:
                sparse[parameter] = grad + sparse[parameter] if parameter in sparse else grad
                parameter.grad = None

        functions = _custom_functions(loss)
        if loss is not None and not self._may_overlap.get(functions):
            self._may_overlap[functions] = self._is_single_pass(loss, run)
            loss = None
        for parameter in self.parameters:
            set_aside(parameter)

        # DDP knows only of the gradients that it has seen arrive, and not of those since cleared.
        has_gradient = [False, True, *(each.grad is not None for each in self.parameters)]
        self._ddp.reducer._get_local_used_map().copy_(torch.tensor(has_gradient, device=CPU))
        self._holder.anchor.grad = None
        count, counting = torch.zeros(1, device=CPU), []

        def count_sparse() -> None:
            count.fill_(len(sparse))
            counting.append(dist.all_reduce(count, group=self._hosts, async_op=True))

        with self._at_each_gradient(set_aside), self._before_waiting(count_sparse):
            run(self._ddp(loss))
        counting[0].wait()
        return sparse if count else None

    def _before_waiting(self, act: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
        """Call it once all gradients exist, so that its time hides in DDP's wait for the sums."""
        engine = torch.autograd.Variable._execution_engine
        return self._holder.anchor.register_hook(lambda _: engine.queue_callback(act))

    def _is_single_pass(self, loss: Tensor, run: Backward) -> bool:
        """Run it to find out. DDP cannot follow nested ones, as of reentrant checkpointing."""
        passes: set[int] = set()

        def note(_: Tensor) -> None:
            passes.add(torch._C._current_graph_task_id())

        with loss.register_hook(note), self._at_each_gradient(note):
            run(loss)
        return len(passes) == 1

    @contextlib.contextmanager
    def _at_each_gradient(self, hook: Callable[[Tensor], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for parameter in self.parameters:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield


def _custom_functions(loss: Tensor | None) -> frozenset[type]:
    seen: set[Any] = {None}
    waiting: list[Any] = [None if loss is None else loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return frozenset(type(node) for node in seen if isinstance(node, BackwardCFunction))
