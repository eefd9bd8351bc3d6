"""`torch.nn.DataParallel` with its placement enforced, for sparse and nested batches."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import DataError
from trainer.parallel.replicas import replicate
from trainer.placement import (
    DeviceLike,
    concrete,
    device_guard,
    map_tensors,
    place,
    require_on,
    resolve_device_ids,
    tensors_in,
)
from trainer.sparse.shards import shard_sizes, take_shard, take_whole


def _every_gpu_unless(device_ids: Sequence[int] | None) -> list[torch.device]:
    # With no GPU, asking for the first gives the error that says so.
    every = range(max(torch.cuda.device_count(), 1))
    return resolve_device_ids(every if device_ids is None else device_ids)


def parallelize(module: nn.Module, device_ids: Sequence[int] | None = None) -> "DataParallel":
    """Move `module` to `device_ids[0]`, check that all of it arrived, and wrap it."""
    return DataParallel(place(module, _every_gpu_unless(device_ids)[0]), device_ids)


class DataParallel(nn.DataParallel):
    """Splits each call by rows among `device_ids`: all GPUs if None, the CPU if empty.

    It never moves `module`, and refuses one that is not wholly on the first device. That device
    runs `module` itself, so its changes to buffers and attributes last.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        nn.Module.__init__(self)  # torch's own constructor may move the module or drop the ids.
        self.devices = _every_gpu_unless(device_ids)
        require_on(module, self.devices[0])
        self.module, self.dim, self.src_device_obj = module, dim, self.devices[0]
        self.device_ids = [device.index for device in self.devices if device.type == "cuda"]
        output = self.devices[0] if output_device is None else concrete(output_device)
        self.output_device = output.index if output.type == "cuda" else -1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        target = "cpu" if self.output_device == -1 else self.output_device
        return concatenate(self.run_shards(*args, **kwargs), concrete(target), self.dim)

    def run_shards(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Each shard's output, on its own device. A device with no rows sits the call out."""
        home, batch = self.devices[0], (args, kwargs)
        require_on(self.module, home)
        if len(self.devices) == 1:
            shards = {home: take_whole(batch, home)}
        else:
            sizes = shard_sizes(batch, len(self.devices), self.dim) or [0]
            busy = [part for part, size in enumerate(sizes) if size] or [0]
            shards = {
                self.devices[part]: take_shard(batch, sizes, part, self.devices[part], self.dim)
                for part in busy
            }
        calls = {
            device: functools.partial(self._module_on(device), *args, **kwargs)
            for device, (args, kwargs) in shards.items()
        }
        return _run_together(calls, home)

    def _module_on(self, device: torch.device) -> Any:
        home = self.devices[0]
        if device == home:
            return self.module
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules()):
            return self.replicate(self.module, [home.index, device.index])[1]
        return replicate(self.module, device)


def _run_together(calls: Mapping[torch.device, Callable[[], Any]], home: torch.device) -> list[Any]:
    """Run each call in a thread that has the caller's modes and its own current device.

    torch's `parallel_apply` would turn bfloat16 autocast into float16, and bury error messages.
    """
    if len(calls) == 1:
        [(device, call)] = calls.items()
        with device_guard(device):
            return [call()]
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    lowered = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    streams = {device: torch.cuda.current_stream(device) for device in (home, *calls)}

    def run(device: torch.device) -> Any:
        # Set, not guarded: the thread ends here, and must never fall back on GPU 0.
        torch.cuda.set_device(device)
        with (
            torch.cuda.stream(streams[home]),  # Tables are read there.
            torch.cuda.stream(streams[device]),
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            torch.autocast("cuda", lowered) if lowered else contextlib.nullcontext(),
        ):
            try:
                return calls[device]()
            except Exception as error:
                error.add_note(f"Raised in the replica on {device}.")
                raise

    with contextlib.ExitStack() as stack:
        # A pool each, so that no two replicas can end up taking turns in one thread.
        futures = [stack.enter_context(ThreadPoolExecutor(1)).submit(run, each) for each in calls]
    return [future.result() for future in futures]


def concatenate(outputs: Sequence[Any], device: torch.device, dim: int = 0) -> Any:
    """Join like-shaped nests of tensors along `dim`. Scalars become a vector, as in torch."""
    frames = [map_tensors(lambda _: None, output) for output in outputs]
    if any(frame != frames[0] for frame in frames[1:]):
        raise DataError(
            f"the shards' outputs differ in more than their tensors, as in {frames[0]!r} and "
            f"{frames[-1]!r}; return as tensors whatever depends on the rows"
        )
    groups = zip(*(tensors_in(output) for output in outputs), strict=True)
    return map_tensors(lambda _: _join([t.to(device) for t in next(groups)], dim), outputs[0])


def _join(parts: list[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if (layout := parts[0].layout) not in (torch.strided, torch.sparse_coo):
        return torch.cat([part.to_sparse_coo() for part in parts], dim).to_sparse(layout=layout)
    return torch.cat(parts, dim) if parts[0].dim() else torch.stack(parts)
