"""Makes a config from keys that a program gives, as Hydra does from a command line."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from trainer.errors import ConfigError, suggest
from trainer.experiment.config.inheritance import assign, flatten
from trainer.experiment.config.schema import CONF, GROUPS, Plain, completed
from trainer.experiment.config.spelling import check_key


def composed(keys: Mapping[str, Any]) -> Plain:
    """Return the whole config for keys such as `{"model": "fm", "optimizer.lr": 0.1}`.

    Hydra is left out, since it keeps global state, which the calling program may be using.
    """
    config: Plain = {}
    # A group is chosen before its options are set, whatever the order of the keys.
    for key in sorted(keys, key=lambda key: key.count(".")):
        check_key(key)
        value = _plain(keys[key], key)
        if key in GROUPS and isinstance(value, str):
            value = _choice(key, value)
        for path, leaf in flatten(value, tuple(key.split("."))):
            assign(config, path, leaf)
    return completed(config)


def _choice(group: str, name: str) -> Plain:
    """Return the keys of a bundled choice, or of a class that is named by its dotted path."""
    if "." in name:
        return {"_target_": name}
    files = {path.stem: path for path in (CONF / group).glob("*.yaml")}
    if name not in files:
        raise ConfigError(f"{group}={name} is not a known choice. {suggest(name, files)}")
    return yaml.safe_load(files[name].read_text(encoding="utf-8"))


def _plain(value: Any, key: str) -> Any:
    """Turn a value into what a config file could hold. A search's grid often has NumPy's types."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(each, f"{key}.{name}") for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, key) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(
        f"{key} is a {type(value).__name__}, which a run cannot record; give a name, a class, a "
        "number, or a list or dict of those"
    )
