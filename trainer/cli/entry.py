"""Picks the base config and the folder, lets Hydra compose, and prints mistakes as one message."""

import os
import re
import secrets
import shlex
import string
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from trainer.cli.arguments import Arguments, allowing
from trainer.cli.job import Failure, job, loading_torch
from trainer.cli.sweep import remember_gpus
from trainer.errors import AbsentDeviceError, ConfigError, TrainerError, UnnamedCodeError, suggest
from trainer.experiment.config import spelling
from trainer.experiment.config.schema import CONF, SCHEMA, default_keys
from trainer.parallel.membership import global_rank
from trainer.utils.notices import show_notices
from trainer.utils.output import printable


def main() -> None:
    typed = sys.argv[1:]
    try:
        _compose_and_run(Arguments(typed))
    except AbsentDeviceError as error:
        kept = [text for text in typed if not text.lstrip("+").startswith("simulate=")]
        command = shlex.join(["python", "-m", "trainer", *kept, "simulate=true"])
        sys.exit(f"Error: {error}\nTo rehearse the run on simulated GPUs:\n  {command}")
    except UnnamedCodeError as error:
        kept = [text for text in typed if not text.lstrip("+").startswith("allow=")]
        paths = [*(Arguments(typed).value("allow") or ()), *error.paths]
        command = shlex.join(["python", "-m", "trainer", *kept, *allowing(paths)])
        sys.exit(printable(f"Error: {error}\nThe command is then:\n  {command}"))
    except TrainerError as error:
        sys.exit(printable("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if _passed_through_a_run(error):
            raise
        sys.exit(f"Error: {_explain(error)}")
    except OSError as error:  # Hydra makes the run's folder.
        if _passed_through_a_run(error) or error.filename is None:
            raise
        sys.exit(f"Error: cannot use {error.filename}: {error.strerror}. Choose another folder.")


def _compose_and_run(arguments: Arguments) -> None:
    show_notices(global_rank())
    name, overrides = _choose_base(arguments)
    overrides += arguments.for_hydra()
    if global_rank() > 0:
        overrides.append("hydra.run.dir=.")  # Only rank 0 has a folder, and this one exists.
    os.environ["TRAINER_RUN_NAME"] = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    if _is_plain_help(arguments):
        print(_help_text(name, overrides))
        return
    remember_gpus()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand errors to us, unprinted.
    sys.argv[1:] = [*overrides, *arguments.flags]
    try:
        hydra.main(str(CONF), name, version_base="1.3")(job)()
        return
    except Failure as failure:
        cause: Any = failure.__cause__
    raise cause


def _passed_through_a_run(error: BaseException) -> bool:
    """Whether it came out of the user's own code, which may use Hydra or YAML too."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "trainer.experiment.run" for frame, _ in frames)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not a known choice. {suggest(name, error.options)}"
    if ambiguous := re.match(r"Ambiguous value for argument '\+*(.*?)=(.*)'", str(error)):
        key, values = ambiguous.groups()
        return (
            f"{key}={values} has commas. For a list write '{key}=[{values}]'; for a sweep add -m."
        )
    # What follows these words is about Hydra's insides.
    text = re.split(r"\n\s*(?:Config search path|object_type=)", str(error))[0].strip()
    if error.__cause__ is not None and isinstance(error, HydraException):
        text += f": {str(error.__cause__).splitlines()[0]}"
    return text


def _is_plain_help(arguments: Arguments) -> bool:
    """Whether we can answer `--help`, which takes Hydra a second. Other flags may change it."""
    sets_hydra = any(each.key_or_group.startswith("hydra") for each in arguments.overrides)
    return arguments.flags in (["--help"], ["-h"]) and not sets_hydra


def _help_text(config_name: str, overrides: list[str]) -> str:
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


def _choose_base(arguments: Arguments) -> tuple[str, list[str]]:
    """Choose the primary config: the defaults, or a saved run's. Also returns overrides for it."""
    ConfigStore.instance().store(SCHEMA, default_keys())
    resume, checkpoint = arguments.value("resume"), arguments.value("checkpoint")
    is_resumed = resume not in (None, "auto")
    if not is_resumed and not _is_inference(arguments):
        # Hydra's own copy of a config would hold its secrets.
        return "config", ["hydra.output_subdir=null"] * arguments.has_own_base

    for key in arguments.config_keys():
        spelling.check_key(key)
    with loading_torch():  # Opening a checkpoint takes it.
        from trainer.cli import saved_run

    if is_resumed:
        return saved_run.for_resume(Path(str(resume)), arguments)
    for key in filter(arguments.sets, ("data.train", "data.val")):
        raise ConfigError(f"mode={arguments.value('mode')} does not read {key}; use data.test")
    return saved_run.for_inference(Path(str(checkpoint)), arguments), []


def _is_inference(arguments: Arguments) -> bool:
    has_checkpoint = arguments.value("checkpoint") is not None
    return has_checkpoint and arguments.value("mode") in ("evaluate", "predict", "export")
