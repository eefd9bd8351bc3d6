"""The keys under `trainer.` and `gpus.` in a config, which are also keywords of `Trainer`."""

import math
from dataclasses import dataclass, fields
from typing import TypedDict

from trainer.errors import ConfigError, require_whole_number
from trainer.utils.sizes import parse_size

DEFAULT_EPOCHS = 30
PRECISIONS = "fp32", "bf16", "fp16"
BACKENDS = "auto", "torch", "triton"
# These leave a single step as it is. Any other, once set, rules out compiled steps and,
# unless `TrainStep` says otherwise, fused tables.
_AROUND_THE_STEP = (
    *("max_epochs", "max_steps", "max_time", "limit_batches", "patience", "monitor", "direction"),
    *("eval_every", "checkpoint_every", "keep_best", "save_frozen_once", "sanity_batches"),
    *("backend", "deterministic", "collective_timeout", "shutdown_timeout", "check_shards"),
    *("start_at_constant", "sync_batch_norm", "scheduler_interval", "profile", "cuda_graph"),
)


class SettingKeywords(TypedDict, total=False):
    """The fields of `Settings`, in the form that an editor shows for `Trainer`'s keywords."""

    max_epochs: int | None
    max_steps: int | None
    accumulate: int
    clip_norm: float | None
    precision: str
    checkpoint_every: int | None
    eval_every: int | None
    monitor: str
    direction: str | None
    patience: int | None
    compile: bool
    backend: str
    cuda_graph: bool
    collective_timeout: int | None
    shutdown_timeout: int | None
    max_time: float | None
    limit_batches: int | None
    sanity_batches: int
    keep_best: int
    save_frozen_once: bool
    ema_decay: float | None
    deterministic: bool
    check_shards: bool
    start_at_constant: bool
    micro_batch: int | None
    sync_batch_norm: bool
    scheduler_interval: str
    profile: int | None


