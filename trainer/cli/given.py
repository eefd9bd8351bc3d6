"""Which keys of a composed config the user has set, and which are only our defaults."""

from collections.abc import Iterator
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from trainer import tree
from trainer.cli.bases import SCHEMA
from trainer.cli.saved_run import SAVED_RUN
from trainer.experiment.defaults import default_choices
from trainer.experiment.inheritance import Given, flatten
from trainer.experiment.schema import CONF


def typed_overrides(hydra: Any) -> list[str]:
    """Reading the list item by item would resolve the interpolations in them."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def what_was_given(hydra: Any, looks_in_files: bool) -> Given:
    choices, typed = hydra.runtime.choices, typed_overrides(hydra)
    groups = {k for k, usual in default_choices().items() if choices.get(k) not in (usual, None)}
    keys = set(_keys_in_files(hydra.job.config_name, typed)) if looks_in_files else set()
    for override in OverridesParser.create().parse_overrides(typed):
        key, value = override.key_or_group, override.value()
        if key in choices and not isinstance(value, dict):
            groups.add(key)
        else:
            keys |= {path for path, _ in flatten(value, tuple(key.split(".")))}
    own = frozenset(path for path in keys if path and path[0] not in ("hydra", "defaults"))
    return Given(own, frozenset(groups), in_sweep=hydra.mode == RunMode.MULTIRUN)


def _keys_in_files(primary: str, overrides: list[str]) -> Iterator[tree.Path]:
    loader: Any = GlobalHydra.instance().config_loader()
    for default in loader.compute_defaults_list(primary, overrides, RunMode.RUN).defaults:
        if default.config_path.startswith("hydra/") or default.config_path in (SAVED_RUN, SCHEMA):
            continue
        file = loader.repository.load_config(default.config_path)
        if file.path != f"file://{CONF}" or default.config_path.startswith("experiment/"):
            package = tuple(filter(None, default.package.split(".")))
            yield from (path for path, _ in flatten(OmegaConf.to_container(file.config), package))
