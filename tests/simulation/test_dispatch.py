"""GPU tensors reach the operators that CUDA picks, and so keep the same tensors for backward."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

CUDNN, FLASH, EFFICIENT = FUSED = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name().removeprefix("aten::"))
        return func(*args, **(kwargs or {}))

    def attention(self):
        return [name for name in self.names if "attention" in name]


def both_passes(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"
    return [] if kernel == "math" else [name, f"{name}_backward"]


def random(*shape, dtype=torch.half):
    return torch.randn(shape).to(dtype)


def formula(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1) @ v


def with_gradients(function, inputs, device, dtype=None):
    """Return a function's result and gradients, as float64 on the CPU."""
    inputs = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    output = function(*inputs)
    slope = torch.arange(output.numel()).view(output.shape).sin().to(output)
    found = output, *torch.autograd.grad(output, inputs, slope)
    return [each.detach().cpu().double() for each in found]


def check(function, reference, inputs):
    tolerance = 1e-4 if inputs[0].element_size() > 2 else 1e-2
    expected = with_gradients(reference, inputs, "cpu", torch.double)
    with Seen() as seen:
        actual = with_gradients(function, inputs, "cuda")
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return seen


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


MASK = torch.ones(5, 7, dtype=torch.bool).tril(1)
ATTENTION = {  # The kernel, then what differs from half precision with 4 heads of 16.
    "half": ("cudnn", {}),
    "mask": ("cudnn", {"attn_mask": MASK}),
    "grouped": ("cudnn", {"heads": 2, "enable_gqa": True, "is_causal": True}),
    "odd_width": ("flash", {"width": 12}),
    "wide": ("flash", {"width": 136, "heads": 1, "enable_gqa": True}),
    "one_key": ("flash", {"keys": 1}),
    "mask_by_head": ("efficient", {"attn_mask": MASK.expand(4, 5, 7)}),
    "causal_oblong": ("efficient", {"width": 264, "is_causal": True}),
    "single": ("efficient", {"dtype": torch.float, "scale": 0.1}),
    "single_grouped": ("math", {"dtype": torch.float, "heads": 2, "enable_gqa": True}),
    "odd_width_masked": ("math", {"width": 12, "attn_mask": MASK}),
    "double": ("math", {"dtype": torch.double}),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_uses_the_kernel_of_an_h100(sim, case):
    kernel, options = ATTENTION[case]
    options = dict(options)
    width, dtype = options.pop("width", 16), options.pop("dtype", torch.half)
    shape = 2, options.pop("heads", 4), options.pop("keys", 7), width
    inputs = [random(*each, dtype=dtype) for each in ((2, 4, 5, width), shape, shape)]
    moved = {name: each.cuda() if name == "attn_mask" else each for name, each in options.items()}
    seen = check(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, **moved),
        lambda *qkv: formula(*qkv, **options),
        inputs,
    )
    assert seen.attention() == both_passes(kernel)


def test_a_learned_bias_gets_its_gradient(one_gpu):
    inputs = [*(random(2, 2, 5, 8) for _ in range(3)), random(1, 2, 5, 5)]
    seen = check(F.scaled_dot_product_attention, formula, inputs)
    assert seen.attention() == both_passes("efficient")


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_a_causal_mask_may_end_at_the_lower_right(one_gpu, dtype):
    check(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, causal_lower_right(3, 5)),
        lambda *qkv: formula(*qkv, torch.ones(3, 5, dtype=torch.bool).tril(2)),
        [random(2, 2, length, 8, dtype=dtype) for length in (3, 5, 5)],
    )


def test_a_query_that_sees_no_key_gets_zeros(one_gpu):
    x, mask = random(1, 1, 2, 8, dtype=torch.float), torch.tensor([[True, True], [False, False]])
    output, gradient = with_gradients(
        lambda x: F.scaled_dot_product_attention(x, x, x, mask.cuda()), [x], "cuda"
    )
    assert not output[0, 0, 1].any() and gradient.isfinite().all()


