"""24 ways to change where a module's tensors are. Each returns the module to ask afterwards.

A case gets `build(device)`, which makes a two-layer module whose `device` has been read once, and
two devices. The truth is then found by looking at every tensor.
"""

import copy
import io
import pickle

import torch
from torch import nn

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def truth(module):
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    return devices.pop() if len(devices) == 1 else "mixed"


def answer(module):
    try:
        return module.device
    except RuntimeError:
        return "mixed"


def is_right(name, kind, here, there):
    def build(device=here):
        with torch.device(device):
            module = kind()
            module.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return warm(module if device != here else module.to(here))

    module = CASES[name](build, here, there)
    return module if isinstance(module, bool) else answer(module) == truth(module)


def warm(module):
    answer(module)
    return module


def moved(module, there, names=None):
    tensors = module.state_dict()
    return {name: tensors[name].to(there) for name in names or tensors}


@case
def to(build, here, there):
    return build().to(there)


@case
def deepcopy_then_to(build, here, there):
    return copy.deepcopy(build()).to(there)


@case
def built_on_the_device(build, here, there):
    return build(there)


@case
def plain_parent_to(build, here, there):
    return nn.Sequential(build()).to(there)[0]


@case
def to_empty_there(build, here, there):
    return build().to_empty(device=there)


@case
def to_empty_back(build, here, there):
    return build(there).to_empty(device=here)


@case
def failed_to(build, here, there):
    module = build("meta")
    try:
        module.to(here)
    except NotImplementedError:
        return module
    raise AssertionError("data cannot be copied out of meta")


@case
def every_child_to(build, here, there):
    module = build()
    module.layers.to(there)
    return module


@case
def load_with_assign(build, here, there):
    module = build()
    module.load_state_dict(moved(module, there), assign=True)
    return module


@case
def load_with_map_location(build, here, there):
    torch.save(build(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location=there, weights_only=False)


def inside_functional_call(module, tensors):
    module.forward = lambda: answer(module) == truth(module)
    return torch.func.functional_call(module, tensors, ()) and module.forward()


@case
def functional_call_on_all(build, here, there):
    module = build()
    return inside_functional_call(module, moved(module, there))


def swap(parameters, there):
    for parameter in parameters:
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(there)))


def set_data(parameters, there):
    for parameter in parameters:
        parameter.data = parameter.data.to(there)


def behind_its_back(build, change, count, there):
    module = build()
    parameters = list(module.parameters())[-count:]
    warm(module)
    change(parameters, there)
    return module


@case
def swap_tensors_on_all(build, here, there):
    return behind_its_back(build, swap, 4, there)


@case
def set_data_on_all(build, here, there):
    return behind_its_back(build, set_data, 4, there)


@case
def replace_the_submodules(build, here, there):
    module = build()
    module.layers = nn.Linear(2, 2, device=there)
    return module


@case
def delete_a_submodule(build, here, there):
    module = build()
    module.layers[1].to(there)
    del warm(module).layers[0]
    return module


def one_child_moved(module, there):
    warm(module).layers[1].to(there)
    return module


@case
def one_child_to(build, here, there):
    return one_child_moved(build(), there)


@case
def one_child_to_after_deepcopy(build, here, there):
    return one_child_moved(copy.deepcopy(build()), there)


@case
def one_child_to_after_pickle(build, here, there):
    return one_child_moved(pickle.loads(pickle.dumps(build())), there)


@case
def assign_a_parameter(build, here, there):
    module = build()
    module.layers[1].bias = nn.Parameter(torch.zeros(2, device=there))
    return module


@case
def register_a_buffer(build, here, there):
    module = build()
    module.layers[1].register_buffer("scale", torch.ones(1, device=there))
    return module


@case
def functional_call_on_one(build, here, there):
    module = build()
    return inside_functional_call(module, moved(module, there, ["layers.1.bias"]))


@case
def insert_a_submodule(build, here, there):
    module = build()
    module.layers.insert(1, nn.Linear(2, 2, device=there))
    return module


@case
def swap_tensors_on_one(build, here, there):
    return behind_its_back(build, swap, 1, there)


@case
def set_data_on_one(build, here, there):
    return behind_its_back(build, set_data, 1, there)
