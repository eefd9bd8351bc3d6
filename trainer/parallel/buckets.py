"""Dense gradients, averaged over the ranks by torch's DDP while the backward pass goes on.

DDP wraps the parameters and not the model, and is shown only the finished loss. So a task may call
the model as it likes, and a rank may have no rows.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from trainer.placement.collectives import all_reduce_sum
from trainer.placement.devices import CPU

Backward = Callable[[Tensor], None]


class _Holder(nn.Module):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        # DDP starts at the first gradient, so a rank without a loss needs one too.
        self.anchor = nn.Parameter(parameters[0].detach().real.new_zeros(()))
        # Unless one is outside the loss's graph, DDP advises the user not to look for unused ones.
        self.spare = nn.Parameter(self.anchor.detach().clone())
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor | None) -> Tensor:
        return self.anchor * 0 if loss is None else loss + self.anchor


class _NoGradients(torch.autograd.Function):
    """Reaches each parameter with no gradient, which takes no memory."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class Buckets:
    def __init__(self, parameters: Sequence[Tensor], hosts: Any) -> None:
        self.parameters, self._hosts = list(parameters), hosts
        self._holder = _Holder(parameters)
        # Looking for unused ones also keeps DDP from reordering its buckets after a step, which
        # would change the order of sums, and so the bits of a resumed run.
        self._ddp: Any = DistributedDataParallel(
            self._holder, find_unused_parameters=True, init_sync=False
        )
        # Keyed by a graph's custom functions, as any of them might run a nested backward pass.
        self._may_overlap: dict[frozenset[type], bool] = {frozenset(): True}
        self._is_our_pass = False  # As opposed to one that the task runs for itself.
        self._passes: set[int] = set()  # The backward passes in which a gradient has arrived.
        self._sparse: dict[Tensor, Tensor] = {}
        self._seen: set[Tensor] = set()  # DDP counts on a gradient for these in this step.
        self._stand_ins: set[Tensor] = set()
        self._exchanged: set[Tensor] = set()  # Those that the present exchange has reached.
        self._step_hooks = contextlib.ExitStack()
        self._hooks = [p.register_post_accumulate_grad_hook(self._arrived) for p in parameters]

    def close(self) -> None:
        self._step_hooks.close()
        for hook in self._hooks:
            hook.remove()

    def holds_exactly(self, parameters: Sequence[Tensor]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    def _arrived(self, parameter: Tensor) -> None:
        """Note a new gradient. This runs just before DDP's own hook, which takes no sparse one."""
        self._passes.add(torch._C._current_graph_task_id())
        self._exchanged.add(parameter)
        if self._is_our_pass:
            self._set_sparse_aside(parameter)
        if parameter.grad is not None:
            self._seen.add(parameter)
        elif parameter in self._seen:
            self._stand_in_for(parameter)

    def _stand_in_for(self, parameter: Tensor) -> None:
        """Put zeros in place of a gradient that DDP saw and the task cleared, until one arrives."""

        def give_way(grad: Tensor | None) -> None:
            if grad is not None and parameter in self._stand_ins:
                self._stand_ins.remove(parameter)
                parameter.grad = None

        parameter.grad = torch.zeros_like(parameter)
        self._stand_ins.add(parameter)
        self._step_hooks.enter_context(parameter.register_hook(give_way))

    def _set_sparse_aside(self, parameter: Tensor) -> None:
        if (grad := parameter.grad) is not None and grad.is_sparse:
            earlier = self._sparse.get(parameter)
            self._sparse[parameter] = grad if earlier is None else grad + earlier
            parameter.grad = None

    def accumulate(self, loss: Tensor, run: Backward) -> None:
        """`run` a backward pass that exchanges nothing."""
        self._is_our_pass = True
        try:
            run(loss)
        finally:
            self._is_our_pass = False

    def backward(self, loss: Tensor | None, run: Backward) -> dict[Tensor, Tensor] | None:
        """`run` a step's last backward pass, and leave the mean over ranks in each `.grad`.

        Sparse gradients are left out. If any rank had one, this rank's are returned.
        """
        functions = _custom_functions(loss)
        if loss is not None and not self._may_overlap.get(functions):
            self._may_overlap[functions] = self._is_single_pass(loss, run)
            loss = None
        for parameter in self.parameters:
            self._set_sparse_aside(parameter)
            if parameter.grad is None and parameter in self._seen:
                self._stand_in_for(parameter)

        any_sparse, *any_dense = self._exchange(loss, run)
        for parameter, has_gradient in zip(self.parameters, any_dense, strict=True):
            if not has_gradient:
                parameter.grad = None
        self._step_hooks.close()
        sparse, self._sparse, self._seen, self._stand_ins = self._sparse, {}, set(), set()
        self._passes.clear()
        return sparse if any_sparse else None

    def _exchange(self, loss: Tensor | None, run: Backward) -> list[int]:
        """Run backward in DDP. Count the ranks with a sparse gradient, then with each dense one."""
        counts = torch.zeros(1 + len(self.parameters), dtype=torch.int32, device=CPU)
        has_counted = False

        def count() -> None:
            nonlocal has_counted
            dense = [p.grad is not None and p not in self._stand_ins for p in self.parameters]
            counts.copy_(torch.tensor([bool(self._sparse), *dense], device=CPU))
            all_reduce_sum(counts, self._hosts)
            has_counted = True

        # Count once all gradients exist, so that its time hides in DDP's wait for their sums.
        engine, anchor = torch.autograd.Variable._execution_engine, self._holder.anchor
        anchor.grad, self._exchanged = None, set()
        # If a parameter has had no gradient here, the host waits for DDP to ask the other ranks.
        spare = self._holder.spare
        spare.backward(spare.detach())
        with anchor.register_hook(lambda _: engine.queue_callback(count)):
            self.accumulate(root := self._ddp(loss), run)
        if not has_counted:  # The pass ran out of memory, and the other ranks wait for its buckets.
            self._reach_the_rest(root, run)
            count()
        return counts.tolist()

    def _reach_the_rest(self, root: Tensor, run: Backward) -> None:
        """Let DDP hear of each parameter that it still expects from an unfinished pass."""
        anchor = self._holder.anchor
        used = {node.variable for node in _graph_of(root) if hasattr(node, "variable")}
        waiting = [each for each in self.parameters if each in used and each not in self._exchanged]
        if waiting := waiting + [anchor] * (anchor.grad is None):
            self.accumulate(_NoGradients.apply(*waiting), run)

    def _is_single_pass(self, loss: Tensor, run: Backward) -> bool:
        """Run backward to see if passes nest, as with reentrant checkpoints. DDP allows one."""
        self._passes.clear()
        with loss.register_hook(lambda _: self._passes.add(torch._C._current_graph_task_id())):
            self.accumulate(loss, run)
        return len(self._passes) == 1


def _custom_functions(loss: Tensor | None) -> frozenset[type]:
    return frozenset(type(node) for node in _graph_of(loss) if isinstance(node, BackwardCFunction))


def _graph_of(loss: Tensor | None) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [None if loss is None else loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen
