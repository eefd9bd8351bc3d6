"""Everything that is replaced while a simulation runs, as {owner: {name: replacement}}."""

import functools
import importlib.util
import inspect
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.cuda.comm

from trainer.simulation.core.state import world
from trainer.simulation.cuda import comm, runtime, streams
from trainer.simulation.cuda.generators import Generator
from trainer.simulation.dispatch import gradients, methods, storages, threads
from trainer.simulation.internals import require

Patches = dict[Any, dict[str, Any]]


def patches() -> list[Patches]:
    return [_cuda(), _tensors(), _threads(), _compiler(), _triton(), _private()]


def _cuda() -> Patches:
    count, seed = world.simulation.count, torch.initial_seed()
    devices = {"current_device": runtime.current_device, "device_count": runtime.device_count}
    memory = {
        "empty_cache": lambda: None,
        "mem_get_info": runtime.mem_get_info,
        "memory_stats_as_nested_dict": runtime.memory_stats,
        "reset_peak_memory_stats": runtime.reset_peak_memory_stats,
    }
    queues = {"Event": streams.Event, "Stream": streams.Stream}
    return {
        torch: {**queues, "Generator": Generator},
        torch.cuda: {
            **runtime.refusals(),
            **devices,
            **memory,
            **queues,
            "can_device_access_peer": runtime.can_device_access_peer,
            "current_stream": streams.current_stream,
            "default_generators": tuple(Generator(i).manual_seed(seed) for i in range(count)),
            "default_stream": streams.default_stream,
            "get_device_properties": runtime.get_device_properties,
            "init": world.simulation.refuse_if_forked,
            "is_available": lambda: count > 0,
            "is_current_stream_capturing": lambda: False,
            "set_device": runtime.set_device,
            "set_stream": streams.set_stream,
            "synchronize": streams.synchronize,
        },
        torch.cuda.memory: memory,
        torch.cuda.random: devices,
        # A CUDA build would hand simulated tensors to these libraries.
        torch.backends.cudnn: {"is_acceptable": lambda tensor: False},
        torch.cuda.nccl: {"is_available": lambda tensors: False},
        **{
            module: {"is_nccl_available": lambda: False}
            for module in (torch.distributed, getattr(torch.distributed, "distributed_c10d", None))
            if hasattr(module, "is_nccl_available")
        },
    }


def _tensors() -> Patches:
    function, node = torch.autograd.Function, torch.autograd.function.BackwardCFunction
    ddp = torch.nn.parallel.DistributedDataParallel
    communication = {
        "broadcast": comm.broadcast,
        "broadcast_coalesced": comm.broadcast_coalesced,
        "gather": comm.gather,
        "scatter": comm.scatter,
    }
    return {
        # No function mode sees these calls.
        torch.Tensor: {"record_stream": methods.record_stream, "set_": methods.set_},
        torch.UntypedStorage: {
            "__new__": staticmethod(storages.new),
            "device": property(storages.device),
        },
        torch.cuda.comm: communication,
        torch.nn.parallel.comm: communication,
        ddp: {"__init__": comm.refusing_gpu_modules(ddp.__init__)},
        function: {"apply": gradients.custom_forward(inspect.getattr_static(function, "apply"))},
        node: {"apply": gradients.custom_backward(node.apply)},
    }


def _threads() -> Patches:
    return {
        threading.Thread: {"start": threads.starting_simulated(threading.Thread.start)},
        ThreadPoolExecutor: {"submit": threads.submitting_simulated(ThreadPoolExecutor.submit)},
    }


def _compiler() -> Patches:
    @functools.cache
    def warn_once() -> None:
        logging.getLogger("trainer").warning(
            "torch.compile is not rehearsed: on simulated GPUs the code runs uncompiled."
        )

    def skip(model: Any = None, **options: Any) -> Any:
        warn_once()
        return skip if model is None else model

    return {
        torch: {"compile": skip},
        torch.nn.Module: {"compile": lambda module, *args, **kwargs: warn_once()},
    }


def _triton() -> Patches:
    if importlib.util.find_spec("triton") is None:
        return {}
    from trainer.simulation.cuda import triton_kernels

    return triton_kernels.patches()


def _private() -> Patches:
    run_backward = require("torch.autograd._engine_run_backward")
    push_hooks = require("torch._C._autograd._push_saved_tensors_default_hooks")
    group = require("torch._C._group_tensors_by_device_and_dtype")
    cuda = torch.device("cuda")
    return {
        torch.cuda: {
            # `with torch.cuda.device(...)` calls these.
            "_exchange_device": runtime.exchange_device,
            "_maybe_exchange_device": runtime.exchange_device,
            # Seeding is put off, and activation checkpointing drops a GPU's random state, if not.
            "_initialized": True,
            "_is_in_bad_fork": world.simulation.is_forked,
            # C++ calls this before it first touches a real GPU.
            "_lazy_init": runtime.refusal("This use of CUDA, or this thread,"),
        },
        # DataParallel would keep simulated streams in this cache.
        require("torch.nn.parallel._functions"): {"_streams": None},
        # Hooks, and the forward pass that activation checkpointing repeats, are user code.
        torch.autograd: {
            "_engine_run_backward": gradients.backward_pass(
                threads.with_function_mode(run_backward)
            )
        },
        torch._C._autograd: {
            "_push_saved_tensors_default_hooks": lambda *hooks: push_hooks(
                *map(threads.with_function_mode, hooks)
            )
        },
        torch._C: {
            "_group_tensors_by_device_and_dtype": comm.by_simulated_device(group),
            # torch.accelerator is a thin layer over these.
            "_accelerator_emptyCache": lambda: None,
            "_accelerator_exchangeDevice": runtime.exchange_device,
            "_accelerator_getAccelerator": lambda: cuda,
            "_accelerator_getDeviceCapability": runtime.refusal("get_device_capability"),
            "_accelerator_getDeviceIndex": runtime.current_device,
            "_accelerator_getDeviceStats": runtime.memory_stats,
            "_accelerator_getMemoryInfo": runtime.mem_get_info,
            "_accelerator_getStream": streams.current_stream,
            "_accelerator_isAllocatorInitialized": lambda: True,
            "_accelerator_maybeExchangeDevice": runtime.exchange_device,
            "_accelerator_resetAccumulatedStats": runtime.refusal("Accumulated memory statistics"),
            "_accelerator_resetPeakStats": runtime.reset_peak_memory_stats,
            "_accelerator_setDeviceIndex": runtime.set_device,
            "_accelerator_setStream": streams.set_stream,
            "_accelerator_synchronizeDevice": streams.synchronize,
        },
    }
