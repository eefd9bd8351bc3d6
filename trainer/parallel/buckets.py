"""Dense gradients, averaged over the ranks by torch's DDP while the backward pass goes on.

DDP wraps the parameters and not the model, and is shown only the finished loss. So a task may call
the model as it likes, and a rank may have no rows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self._holder = _Holder(parameters)
        # Looking for unused ones also keeps DDP from reordering its buckets after a step, which
        # would change the order of sums, and so the bits of a resumed run.
        self._ddp: Any = DistributedDataParallel(
            self._holder, find_unused_parameters=True, init_sync=False
        )
        self._may_overlap: bool | None = None  # Not known before a first backward pass.

    def holds_just(self, parameters: Sequence[Tensor]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    def backward(self, loss: Tensor | None, run: Backward) -> None:
        """`run` the backward pass, and leave the mean over ranks in each `.grad`."""
        if loss is not None and not self._may_overlap:
            with self._looking_for_nested_passes(loss):
                run(loss)
            loss = None

        # DDP knows only of the gradients that it has seen arrive, and not of those since cleared.
        has_gradient = [False, True, *(each.grad is not None for each in self.parameters)]
        self._ddp.reducer._get_local_used_map().copy_(torch.tensor(has_gradient, device="cpu"))
        self._holder.anchor.grad = None
        run(self._ddp(loss))

    @contextlib.contextmanager
    def _looking_for_nested_passes(self, loss: Tensor) -> Iterator[None]:
        """Reentrant checkpointing runs a pass within the pass, which DDP cannot follow."""
        passes: set[int] = set()

        def note(_: Any) -> None:
            passes.add(torch._C._current_graph_task_id())

        with contextlib.ExitStack() as stack:
            stack.enter_context(loss.register_hook(note))
            for parameter in self.parameters:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(note))
            yield
        self._may_overlap = len(passes) == 1
