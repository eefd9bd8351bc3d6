"""Every config key, with its type and its default, and the filling in of what a config leaves out.

Hydra accepts any key after a `+`; `parse` does not.
"""

import dataclasses
import functools
import importlib
import inspect
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml

from trainer.errors import ConfigError, require_whole_number, suggest
from trainer.loop.settings import Gpus, Settings
from trainer.utils.redaction import without_secrets

PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package when installed from a wheel, and beside it in a checkout.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
SCHEMA = "schema"  # The name of `default_keys` in the defaults list of conf/config.yaml.

GROUPS = ("data", "task", "model", "optimizer", "scheduler", "logger")
Component = dict[str, Any]  # `_target_`, and its arguments.
Source = str | list[Any] | dict[str, Any] | None
T = TypeVar("T")
Plain = dict[str, Any]
# Unless they are set, the data or the model settles these.
FOUND_LATER = ("target_mean", "target_scale", "by_field")


@dataclass(frozen=True)
class Data:
    """The keys under `data.` that every kind of data has."""

    train: Source = None
    """A path, a glob or a list of them; with `data=torch`, a `_target_`."""
    val: Source = None
    """Likewise, or several by name. Without it, rows are held out of `data.train`."""
    test: Source = None
    """Likewise. It is scored once, with the best weights."""
    batch_size: int = 256
    """Rows in a batch, over all devices and ranks together."""
    shuffle: bool = True
    """Shuffle the training rows in each epoch."""
    drop_last: bool = False
    """Leave out a short last training batch, as batch norm needs if that has one row."""
    layout: Literal["csr", "coo", "dense"] = "csr"
    """What the model receives from a data file: `csr`, `coo` or `dense`."""
    resident: bool | None = None
    """Keep the data on each GPU. `null` keeps a set that takes up to 1/4 of the free memory."""
    val_fraction: float = 0.1
    """The share to hold out. With 0 there is no early stopping, and the last weights are best."""
    val_split: Literal["stratified", "random", "tail"] = "stratified"
    """`stratified` keeps the classes in proportion. Or `random`, or `tail` for the last rows."""
    refit: bool = False
    """With `checkpoint=`, fit the encoding and the classes again."""
    grow: bool | None = None
    """With `checkpoint=`, give new features new rows. `null` does so if the model can grow."""
    reader: Component = field(default_factory=dict)  # All other keys under `data`.

    def __post_init__(self) -> None:
        require_whole_number("data.batch_size", self.batch_size)
        if not 0 <= self.val_fraction < 1:
            raise ConfigError(f"data.val_fraction is {self.val_fraction}; it must lie in [0, 1)")


DATA_KEYS = [each.name for each in dataclasses.fields(Data) if each.name != "reader"]