@pytest.mark.parametrize("backend", FUSED, ids=lambda backend: backend.name)
def test_each_kernel_replays_its_dropout(one_gpu, backend):
    def attend(*qkv):
        torch.manual_seed(1)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*qkv, dropout_p=0.25)

    inputs = [random(2, 2, 8, 8) for _ in range(3)]
    identity = torch.eye(8).repeat(2, 2, 1, 1).half()
    kept = attend(*(each.cuda() for each in (*inputs[:2], identity))).cpu() != 0
    assert 0.6 < kept.float().mean() < 0.9 and not kept[0].equal(kept[1])
    check(attend, lambda q, k, v: (formula(q, k, identity.double()) * kept / 0.75) @ v, inputs)


def test_the_order_of_kernels_can_be_changed_for_a_block(sim):
    x = random(1, 2, 4, 8).cuda()
    with Seen() as seen:
        with sdpa_kernel([EFFICIENT, CUDNN], set_priority=True):
            F.scaled_dot_product_attention(x, x, x)
        with sdpa_kernel([EFFICIENT, FLASH]):
            F.scaled_dot_product_attention(x, x, x)
        with torch.inference_mode():
            F.scaled_dot_product_attention(x, x, x)
    assert seen.attention() == [both_passes(each)[0] for each in ("efficient", "flash", "cudnn")]


def test_a_layer_under_autocast_and_checkpointing_uses_a_fused_kernel(sim):
    layer, x = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    moved = copy.deepcopy(layer).cuda()

    def attend(x):
        with torch.autocast("cuda", torch.half):
            return checkpoint(moved, x, x, x, need_weights=False, use_reentrant=False)[0]

    with Seen() as seen:
        actual = with_gradients(attend, [x], "cuda")
    expected = with_gradients(lambda x: layer(x, x, x)[0], [x], "cpu")
    assert_close(actual, expected, atol=1e-2, rtol=1e-2)
    assert seen.attention() == both_passes("cudnn")[:1] + both_passes("cudnn")


def test_programs_can_ask_which_kernels_apply(one_gpu):
    def answers(x):
        call = cuda.SDPAParams(x, x, x, None, 0.0, False, False)
        return cuda.can_use_flash_attention(call), cuda.can_use_efficient_attention(call)

    x = random(1, 2, 4, 8)
    assert answers(x.cuda()) == (True, True)
    assert answers(x.float().cuda()) == (False, True)
    assert answers(x) == (False, False)


def test_attention_refuses_operands_that_do_not_match(one_gpu):
    x = random(1, 2, 4, 8).cuda()
    with pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(x, x, x.float())
    with pytest.raises(RuntimeError, match="same device"):
        F.scaled_dot_product_attention(x, x, x.cpu())


def saved_by(function, x):
    """Return the dtype and size of each tensor, but for the input, that backward will need."""
    saved, x = [], x.cuda().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None):
        function(x)
    return [(each.dtype, each.numel()) for each in saved if each is not x]


def test_dropout_keeps_a_byte_for_each_element(one_gpu):
    assert saved_by(nn.Dropout(0.25), torch.ones(64)) == [(torch.bool, 64)]
    x = torch.ones(64, device="cuda", requires_grad=True)
    output = F.dropout(x, 0.5)
    output.sum().backward()
    assert set(output.tolist()) == {0, 2} and x.grad.equal(output)
    assert F.dropout(x, training=False) is x


@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.double])
def test_rms_norm_is_one_operator(one_gpu, dtype):
    inputs = [random(3, 2, 4, dtype=dtype), random(2, 4, dtype=dtype)]
    seen = check(
        lambda x, weight: F.rms_norm(x, (2, 4), weight, 0.1),
        lambda x, weight: x / (x.square().mean((1, 2), keepdim=True) + 0.1).sqrt() * weight,
        inputs,
    )
    assert {"_fused_rms_norm", "_fused_rms_norm_backward"} <= set(seen.names)
    precise = torch.promote_types(dtype, torch.float)
    assert saved_by(lambda x: F.rms_norm(x, (4,)), inputs[0]) == [(precise, 6)]


