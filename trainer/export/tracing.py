"""Traces a task's scores over a model, for batches of any size."""

import builtins
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trainer.export.failures import Untraceable, naming_the_layer
from trainer.export.traced_batch import TracedBatch
from trainer.placement.layouts import Csr
from trainer.tasks import Task

SPARSE_INPUTS = "offsets", "indices", "values"
_MANY_ROWS = 1 << 20  # Operators may set a limit beyond this, to count in 32 bits.


def named_inputs(batch: Any) -> dict[str, Tensor]:
    """Return the tensors that the exported files take for this batch, by name and in order."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if batch.layout == torch.strided:
        return {"inputs": batch}
    offsets, columns, values, _ = Csr.of(batch)
    return dict(zip(SPARSE_INPUTS, (offsets.long(), columns.long(), values), strict=True))


class Scorer(nn.Module):
    """Computes the task's scores from `named_inputs` a batch that is like `example`.

    With `is_dense`, the model gets a sparse batch as a dense matrix, as under `data.layout=dense`.
    """

    def __init__(self, model: nn.Module, task: Task, example: Any, is_dense: bool) -> None:
        super().__init__()
        self.model, self.task, self.is_dense = model, task, is_dense
        self.keys = list(example) if isinstance(example, Mapping) else None
        self.is_sparse = self.keys is None and example.layout != torch.strided
        if self.is_sparse:
            self.width, self.layout = example.shape[1], example.layout

    def forward(self, *inputs: Tensor) -> Any:
        batch: Any = inputs[0]
        if self.keys is not None:
            batch = dict(zip(self.keys, inputs, strict=True))
        elif self.is_sparse:
            batch = TracedBatch(Csr(inputs[0], inputs[1], inputs[2], self.width), self.layout)
            batch = batch.to_dense() if self.is_dense else batch
        with _keeping_free(inputs, self.model):
            return self.task.score_all(self.model, batch)

    def scores(self, batch: Any) -> Any:
        """Score a batch as the run does, with real sparse tensors and the back end's kernels."""
        is_densified = self.is_sparse and self.is_dense
        return self.task.score_all(self.model, batch.to_dense() if is_densified else batch)


def trace(scorer: Scorer, example: Any) -> ExportedProgram:
    """Trace with an example of several rows, since torch takes a size of 0 or 1 to be fixed."""
    inputs = tuple(each.clone() for each in named_inputs(example).values())
    shapes: list[dict[int, Any]]
    rows, entries = Dim("rows"), Dim("entries")
    if scorer.is_sparse:
        shapes = [{0: rows + 1}, {0: entries}, {0: entries}]
    else:  # Another size, such as the length of a text, stays free if the model allows it.
        shapes = [dict.fromkeys(range(each.dim()), Dim.AUTO) | {0: rows} for each in inputs]
    with naming_the_layer(scorer), _with_traceable_len(scorer):
        program = torch.export.export(scorer, inputs, dynamic_shapes=(tuple(shapes),), strict=False)
    program.example_inputs = None  # They may be the user's rows, which would go into the file.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds the paths of the user's files.
    return program


@contextlib.contextmanager
def _keeping_free(inputs: Sequence[Tensor], model: nn.Module) -> Iterator[None]:
    """Stop in a layer that limits the batch's size, since ONNX would not enforce the limit."""

    def check(*_: Any) -> None:
        if any(statically_known_true(each.shape[0] < _MANY_ROWS) for each in inputs):
            raise Untraceable(
                "what it does depends on the number of rows or entries. Replace any loop over "
                "them, and any branch on their number, by operators on the whole batch"
            )

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(check))
        yield
    check()


@contextlib.contextmanager
def _with_traceable_len(scorer: Scorer) -> Iterator[None]:
    """Make `len(x)` mean `x.shape[0]` in the layers' files, as Python's would fix that size."""

    def length(sized: Any) -> int:
        return sized.shape[0] if isinstance(sized, Tensor | TracedBatch) else builtins.len(sized)

    names = {kind.__module__ for layer in scorer.modules() for kind in type(layer).__mro__}
    own = [name for name in names if name.partition(".")[0] != "torch" and name in sys.modules]
    files = [vars(sys.modules[name]) for name in own if "len" not in vars(sys.modules[name])]
    for file in files:
        file["len"] = length
    try:
        yield
    finally:
        for file in files:
            del file["len"]