@dataclass
class Settings:
    """The loop's options. The text under each is its entry in the manual's list of keys."""

    max_epochs: int | None = None
    """The most epochs. With no `max_steps` either, it is 30."""
    max_steps: int | None = None
    """The most optimizer steps."""
    accumulate: int = 1
    """Batches in a step. An epoch's last step may have fewer."""
    clip_norm: float | None = None
    """The largest norm of all gradients together. The history then has `train_grad_norm`."""
    precision: str = "fp32"
    """Or `bf16`, or `fp16` with loss scaling. Sparse products stay in float32."""
    checkpoint_every: int | None = None
    """Steps between saves, besides the save at each evaluation."""
    eval_every: int | None = None
    """Steps between evaluations. `null` evaluates after each epoch."""
    monitor: str = "loss"
    """The validation metric that chooses the best weights. While it is undefined, the loss does."""
    direction: str | None = None
    """Whether the monitor is best at its `min` or `max`. `null` asks the metric."""
    patience: int | None = 5
    """Stop after this many evaluations with no improvement. `null` never does."""
    compile: bool = False
    """`torch.compile` the model, but for sparse layers. On several GPUs it needs `strategy=ddp`."""
    backend: str = "auto"
    """The kernels for a GPU: `torch` or `triton`. `auto` is `torch`. The CPU always uses numba."""
    cuda_graph: bool = False
    """Capture the step as a CUDA graph, and replay it. `backend=auto` is then `triton`."""
    collective_timeout: int | None = None
    """Seconds that a rank waits for the others before the job fails. `null` is 30 minutes."""
    shutdown_timeout: int | None = None
    """Seconds that the command's ranks get to save after a signal. `null` is 30."""
    max_time: float | None = None
    """Seconds after which the run saves and stops, to be resumed."""
    limit_batches: int | None = None
    """The most batches in each epoch and evaluation, for a quick trial."""
    sanity_batches: int = 2
    """Validation batches to try before the first step. 0 also leaves untrained weights unscored."""
    keep_best: int = 1
    """How many of the best checkpoints to keep."""
    save_frozen_once: bool = False
    """Write frozen weights once for the run, and not into each checkpoint."""
    ema_decay: float | None = None
    """Evaluate, choose and predict with a moving average of the weights, which has this decay."""
    deterministic: bool = False
    """Use only repeatable kernels, as an exact resume needs on a GPU. It may be slower."""
    check_shards: bool = True
    """On several devices, refuse a loss that depends on how the batch is divided."""
    start_at_constant: bool = True
    """Start a new bundled model at the best constant, and not with an output bias of 0."""
    micro_batch: int | None = None
    """The most rows in one pass on a device. `null` is all. It is halved if memory runs out."""
    sync_batch_norm: bool = False
    """Batch norm takes its statistics from the whole batch, and not from each device's shard."""
    scheduler_interval: str = "step"
    """What a scheduler counts: each optimizer `step`, or each `epoch`."""
    profile: int | None = None
    """Record this many steps with torch's profiler, after the first two, in `profile.json`."""

    def __post_init__(self) -> None:
        counts = "max_epochs max_steps accumulate checkpoint_every eval_every patience"
        counts += " collective_timeout shutdown_timeout limit_batches keep_best micro_batch profile"
        for name in counts.split():
            value = getattr(self, name)
            if value is not None or name in ("accumulate", "keep_best"):
                require_whole_number(f"trainer.{name}", value)
        require_whole_number("trainer.sanity_batches", self.sanity_batches, low=0)
        self._require_below("clip_norm", math.inf, "a number above 0")
        self._require_below("max_time", math.inf, "a number of seconds above 0")
        self._require_below("ema_decay", 1, "a number between 0 and 1, such as 0.999")
        for name in (each.name for each in fields(self) if each.type is bool):
            if (value := getattr(self, name)) not in (True, False):
                raise ConfigError(f"trainer.{name} is {value!r}; give true or false")
        if self.precision not in PRECISIONS:
            raise ConfigError(f"trainer.precision is {self.precision!r}; give fp32, bf16 or fp16")
        if self.backend not in BACKENDS:
            raise ConfigError(f"trainer.backend is {self.backend!r}; give auto, torch or triton")
        if (interval := self.scheduler_interval) not in ("step", "epoch"):
            raise ConfigError(f"trainer.scheduler_interval is {interval!r}; give step or epoch")
        if self.direction not in (None, "min", "max"):
            raise ConfigError(f"trainer.direction is {self.direction!r}; give min or max")

    def _require_below(self, name: str, limit: float, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and not (hasattr(value, "__float__") and 0 < value < limit):
            raise ConfigError(f"trainer.{name} is {value!r}; give {wanted}")

    @property
    def epochs(self) -> int | None:
        """The limit on epochs. The default one holds only if there is no other limit."""
        return self.max_epochs or (None if self.max_steps else DEFAULT_EPOCHS)

    @property
    def gpu_backend(self) -> str:
        """The value of `backend`. To ask for a graph is to ask for the kernels that it needs."""
        return "triton" if self.cuda_graph and self.backend == "auto" else self.backend

    @property
    def monitored(self) -> str:
        """The monitor's name among an evaluation's metrics."""
        return self.monitor.removeprefix("val_")

    def changes_to_the_step(self) -> list[str]:
        """List the settings that act within a step, and are not at their defaults."""
        within = [each for each in fields(self) if each.name not in _AROUND_THE_STEP]
        return [each.name for each in within if getattr(self, each.name) != each.default]

    def total_steps(self, batches: int | None) -> int | None:
        """The most steps that a run can take, if that is known."""
        limits = [self.max_steps] if self.max_steps else []
        if self.epochs and batches:
            limits.append(self.epochs * math.ceil(batches / self.accumulate))
        return min(limits, default=None)

    def schedule_length(self, batches: int | None, every: int) -> int | None:
        """How often the scheduler will step, of an optimizer that takes one step in `every`."""
        steps = self.total_steps(batches)
        if self.scheduler_interval == "step":
            return steps and max(steps // every, 1)
        if steps and batches:
            return math.ceil(steps / math.ceil(batches / self.accumulate))
        return self.epochs

    def evaluates_at(self, step: int) -> bool:
        return self.eval_every is not None and step % self.eval_every == 0

    def saves_at(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def next_pause(self, step: int) -> int | None:
        """The first step after `step` at which to evaluate, save or stop, epochs' ends apart."""
        pauses = [self.max_steps] if self.max_steps else []
        for every in (self.eval_every, self.checkpoint_every):
            if every is not None:
                pauses.append((step // every + 1) * every)
        return min(pauses, default=None)


@dataclass(frozen=True)
class Gpus:
    """The keys under `gpus.`, which say what to pick when there are no `device_ids`."""

    count: int | None = None
    """How many GPUs to pick. `null` is one, or the CPU on a machine that has none."""
    free: str | None = None
    """The memory that each must have free, as in `20GiB`."""
    wait: float = 0
    """Seconds to wait in line for GPUs that no run holds. With 0, a run shares one if it must."""

    def __post_init__(self) -> None:
        if self.count is not None:
            require_whole_number("gpus.count", self.count)
        if self.free is not None:
            parse_size(self.free, "gpus.free")
        if type(self.wait) not in (int, float) or not self.wait >= 0:
            raise ConfigError(f"gpus.wait is {self.wait!r}; give a number of seconds from 0")

    @property
    def free_bytes(self) -> int | None:
        return None if self.free is None else parse_size(self.free, "gpus.free")
