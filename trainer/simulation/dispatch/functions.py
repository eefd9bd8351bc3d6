"""The function mode, which takes `device=` out of each call so that torch sees only the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.simulation import internals
from trainer.simulation.core.ledger import CPU
from trainer.simulation.core.state import device_index, placing, world
from trainer.simulation.core.tags import first_gpu, index_of, tag_of
from trainer.simulation.dispatch import autocast, rules
from trainer.simulation.dispatch.methods import OVERRIDES
from trainer.simulation.dispatch.transfers import move, pin, returning_grad
from trainer.simulation.kernels import choices, higher_order, libraries

__tracebackhide__ = True  # pytest then ends a traceback at the user's line.
Function = Callable[..., Any]

_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_FROM_PARTS = {
    torch.sparse_coo_tensor,
    torch.sparse_csr_tensor,
    torch.sparse_csc_tensor,
    torch.sparse_bsr_tensor,
    torch.sparse_bsc_tensor,
    torch.sparse_compressed_tensor,
}
_LIBRARY_CALLS: dict[Any, Function] = {
    **dict.fromkeys(libraries.RECURRENT, libraries.recurrent),
    **{each: functools.partial(libraries.fourier, each.__name__) for each in libraries.FOURIER},
}
_METADATA = {"__get__", "__set__", "size", "dim", "numel", "__len__", "__hash__", "stride"}


class Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not world.running or internals.is_faking():  # A thread may outlive its simulation.
            return func(*args, **kwargs)
        for kind in types:
            if not issubclass(kind, Tensor):
                with self:  # Its handler is user code, which torch would run outside this mode.
                    result = kind.__torch_function__(func, types, args, kwargs)
                if result is not NotImplemented:
                    return result
        if override := OVERRIDES.get(func):
            return override(*args, **kwargs)
        if getattr(func, "__name__", None) in _METADATA:
            return func(*args, **kwargs)
        if "device" in kwargs and internals.is_passed_on(func):  # To C++, every GPU is "cpu".
            return func(*args, **kwargs)
        if formula := higher_order.FORMULAS.get(func):
            with self:  # The functions among the arguments are user code.
                return formula(*args, **kwargs)
        if func in _LIBRARY_CALLS and first_gpu((*args, *kwargs.values())) != CPU:
            return _LIBRARY_CALLS[func](lambda *a, **k: _compute(func, a, k), *args, **kwargs)
        if kwargs.get("pin_memory"):
            return pin(_route(func, args, {**kwargs, "pin_memory": False}))
        return _route(func, args, kwargs)


def making_wrapper(make: Function) -> Any:
    """Keep a wrapper subclass on the CPU. It reports the device of the tensors that it holds."""

    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        device = kwargs.get("device")
        if device is not None and not internals.is_faking() and device_index(device) is not None:
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return staticmethod(wrapper)


def _route(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None and func in internals.FACTORIES:
        device = _default_device()
    index = None if device is None else device_index(device)
    if index is not None:
        kwargs = {**kwargs, "device": "cpu"}
    elif device is None and func is Tensor.new_tensor:
        index = index_of(args[0])

    if func in _FROM_DATA:
        return _from_data(func, args, kwargs, index)
    if func in _FROM_PARTS:
        return _from_parts(func, args, kwargs, index)
    if index is not None or func in internals.FACTORIES:
        # Without device=, torch.arange(n) is on the CPU even if n is on a GPU.
        with placing(CPU if index is None else index, forced=True):
            return func(*args, **kwargs)
    return _compute(func, args, kwargs)


def _default_device() -> torch.device | None:
    """Return the device of `torch.set_default_device`, whose mode runs only after this one."""
    modes = reversed(internals.function_modes())
    return next((mode.device for mode in modes if isinstance(mode, internals.DeviceContext)), None)


def _compute(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func`, placing its temporaries with its arguments, as torch sees only CPU tensors."""
    index = first_gpu((*args, *kwargs.values()))
    with placing(index):
        if index == CPU:
            return func(*args, **kwargs)
        if len(args) > 1:
            args = [returning_grad(value) if _is_host_scalar(value) else value for value in args]
        is_autocast = internals.is_any_autocast_enabled()  # Asked first: the key would count.
        with internals.set_key_excluded(choices.KEY, False), internals.include_key(choices.KEY):
            if is_autocast:
                with autocast.as_on_a_gpu():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)


def _is_host_scalar(value: Any) -> bool:
    with internals.no_function_modes():
        return isinstance(value, Tensor) and value.dim() == 0 and index_of(value) == CPU


def _from_data(func: Function, args: Any, kwargs: dict[str, Any], index: int | None) -> Tensor:
    """Build a tensor on the CPU, then copy it to the GPU, as it may share memory with the data."""
    with placing(CPU):
        result = func(*args, **kwargs)
    if index is None or index_of(result) == index:
        return result
    if kwargs.get("requires_grad"):  # A new leaf.
        return move(result.detach(), index).requires_grad_()
    return move(result, index)


def _from_parts(func: Function, args: Any, kwargs: dict[str, Any], index: int | None) -> Tensor:
    """Build a sparse tensor. Its parts' devices are checked here, as no operator sees them all."""
    if index is not None:
        args = [_moved(value, index) for value in args]
        kwargs = {name: _moved(value, index) for name, value in kwargs.items()}
    named = [*((f"argument {i + 1}", value) for i, value in enumerate(args)), *kwargs.items()]
    parts = [rules.Operand(name, t, tag_of(t)) for name, t in named if isinstance(t, Tensor)]
    if len({part.tag.index for part in parts}) > 1:
        raise rules.mixed_devices(func.__name__, parts)
    if index is None:
        index = parts[0].tag.index if parts else CPU
    with placing(index):
        return func(*args, **kwargs)


def _moved(value: Any, index: int) -> Any:
    if hasattr(value, "__array_interface__") and value.ndim:
        with placing(CPU):
            value = torch.as_tensor(value, device="cpu")
    return move(value, index) if isinstance(value, Tensor) else value
