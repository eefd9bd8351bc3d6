"""A plain `--help`. Hydra's own takes a second to list the groups, copying itself for each."""

import string
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from omegaconf import OmegaConf

from trainer.cli.arguments import Arguments
from trainer.experiment.schema import CONF


def is_plain_help(arguments: Arguments) -> bool:
    """Other flags, and Hydra's own keys, can change the groups or the text: Hydra answers those."""
    sets_hydra = any(each.key_or_group.startswith("hydra") for each in arguments.overrides)
    return arguments.flags in (["--help"], ["-h"]) and not sets_hydra


def help_text(config_name: str, overrides: list[str]) -> str:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose(config_name, overrides, return_hydra_config=True)
        choices = _choices()
    own_keys = [str(key) for key in config if key != "hydra"]
    return string.Template(config.hydra.help.template).substitute(
        APP_CONFIG_GROUPS=choices, CONFIG=OmegaConf.to_yaml(OmegaConf.masked_copy(config, own_keys))
    )


def _choices() -> str:
    loader: Any = GlobalHydra.instance().config_loader()
    list_options = loader.repository.get_group_options
    groups = sorted(set(list_options("", ObjectType.GROUP)) - {"hydra"})
    return "".join(f"{group}: {', '.join(sorted(list_options(group)))}\n" for group in groups)
