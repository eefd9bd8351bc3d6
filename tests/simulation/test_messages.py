import inspect
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import trainer
from trainer.errors import PlacementError
from trainer.simulation import simulate

G0, G1 = torch.device("cuda:0"), torch.device("cuda:1")


def line(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, source in enumerate(lines) if text in source)}"


def message(function):
    with pytest.raises(PlacementError) as caught:
        function()
    return str(caught.value)


def test_the_message_gives_the_line_the_tensors_and_a_repair(sim):
    def bug():
        x = torch.ones(4, 3, device=G1)
        offset = torch.zeros(3)
        return x + offset

    lines = message(bug).splitlines()
    assert lines[:5] == [
        "Expected all tensors to be on the same device, but add got cuda:1 and cpu.",
        f"  at {line(bug, 'return')}",
        "    return x + offset",
        f"  self [4, 3] is on cuda:1, made at {line(bug, 'ones')}",
        f"  other [3] is on cpu, made at {line(bug, 'zeros')}",
    ]
    assert lines[5].startswith("Pass device=x.device")


def test_a_moved_tensor_leads_back_to_where_it_was_made(sim):
    def bug():
        model = nn.Linear(2, 3)
        model.to(G1)
        model.double()
        model(torch.ones(2, dtype=torch.float64, device=G0))

    origin = f"is on cuda:1, made at {line(bug, 'Linear')}, moved at {line(bug, '.to(')}"
    assert origin in message(bug)


def test_a_tensor_from_before_the_simulation_says_so():
    early = torch.ones(2)
    with simulate(2):
        assert "[2] is on cpu, made outside" in message(lambda: early[:] + early.to(G0))


def test_lines_inside_libraries_are_skipped(sim):
    def bug():
        metric = torchmetrics.MeanSquaredError()
        metric.update(torch.ones(2, device=G0), torch.ones(2, device=G0))

    text = message(bug)
    assert f"\n  at {line(bug, 'update')}" in text
    assert f"is on cpu, made at {line(bug, 'MeanSquaredError')}" in text


def test_without_a_user_line_the_trainers_is_given(sim, tmp_path):
    """The stack of `python -m trainer`: runpy, then Hydra, then the trainer."""
    file = f"{trainer.__path__[0]}/example.py"
    code = compile("import torch\ntorch.ones(2) + torch.ones(2, device=0)", file, "exec")
    launcher = tmp_path / "launcher.py"
    launcher.write_text("exec(code)")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(runpy.run_path, str(launcher), {"code": code}, "hydra.launcher")
        assert f"\n  at {file}:2\n" in message(run.result)


def test_a_bug_in_a_backward_hook_gives_the_hooks_line(sim):
    def hook(gradient):
        return gradient * torch.ones(2)

    x = torch.ones(2, device=G0, requires_grad=True)
    x.register_hook(hook)
    assert f"\n  at {line(hook, 'return')}" in message(x.sum().backward)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_reading_a_gpu_tensor_as_an_array(sim, convert):
    def bug():
        convert(torch.ones(2, device=G1))

    with pytest.raises(TypeError, match="can't convert cuda:1"):
        bug()
    assert f"\n  at {line(bug, 'convert')}" in message(bug)


def test_a_stray_allocation_gives_its_line():
    def bug():
        torch.ones(2).cuda()

    with simulate(2, allowed=[1]):
        assert message(bug).startswith(
            f"Stray allocation on cuda:0: this run may only use cuda:1.\n  at {line(bug, 'ones')}"
        )


def test_a_long_list_shows_one_tensor_for_each_device(sim):
    tensors = [*torch.ones(50, 1, device=G0), torch.ones(1)]
    text = message(lambda: torch.cat(tensors))
    assert text.count("tensors [1] is on") == 2


def test_an_optimizer_made_before_the_move_is_named(sim):
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adagrad(layer.parameters())
    layer.cuda()(torch.ones(1).cuda()).backward()
    with pytest.raises(PlacementError, match="Move the model first"):
        optimizer.step()


def test_a_bound_method_in_a_replica_is_named(sim):
    model = torch.nn.Linear(1, 1).cuda()
    model.forward = model.forward
    with pytest.raises(PlacementError, match="method or lambda kept in an attribute"):
        torch.nn.DataParallel(model)(torch.ones(2, 1))