@dataclass(frozen=True)
class Config:
    """A run's whole config. The text under a key is its entry in the manual's list of keys."""

    data: Data
    task: Component
    model: Component
    optimizer: Component | None = None
    scheduler: Component | None = None
    param_groups: list[Any] = field(default_factory=list)
    """Options by parameter name, as in `[{match:"*bias",lr:0.01}]`. The first match wins."""
    optimizers: dict[str, Any] = field(default_factory=dict)
    """Several optimizers that take turns, by name."""
    logger: Component | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    """Your callbacks, each a `_target_` under a name of its own."""
    trainer: Settings = field(default_factory=Settings)
    mode: Literal["train", "evaluate", "predict", "export", "inspect"] = "train"
    """Or `evaluate`, `predict`, `export` or `inspect`, which use `checkpoint`."""
    device_ids: Any = None
    """GPUs in order, within `CUDA_VISIBLE_DEVICES`. `null` picks free ones; `[]` is the CPU."""
    gpus: Gpus = field(default_factory=Gpus)
    place: Any = None
    """Devices for submodules, by name or pattern, as in `{first:cpu}`. `auto` chooses them."""
    strategy: str = "dp"
    """`dp` is a thread for each GPU, and `ddp` a process for each."""
    shard: str | None = None
    """With `ddp`: `tables` divides each table among the ranks, and `all` dense weights too."""
    shard_blocks: list[Any] | None = None
    """With `shard=all`, the blocks that are gathered one at a time."""
    processes: int | None = None
    """The number of CPU ranks, with `strategy=ddp`."""
    simulate: bool | Literal["shapes"] = False
    """Run on simulated GPUs. With `shapes`, only say whether the run would fit them."""
    seed: int = 0
    """Seeds the weights, the validation split, the order of rows and dropout."""
    checkpoint: str | None = None
    """A file, or a run's folder for its `best.pt`: the model to use or to train further."""
    resume: str | None = None
    """A file, a run's folder for its `last.pt`, or `auto`: the run to go on with."""
    data_dir: str = "data"
    """Where the shipped experiments look for their files."""
    allow: list[Any] = field(default_factory=list)
    """Paths to code of your own that a checkpoint may use."""
    top_labels: int | None = None
    """Limits `predictions.csv` to each row's best few labels."""
    predictions: Literal["csv", "parquet"] = "csv"
    """The format of what `mode=predict` writes: `csv` or `parquet`."""
    vars: dict[str, Any] = field(default_factory=dict)
    """Keys of your own, for interpolations such as `${vars.width}` and for a sweep's table."""

    def __post_init__(self) -> None:
        # Imported late, so that keys can be looked up here without torch.
        from trainer.loop.devices import check_place
        from trainer.parallel.blocks import check_blocks
        from trainer.parallel.strategies import strategy_named
        from trainer.placement.devices import check_device_ids

        strategy_named(self.strategy, self.shard)
        check_blocks(self.shard_blocks, self.shard)
        check_place(self.place, self.is_distributed, self.shard)
        if self.device_ids is not None:
            check_device_ids(self.device_ids)
        if not 0 <= self.seed < 2**32:
            raise ConfigError(f"seed is {self.seed}; it must lie in [0, 2**32)")
        if self.processes is not None and (
            not self.is_distributed or self.device_ids or self.processes < 1
        ):
            raise ConfigError(
                f"processes={self.processes} counts CPU ranks, from 1; "
                "it needs strategy=ddp, and no GPU in device_ids"
            )
        if self.top_labels is not None:
            require_whole_number("top_labels", self.top_labels)
        if self.processes:
            object.__setattr__(self, "device_ids", [])  # The ranks are on the CPU.
        if self.mode != "train" and self.checkpoint is None:
            raise ConfigError(f"mode={self.mode} needs checkpoint=RUN_DIR, or checkpoint=FILE")
        is_new = self.mode == "train" and self.resume is None
        if self.data.grow and is_new and (self.data.refit or not self.checkpoint):
            raise ConfigError(
                "data.grow=true adds to the encoding of an earlier run; it needs "
                "checkpoint=RUN_DIR, and data.refit=false"
            )
        if self.mode != "train" and self.resume is not None:
            raise ConfigError(f"resume={self.resume} is for training; drop it for mode={self.mode}")
        if not all(isinstance(group, dict) and "match" in group for group in self.param_groups):
            raise ConfigError(
                f"param_groups is {self.param_groups}; give each group a pattern for parameter "
                "names, as in [{match: '*bias', lr: 0.01}]"
            )

    @property
    def is_distributed(self) -> bool:
        from trainer.parallel.strategies import strategy_named

        return strategy_named(self.strategy).is_distributed

    def to_record(self) -> dict[str, Any]:
        """Return the config as a run saves it: with no secret, and no path that it resumed from."""
        resume = "auto" if self.resume == "auto" else None
        return without_secrets(self.to_plain()) | {"resume": resume}

    def to_plain(self) -> dict[str, Any]:
        """Return the config as nested dicts, which `parse` reads back."""
        plain = dataclasses.asdict(self)
        plain["data"] = plain["data"].pop("reader") | plain["data"]
        return plain


def default_keys() -> dict[str, Any]:
    """Return every key with its default, apart from the groups in which a class is chosen."""
    keys = {name: value for name, value in _defaults(Config).items() if name not in GROUPS}
    data = {name: _defaults(Data)[name] for name in DATA_KEYS}
    return keys | {"data": data, "trainer": _defaults(Settings), "gpus": _defaults(Gpus)}


def _defaults(kind: type) -> dict[str, Any]:
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in dataclasses.fields(kind)
    }


def parse(plain: Mapping[str, Any]) -> Config:
    data = plain.get("data")
    if isinstance(data, Mapping):
        reader = {key: value for key, value in data.items() if key not in DATA_KEYS}
        data = {key: data[key] for key in DATA_KEYS if key in data} | {"reader": reader}
    return _build(Config, {"task": None, "model": None, **plain, "data": data}, "")


