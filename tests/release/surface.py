"""What users' programs and configs can depend on, as plain data."""

import dataclasses
import importlib
import inspect

import yaml

import trainer
from trainer.experiment.schema import CONF

MODULES = ["models", "optim", "readers", "reporting", "sparse", "tasks"]
MODULES_WITHOUT_ALL = ["errors", "events"]


def public_objects():
    found = {f"trainer.{name}": getattr(trainer, name) for name in trainer.__all__}
    for name in MODULES + MODULES_WITHOUT_ALL:
        module = importlib.import_module(f"trainer.{name}")
        for attribute, value in vars(module).items():
            is_own_class = inspect.isclass(value) and value.__module__ == module.__name__
            if is_own_class or attribute in getattr(module, "__all__", ()):
                found[f"{module.__name__}.{attribute}"] = value
    found["trainer.experiment.TrainedModel"] = trainer.experiment.TrainedModel
    found["trainer.loop.Settings"] = trainer.loop.Settings
    return found


def parameters(function):
    """Each as "kind name" or "kind name=default"."""
    described = []
    for each in inspect.signature(function).parameters.values():
        default = getattr(each.default, "__name__", repr(each.default))
        ending = "" if each.default is each.empty else f"={default}"
        described.append(f"{each.kind.name.lower()} {each.name}{ending}")
    return described


def own_members(kind):
    """The public attributes and constructor that our classes, not torch's, give `kind`."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trainer")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(
        name for name in names if not name.startswith("_") or name in ("__init__", "__new__")
    )


def signatures():
    """Parameters by dotted name; None for what is not a function."""
    found = {}
    for path, value in public_objects().items():
        if not inspect.isclass(value):
            found[path] = parameters(value)
            continue
        found[path] = None
        for name in own_members(value):
            member = getattr(value, name, None)
            is_function = inspect.isfunction(member) or inspect.ismethod(member)
            found[f"{path}.{name}"] = parameters(member) if is_function else None
    return found


def config_keys():
    """The dotted keys of each shipped config."""
    return {
        path.relative_to(CONF).as_posix(): sorted(dotted_keys(yaml.safe_load(path.read_text())))
        for path in sorted(CONF.rglob("*.yaml"))
    }


def dotted_keys(node, prefix=""):
    if isinstance(node, list):
        return {key for item in node for key in dotted_keys(item, prefix)}
    if not isinstance(node, dict):
        return set()
    keys = {f"{prefix}{name}" for name in node}
    return keys.union(*(dotted_keys(item, f"{prefix}{name}.") for name, item in node.items()))


def output_files(folder):
    """Each file that a run wrote, with its keys or its columns."""
    found = {}
    for path in sorted(folder.rglob("[!.]*.*")):
        name = path.relative_to(folder).as_posix()
        if path.suffix in (".json", ".yaml"):
            found[name] = sorted(dotted_keys(yaml.safe_load(path.read_text())))
        elif path.suffix == ".csv":
            found[name] = path.read_text().splitlines()[0].split(",")
        elif path.suffix == ".pt":
            found[name] = sorted(trainer.load_checkpoint(path, trainer.Placement(default="cpu")))
        else:
            found[name] = []
    return found


SMALL = ("data.rows=100", "data.features=20", "trainer.max_epochs=2")
# In order: the later ones use the first one's folder.
COMMANDS = {
    "train": (*SMALL, "device_ids=[1,0]", "simulate=true", "hydra.run.dir=train"),
    "evaluate": ("mode=evaluate", "checkpoint=train", "hydra.run.dir=evaluate"),
    "predict": ("mode=predict", "checkpoint=train", "hydra.run.dir=predict"),
    "sweep": ("-m", *SMALL, "seed=1,2", "hydra.sweep.dir=sweep"),
}