@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "layer"])
def test_norms_of_half_inputs_keep_float32_statistics(one_gpu, dim):
    def norm(x, weight=None, bias=None):
        if dim:
            return F.layer_norm(x, (6,), weight, bias)
        return F.batch_norm(x, None, None, weight, bias, training=True)

    def reference(x, weight, bias):
        variance, mean = torch.var_mean(x, dim, correction=0, keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt() * weight + bias

    check(norm, reference, [random(6, 6), random(6), random(6)])
    assert saved_by(norm, random(6, 6)) == [(torch.float, 6)] * 2


def test_half_batch_norm_updates_its_running_statistics(one_gpu):
    layer, x = nn.BatchNorm1d(3, momentum=0.5).cuda().half(), random(8, 3)
    (layer(x.cuda()) + layer(x.cuda())).sum().backward()
    assert_close(layer.running_mean.cpu(), 0.75 * x.mean(0), atol=1e-2, rtol=0)
    layer.eval()(x.cuda()).sum().backward()


@pytest.mark.parametrize("is_cached", [True, False])
def test_autocast_reuses_a_cast_until_its_outermost_block_ends(one_gpu, is_cached):
    weight, x = torch.ones(1, 1, device="cuda", requires_grad=True), torch.ones(1, 1).cuda()
    with torch.autocast("cuda", cache_enabled=is_cached):
        with torch.autocast("cuda"):
            first = x @ weight
        weight.data += 1
        second = x @ weight
    with torch.autocast("cuda"):
        third = x @ weight
    (first + second + third).backward()
    assert [each.item() for each in (first, second, third)] == [1, 1 if is_cached else 2, 2]
    assert weight.grad.item() == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_cached_cast_does_not_lose_the_gradient(sim, mode):
    layer, x = nn.Linear(1, 1).cuda(), torch.ones(1, 1).cuda()
    with torch.autocast("cuda"):
        with mode():
            layer(x)
        layer(x).backward()
    assert layer.weight.grad.item() == 1


def test_a_cast_in_the_backward_pass_stays_on_the_gpu_under_a_dispatch_mode(one_gpu):
    x = torch.ones(2, device="cuda", requires_grad=True)
    with Seen():
        (x * x).half().sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_follows_its_mask_and_its_scores(one_gpu):
    def attend(q, k, v, slopes):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cuda")
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + slopes[h] * j, mask)

    def reference(q, k, v, slopes):
        later = torch.full((8, 8), -torch.inf).triu(1)
        return formula(q, k, v, slopes[:, None, None] * torch.arange(8) + later)

    inputs = [*torch.randn(3, 1, 2, 8, 16), torch.rand(2)]
    expected = with_gradients(reference, inputs, "cpu")
    assert_close(with_gradients(attend, inputs, "cuda"), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_runs_one_branch_on_the_gpu(one_gpu, sign):
    def choose(x):
        branches = lambda t: t * t, lambda t: t + torch.ones(2, device="cuda")
        return torch.cond(x.sum() > 0, *branches, (x,))

    reference = (lambda x: x * x) if sign > 0 else (lambda x: x + 1)
    x = sign * torch.tensor([2.0, 3.0])
    assert_close(with_gradients(choose, [x], "cuda"), with_gradients(reference, [x], "cpu"))


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        box = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda box: box.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def test_a_wrapper_subclass_is_where_its_data_is(one_gpu):
    x = torch.ones(2, device="cuda")
    total = Boxed(x) + x
    assert total.device == total.inner.device == x.device and total.inner.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        total + torch.ones(2)


def test_a_custom_function_works_under_torch_func(one_gpu):
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    slopes = torch.vmap(torch.func.grad(Double.apply))(torch.ones(2, device="cuda"))
    assert slopes.is_cuda and slopes.tolist() == [2, 2]


def test_a_stand_in_for_a_tensor_sees_the_devices_of_its_operands(one_gpu):
    class Ones:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            x = args[0]
            return func(x, torch.ones(2, device=x.device)), x.is_cuda, torch.ones(2).is_cpu

    total, is_on_gpu, is_new_on_host = torch.add(torch.ones(2, device="cuda"), Ones())
    assert is_on_gpu and is_new_on_host and total.is_cuda and total.tolist() == [2, 2]