def _build(kind: type[T], values: Mapping[str, Any], prefix: str) -> T:
    hints = typing.get_type_hints(kind)
    checked: dict[str, Any] = {}
    for name, value in values.items():
        require_field(kind, name, prefix)
        key = f"{prefix}{name}"
        hint = hints[name]
        if dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
            checked[name] = _build(typing.cast(type, hint), value, f"{key}.")
        elif _fits(value, hint):
            checked[name] = value
        elif type(value) is int and _fits("", hint):  # A file may be called 2024.
            checked[name] = str(value)
        elif hint is Gpus:
            raise ConfigError(f"gpus is {value!r}; give gpus.count=2, or name them in device_ids")
        else:
            raise ConfigError(f"{key} is {value!r}; give {_describe(hint)}")
    return kind(**checked)


def require_field(kind: type, name: Any, prefix: str) -> None:
    """Refuse a name that the dataclass `kind`, whose keys start with `prefix`, does not have."""
    key, names = f"{prefix}{name}", [each.name for each in dataclasses.fields(kind)]
    if key == "experiment":
        raise ConfigError(
            "the experiment's file must have '# @package _global_' as its very first line, "
            "above any '---' and with no byte-order mark"
        )
    if name not in names:
        raise ConfigError(f"{key} is not a config key. {_hint(key, prefix, names)}")


def _hint(key: str, prefix: str, siblings: list[str]) -> str:
    """Suggest the same name in another group, as for max_epochs=3, or else the nearest name."""
    places = [f"trainer.{each.name}" for each in dataclasses.fields(Settings)]
    places += [*(f"data.{name}" for name in DATA_KEYS), "optimizer.lr"]
    places += [each.name for each in dataclasses.fields(Config)]
    places += [f"gpus.{each.name}" for each in dataclasses.fields(Gpus)]
    for place in places:
        if place.rpartition(".")[2] == key.rpartition(".")[2]:
            return f"Did you mean {place}?"
    return suggest(key, [f"{prefix}{name}" for name in siblings] + ["experiment"] * (not prefix))


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint) if is_union else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    kinds = [typing.get_origin(option) or option for option in _options(hint)]
    is_listed = isinstance(value, str) and value in _literals(hint)
    return (
        is_listed or Any in kinds or type(value) in kinds or (type(value) is int and float in kinds)
    )


def _literals(hint: Any) -> list[str]:
    listed = [option for option in _options(hint) if typing.get_origin(option) is Literal]
    return [value for option in listed for value in typing.get_args(option)]


def _describe(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    words |= {list: "a list", type(None): "null"}
    kinds = [typing.get_origin(option) or option for option in _options(hint)]
    named = [words.get(kind, "a group of keys") for kind in kinds if kind is not Literal]
    return " or ".join([*named, *_literals(hint)])


@functools.cache
def default_choices() -> dict[str, str | None]:
    """The choice that `conf/config.yaml` makes in each group."""
    listed = _read("config")["defaults"]
    choices = {key: name for each in listed if isinstance(each, dict) for key, name in each.items()}
    return {group: choices[group] for group in GROUPS}


@functools.cache
def shipped_targets() -> frozenset[str]:
    configs = [_read(f"{path.parent.name}/{path.stem}") for path in CONF.glob("*/*.yaml")]
    return frozenset(each["_target_"] for each in configs if "_target_" in each)


def _read(name: str) -> Plain:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


def completed(config: Mapping[str, Any]) -> Plain:
    """Fill in the defaults, since a user's own primary config may leave out any key or group."""
    whole = dict(config)
    for group, choice in default_choices().items():
        node = whole.get(group, {})
        if choice and isinstance(node, Mapping) and "_target_" not in node:
            whole[group] = _filled(node, _read(f"{group}/{choice}"))
    for key, default in default_keys().items():
        node = whole.setdefault(key, default)
        if key in ("data", "trainer", "gpus") and isinstance(node, Mapping):
            whole[key] = _filled(node, default)
    return with_options(whole)


def with_options(config: Mapping[str, Any]) -> Plain:
    """Give each bundled class in the config all of its options that have a default."""
    chosen = {group: config[group] for group in GROUPS if isinstance(config.get(group), Mapping)}
    filled = {k: _filled(v, _options_of(str(v.get("_target_")))) for k, v in chosen.items()}
    return {**config, **filled}


def _options_of(target: str) -> Plain:
    if target not in shipped_targets() or not target.startswith("trainer."):
        return {}
    module, _, name = target.rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters
    return {
        name: list(each.default) if isinstance(each.default, tuple) else each.default
        for name, each in parameters.items()
        if each.default not in (each.empty, None) and name not in FOUND_LATER
    }


def _filled(node: Mapping[str, Any], defaults: Plain) -> Plain:
    return {**node, **{key: value for key, value in defaults.items() if key not in node}}
