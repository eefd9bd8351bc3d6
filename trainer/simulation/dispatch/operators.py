"""The dispatch mode: check each operator's operands, run it on the CPU, tag its results."""

import re
from typing import Any

import torch

from trainer.simulation import internals
from trainer.simulation.core.ledger import CPU
from trainer.simulation.core.messages import not_simulated
from trainer.simulation.core.state import world
from trainer.simulation.core.tags import Tag, inherit_origin, size_of, stamp, tag_of, tensors_in
from trainer.simulation.cuda import generators
from trainer.simulation.dispatch import rules
from trainer.simulation.dispatch.rules import Operand, Operator
from trainer.simulation.dispatch.transfers import record_copy

Arguments = dict[str, Any]
Place = tuple[int, bool]  # A device, and whether it is only a guess.

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_COPIES = {"copy_", "_foreach_copy_", "copy_sparse_to_sparse_"}


class Operators(internals.PlainDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented  # A wrapper subclass goes first; its inner tensors come back.
        with internals.no_function_modes():
            if not world.running:  # A thread that has outlived its simulation.
                return func(*args, **kwargs)
            op = rules.operator(func)
            if op.is_composite:  # Autograd takes these apart, so without it they arrive whole.
                with self:
                    return internals.run_composite(func, args, kwargs)
            if (device := kwargs.get("device")) is not None and device.type == "cuda":
                raise not_simulated(f"This way of calling {op.name} on a GPU")
            if op.name == "lift_fresh":
                return _adopt(args[0])
            arguments = dict(zip(op.arguments, args, strict=False), **kwargs)
            if op.name.startswith("_foreach_"):
                return _run_foreach(op, arguments, func, args, kwargs)
            return _run(op, arguments, func, args, kwargs)


def _run(op: Operator, arguments: Arguments, func: Any, args: Any, kwargs: Any) -> Any:
    operands = _operands(arguments)
    index, loose = _place(op, arguments, operands)
    if index != CPU and rules.waits(op, arguments):
        world.simulation.record_wait()
    if world.thread.forced and world.thread.ambient is not None:
        index, loose = world.thread.ambient, False
    if index != CPU and op.launches:
        world.simulation.record_launch()

    try:
        if op.is_random:
            result = generators.draw(func, args, kwargs, index)
        else:
            result = func(*args, **kwargs)
    except RuntimeError as error:
        # A request too large for the host as well should still fail in CUDA's words.
        if index != CPU and (size := re.search(r"you tried to allocate (\d+) bytes", str(error))):
            world.simulation.allocate(index, int(size[1]))
            world.simulation.free(index, int(size[1]))
        raise

    if op.namespace == "c10d":
        _finish_collective(operands, result, index)
    elif op.name == "_pack_padded_sequence":
        stamp(result[1], CPU)  # The batch sizes.
    _stamp_results(op, arguments, result, (index, loose))
    if op.name == "_to_copy":
        inherit_origin(result, operands[0].tag)
    return result


def _run_foreach(op: Operator, arguments: Arguments, func: Any, args: Any, kwargs: Any) -> Any:
    """Each position in the lists has a device of its own."""
    lanes = [
        {name: value[i] if isinstance(value, list) else value for name, value in arguments.items()}
        for i in range(len(args[0]))
    ]
    places = [_place(op, lane, _operands(lane)) for lane in lanes]
    if any(index != CPU for index, _ in places):
        world.simulation.record_launch()
    result = func(*args, **kwargs)
    for i, (lane, place) in enumerate(zip(lanes, places, strict=True)):
        _stamp_results(op, lane, result and result[i], place)
    return result


def _operands(arguments: Arguments) -> list[Operand]:
    operands = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            operands.append(Operand(name, value, tag_of(value)))
        elif isinstance(value, list):
            operands += [Operand(name, tensor, tag_of(tensor)) for tensor in tensors_in(value)]
    return operands


def _place(op: Operator, arguments: Arguments, operands: list[Operand]) -> Place:
    """Where the operator runs. Raises if CUDA would refuse these operands together."""
    placed = [operand for operand in operands if not operand.tag.loose]
    if op.name in _COPIES and len(placed) == 2:
        target, source = placed
        record_copy(source.tag, target.tag, target.tensor, arguments.get("non_blocking", False))
        return target.tag.index, False

    if op.name == "_pack_padded_sequence" and tag_of(arguments["lengths"]).index != CPU:
        problem = "'lengths' argument should be a 1D CPU int64 tensor."
        raise rules.misplaced(problem, "Pass lengths.cpu().", lengths=arguments["lengths"])

    binding = [operand for operand in placed if rules.binds(op, operand)]
    if binding:
        index = binding[0].tag.index
        if any(operand.tag.index != index for operand in binding):
            raise rules.mixed_devices(op.name, binding)
        world.thread.last = index
        for _, tensor, tag in operands:
            if tag.loose:
                stamp(tensor, index)
            elif tag.index != index and "indices" in arguments and tensor.dim() > 0:
                record_copy(tag, Tag(index), tensor)  # CUDA uploads indices that are on the CPU.
        return index, False

    if len(placed) < len(operands):
        return next(operand.tag.index for operand in operands if operand.tag.loose), True
    if operands:
        return CPU, False
    thread = world.thread
    return (thread.last, True) if thread.ambient is None else (thread.ambient, False)


def _adopt(tensor: torch.Tensor) -> torch.Tensor:
    """Place a tensor that torch has just filled from Python data, such as a list of indices."""
    index = CPU if world.thread.ambient is None else world.thread.ambient
    stamp(tensor, index)
    if tensor.dim() > 0:
        record_copy(Tag(CPU), Tag(index), tensor)
    return tensor


def _stamp_results(op: Operator, arguments: Arguments, result: Any, place: Place) -> None:
    # In-place operators may resize their operand or, if it is sparse, swap its storages.
    for tensor in tensors_in([result, *map(arguments.get, op.written)]):
        stamp(tensor, *place)


def _finish_collective(operands: list[Operand], result: Any, index: int) -> None:
    if index == CPU:
        return
    sent = [operand.tensor for operand in operands if not operand.argument.startswith("output")]
    world.simulation.record_collective(sum(map(size_of, sent)))
    if sparse := [tensor for tensor in sent if tensor.is_sparse]:
        # gloo gives a sparse tensor new storages from a thread of its own.
        torch.distributed.Work.unbox(result[-1]).wait()
        for tensor in sparse:
            stamp(tensor, index)
