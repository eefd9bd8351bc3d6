"""The device and memory queries of `torch.cuda`."""

import inspect
from typing import Any, NamedTuple, NoReturn

import torch

from trainer.simulation.core.messages import not_simulated
from trainer.simulation.core.state import gpu_index, world

# These only call functions that are simulated, or ask about the build.
_WORK_UNCHANGED = """
    get_arch_list get_device_capability get_device_name get_gencode_flags get_rng_state
    get_rng_state_all initial_seed is_bf16_supported is_initialized is_tf32_supported manual_seed
    manual_seed_all max_memory_allocated max_memory_reserved memory_allocated memory_reserved
    memory_stats seed seed_all set_rng_state set_rng_state_all stream
"""
_REFUSED_CLASSES = ("CUDAGraph", "ExternalStream", "MemPool", "graph")


class DeviceProperties(NamedTuple):
    total_memory: int
    name: str = "Simulated GPU"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 1


def device_count() -> int:
    return world.simulation.count


def current_device() -> int:
    world.simulation.refuse_if_forked()
    return world.thread.current


def exchange_device(device: Any) -> int:
    """Set the thread's device and return the last one. A negative index does nothing."""
    if isinstance(device, int) and device < 0:
        return -1
    previous, world.thread.current = current_device(), gpu_index(device)
    return previous


def set_device(device: Any) -> None:
    exchange_device(device)


def get_device_properties(device: Any = None) -> DeviceProperties:
    gpu_index(device)
    return DeviceProperties(world.simulation.memory)


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    return gpu_index(device) != gpu_index(peer_device)


def memory_stats(device: Any = None) -> dict[str, Any]:
    """No allocator keeps freed blocks here, so what is reserved is what is allocated."""
    live, peak = world.simulation.usage(gpu_index(device))
    kinds = "allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"
    return {kind: {"all": {"current": live, "peak": peak}} for kind in kinds}


def reset_peak_memory_stats(device: Any = None) -> None:
    world.simulation.reset_peak(gpu_index(device))


def mem_get_info(device: Any = None) -> tuple[int, int]:
    simulation, index = world.simulation, gpu_index(device)
    simulation.open_context(index, "memory query")
    return simulation.memory - simulation.usage(index)[0], simulation.memory


def refusal(what: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_simulated(what)

    return refuse


def refusals() -> dict[str, Any]:
    """A refusal for each function of `torch.cuda` that would otherwise reach the real driver."""
    refused = {}
    for name in set(torch.cuda.__all__) - set(_WORK_UNCHANGED.split()):
        if name in _REFUSED_CLASSES:  # Still classes, for annotations and isinstance.
            refused[name] = type(name, (), {"__init__": refusal(f"torch.cuda.{name}")})
        elif inspect.isfunction(getattr(torch.cuda, name, None)):
            refused[name] = refusal(f"torch.cuda.{name}")
    return refused
