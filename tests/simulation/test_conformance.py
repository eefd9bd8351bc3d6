"""CUDA's placement rules, on simulated GPUs and, where they exist, on real ones.

A test that passes only on simulated GPUs shows a fault in the simulation. The tests call nothing
but torch, and match only the words that torch's messages share with the simulation's.
"""

import contextlib
import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.simulation import simulate

CPU, G0, G1 = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")


def needs(count):
    real = pytest.param("real", marks=pytest.mark.gpus(count))
    return pytest.mark.parametrize("gpus", ["simulated", real], indirect=True)


def cases(name, /, **named):
    return pytest.mark.parametrize(name, list(named.values()), ids=list(named))


@pytest.fixture(autouse=True)
def gpus(request):
    """The simulation, or None on real GPUs."""
    backend = simulate(2) if request.param == "simulated" else contextlib.nullcontext()
    with backend as simulation, torch.cuda.device(0):
        yield simulation


def ones(*shape, device=G0, **options):
    return torch.ones(shape, device=device, **options)


def sparse(layout, device):
    values = torch.tensor([1.0, 2.0], device=device)
    if layout == "coo":
        indices = torch.tensor([[0, 1], [1, 0]], device=device)
        return torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=False)
    rows, columns = torch.tensor([0, 1, 2], device=device), torch.tensor([1, 0], device=device)
    return torch.sparse_csr_tensor(
        rows, columns, values, (2, 2), device=device, check_invariants=False
    )


# Where tensors are made


@needs(2)
@cases(
    "make",
    name=lambda: torch.zeros(2, device="cuda:1"),
    ordinal=lambda: torch.zeros(2, device=1),
    device_of_ordinal=lambda: torch.randn(2, device=torch.device(1)),
    empty=lambda: torch.empty(0, device=G1),
    view=lambda: torch.arange(3, device=G1)[1:],
    data=lambda: torch.tensor([1.0], device=G1),
    as_tensor=lambda: torch.as_tensor(torch.ones(2), device=G1),
    to=lambda: torch.ones(2).to("cuda:1", torch.float64, non_blocking=True),
    to_keyword=lambda: torch.ones(2).to(device=1),
    to_tensor=lambda: torch.ones(2).to(ones(1, device=G1)),
    cuda=lambda: torch.ones(2).cuda(0).cuda(1),
    type_as=lambda: torch.ones(2).type_as(ones(1, device=G1)),
    new_zeros=lambda: ones(2, device=G1).new_zeros(3),
    new_tensor=lambda: ones(2, device=G1).new_tensor([1, 2]),
    new_elsewhere=lambda: ones(2).new_zeros(3, device=G1),
    like=lambda: torch.zeros_like(torch.ones(2), device=G1),
    cast=lambda: ones(2, device=G1).half(),
    one_hot=lambda: F.one_hot(torch.tensor([1], device=G1), 3),
    layer=lambda: nn.Linear(2, 2, device=G1).weight,
    moved_layer=lambda: nn.Linear(2, 2).to(1).weight,
    lazy_layer=lambda: nn.LazyLinear(2).to(G1)(ones(2, device=G1)),
    to_empty=lambda: nn.Linear(2, 2, device="meta").to_empty(device=G1).weight,
    deepcopy=lambda: copy.deepcopy(ones(2, device=G1)),
    vmap=lambda: torch.vmap(lambda row: row + torch.ones(2, device=row.device))(
        ones(3, 2, device=G1)
    ),
)
def test_ways_onto_a_gpu(make):
    t = make()
    assert (t.device, t.is_cuda, t.is_cpu, t.get_device()) == (G1, True, False, 1)
    assert t.untyped_storage().device == G1
    assert "device='cuda:1'" in repr(t)
    assert "device='cuda:1'" in f"{t}"
    assert t.cpu().device == CPU


@needs(1)
@cases(
    "make",
    size_from_a_gpu=lambda g: torch.arange(g.sum().long()),
    list_of_gpu_scalars=lambda g: torch.tensor([g.sum(), g.max()]),
    like=lambda g: torch.ones_like(g, device="cpu"),
    old_type=lambda g: g.type(torch.FloatTensor),
    storage=lambda g: g.untyped_storage().cpu(),
)
def test_ways_onto_the_cpu(make):
    assert make(ones(2)).device == CPU


@needs(1)
def test_type_names_include_the_device_type():
    assert ones(2).type() == "torch.cuda.FloatTensor"
    t = torch.ones(2).type("torch.cuda.LongTensor")
    assert (t.device, t.dtype) == (G0, torch.int64)


@needs(1)
def test_a_move_copies_unless_the_tensor_is_there():
    host = torch.ones(2)
    for t in (host.to(G0), torch.as_tensor(host, device=G0)):
        t.zero_()
        assert t.to(G0) is t
        assert t.to(G0, copy=True).data_ptr() != t.data_ptr()
    assert host.tolist() == [1, 1]
    assert torch.tensor([1.0], device=G0, requires_grad=True).is_leaf


@needs(1)
def test_moving_a_module_keeps_its_parameters():
    model = nn.Linear(2, 2)
    weight = model.weight
    model(torch.ones(2)).sum().backward()
    assert model.to(G0).weight is weight
    assert weight.device == weight.grad.device == G0


@needs(1)
def test_meta_tensors_cannot_move():
    with pytest.raises(NotImplementedError, match="meta tensor"):
        torch.ones(2, device="meta").to(G0)


@needs(1)
def test_an_absent_gpu_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(torch.cuda.device_count())


# The current device and the default device


@needs(2)
def test_each_thread_has_a_current_device():
    with torch.cuda.device(1), ThreadPoolExecutor(1) as pool:
        assert ones(1, device="cuda").device == torch.ones(1).cuda().device == G1
        assert pool.submit(lambda: ones(1, device="cuda").device).result() == G0
    assert torch.cuda.current_device() == 0


@needs(2)
def test_accelerator_and_cuda_agree():
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()
    with torch.accelerator.device_index(1):
        assert torch.cuda.current_device() == 1
    torch.cuda.set_device(1)
    assert torch.accelerator.current_device_index() == 1
    torch.accelerator.set_device_index(0)
    assert torch.cuda.current_device() == 0


@needs(2)
def test_default_device():
    with torch.device(G1):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == G1
        assert torch.get_default_device() == G1
        assert ones(1, device="cpu").device == CPU
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device() == torch.zeros(1).device == G0
    finally:
        torch.set_default_device(None)
    assert torch.get_default_device() == CPU


# Which devices may meet


@needs(1)
@cases(
    "mix",
    add=lambda c, g: g + c,
    gpu_scalar=lambda c, g: c + g.sum(),
    into_a_cpu_scalar=lambda c, g: c.sum().add_(g.sum()),
    matmul=lambda c, g: g @ c,
    cat=lambda c, g: torch.cat([g, c]),
    stack_of_scalars=lambda c, g: torch.stack([g.sum(), c.sum()]),
    gpu_index=lambda c, g: c[g.long()],
    index_select=lambda c, g: g.index_select(0, c[0].long()),
    embedding=lambda c, g: F.embedding(c.long(), g),
    targets=lambda c, g: F.cross_entropy(g, c[0].long()),
    class_weights=lambda c, g: F.cross_entropy(g, g[0].long(), weight=c[0]),
    old_constructor=lambda c, g: g + torch.Tensor([1, 2]),
    storage=lambda c, g: c.set_(g.untyped_storage()),
    gradient=lambda c, g: setattr(g, "grad", c),
)
def test_the_cpu_and_a_gpu_may_not_meet(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(2, 2), ones(2, 2))


@needs(2)
@cases(
    "mix",
    add=lambda a, b: a + b,
    scalar=lambda a, b: a + b.sum(),
    matmul=lambda a, b: a @ b,
    out=lambda a, b: torch.add(a, a, out=b),
    index=lambda a, b: a[b.long()],
    foreach=lambda a, b: torch._foreach_add([a], [b]),
    sparse_product=lambda a, b: torch.sparse.mm(a.to_sparse(), b),
    sparse_parts=lambda a, b: torch.sparse_coo_tensor(a.long(), b[0], check_invariants=False),
)
def test_two_gpus_may_not_meet(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(ones(2, 2), ones(2, 2, device=G1))


@needs(1)
def test_cpu_scalars_and_indices_may_meet_a_gpu():
    g = ones(2)
    assert (g * torch.tensor(2.0)).device == (torch.tensor(2.0) * g.sum()).device == G0
    assert g[torch.tensor([0])].device == g[torch.tensor([True, False])].device == G0
    g[torch.tensor([0])] = 5
    g[1:] = torch.tensor([7.0])
    assert g[[1, 0]].tolist() == [7, 5]


@needs(2)
def test_copies_and_lists_may_span_devices():
    g = ones(2, device=G1)
    assert torch.zeros(2).copy_(g).device == CPU
    assert ones(2).copy_(g).device == G0
    assert [t.device for t in torch._foreach_neg([g, g.to(G0)])] == [G1, G0]


@needs(2)
def test_one_optimizer_may_span_devices():
    weights = [nn.Parameter(ones(2, device=device)) for device in (G1, G0, G1)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    assert nn.utils.clip_grad_norm_(weights, 6**0.5 / 2).device == G1
    torch.optim.SGD(weights, lr=1).step()
    torch.testing.assert_close(torch.cat([w.cpu() for w in weights]), torch.full([6], 0.5))


@needs(1)
def test_arrays_need_the_cpu():
    pytest.importorskip("numpy")
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        ones(2).numpy()
    assert ones(2).cpu().numpy().sum() == ones(2).numpy(force=True).sum() == 2


@needs(1)
def test_sequence_lengths_stay_on_the_cpu():
    lengths = torch.tensor([2, 3])
    packed = nn.utils.rnn.pack_padded_sequence(ones(3, 2, 4), lengths, enforce_sorted=False)
    assert (packed.data.device, packed.batch_sizes.device) == (G0, CPU)
    padded, returned = nn.utils.rnn.pad_packed_sequence(packed)
    assert (padded.device, returned.device, returned.tolist()) == (G0, CPU, [2, 3])
    with pytest.raises(RuntimeError, match="1D CPU int64 tensor"):
        nn.utils.rnn.pack_padded_sequence(ones(3, 2, 4), lengths.to(G0), enforce_sorted=False)


# Gradients


@needs(2)
def test_gradients_travel_back():
    x = torch.ones(3, requires_grad=True)
    y = x.to(G0)
    y.retain_grad()
    z = torch.zeros(3, device=G1).copy_(y * 2)
    (z[1:].sum() + y.to(G1)[0]).backward()
    assert (x.grad.device, y.grad.device, x.grad.tolist()) == (CPU, G0, [1, 2, 2])


@needs(1)
def test_gradients_of_cpu_scalars_and_assigned_slices_return_to_the_cpu():
    scalar, values = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    g = ones(3) * scalar[0]
    g[:2] = values
    g.sum().backward()
    assert (scalar.grad.device, scalar.grad.tolist()) == (CPU, [1, 0])
    assert (values.grad.device, values.grad.tolist()) == (CPU, [1, 1])


@needs(2)
def test_function_transforms_cross_devices():
    gradients = torch.vmap(torch.func.grad(lambda row: (row.to(G0) * 2).sum()))(
        ones(1, 2, device=G1)
    )
    assert (gradients.device, gradients.tolist()) == (G1, [[2, 2]])


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target, gradient_target):
        ctx.gradient_target = gradient_target
        return x.to(target)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.gradient_target).to_sparse(), None, None


@needs(2)
def test_a_custom_function_returns_each_gradient_to_its_input():
    x = ones(2, device=G1, requires_grad=True)
    Send.apply(x, G0, G1).sum().backward()
    assert (x.grad.device, x.grad.is_sparse) == (G1, True)
    with pytest.raises(RuntimeError, match="invalid gradient at index 0"):
        Send.apply(x, G0, G0).sum().backward()


@needs(2)
def test_backward_hooks_run_with_their_gpu_current():
    seen = []
    layer = nn.Linear(2, 2, device=G1)
    layer.register_full_backward_hook(lambda *_: seen.append(torch.cuda.current_device()))
    x = ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append(torch.cuda.current_device()))
    layer(x.to(G1)).sum().backward()
    assert seen == [1, 0]
    assert torch.cuda.current_device() == 0


# Sparse tensors


@needs(2)
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_sparse_tensor_is_with_its_parts(layout):
    host = sparse(layout, CPU)
    for s in (sparse(layout, G1), host.to(G1), sparse(layout, G0).to(G1)):
        parts = [s._indices()] if layout == "coo" else [s.crow_indices(), s.col_indices()]
        weight = ones(2, 3, device=G1, requires_grad=True)
        torch.sparse.mm(s, weight).sum().backward()
        assert {t.device for t in (s, s.to_dense(), weight.grad, *parts)} == {G1}
        assert weight.grad[:, 0].tolist() == [2, 1]
    assert host.to_dense().device == CPU


@needs(1)
def test_a_sparse_constructor_moves_its_parts_to_a_named_device():
    s = torch.sparse_csr_tensor(
        [0, 1], torch.tensor([0]), [1.0], (1, 1), device=G0, check_invariants=False
    )
    assert {t.device for t in (s.crow_indices(), s.col_indices(), s.values())} == {G0}


@needs(2)
def test_bags_and_row_updates_stay_on_their_gpu():
    table = ones(5, 2, device=G1, requires_grad=True)
    rows, offsets = torch.tensor([0, 3, 3], device=G1), torch.tensor([0, 1], device=G1)
    scale = ones(3, device=G1, requires_grad=True)
    bags = F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=scale, sparse=True)
    bags.sum().backward()
    gradient = table.grad.coalesce()
    with torch.no_grad():
        table.index_add_(0, gradient.indices()[0], gradient.values())
        table.index_copy_(0, rows[:1], bags[1:])
    assert {t.device for t in (bags, scale.grad, gradient.indices(), table)} == {G1}
    assert table[:, 0].tolist() == [2, 1, 1, 3, 1]


# Storages and files


@needs(2)
@pytest.mark.parametrize(("source", "target"), [(G1, CPU), (CPU, G1), (G0, G1)], ids=str)
def test_views_can_be_rebuilt_on_a_moved_storage(source, target):
    base = torch.arange(6.0, device=source)
    assert base[2:].untyped_storage() is base.untyped_storage()
    as_bytes = torch.empty(0, dtype=torch.uint8, device=source).set_(base.untyped_storage())
    for storage in (
        as_bytes.to(target).untyped_storage(),
        base.untyped_storage().to(device=target),
    ):
        view = torch.empty(0, device=target).set_(storage, 1, (2,), (2,))
        assert (storage.device, view.device, view.tolist()) == (target, target, [1, 3])


@needs(2)
@pytest.mark.parametrize(
    ("location", "expected"), [(None, G1), ("cpu", CPU), (G0, G0), ({"cuda:1": "cuda:0"}, G0)]
)
@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
def test_a_file_records_its_devices(location, expected):
    file, base = io.BytesIO(), torch.arange(4.0, device=G1)
    torch.save({"base": base, "view": base[2:], "sparse": sparse("coo", G1)}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    assert {t.device for t in loaded.values()} == {expected}
    loaded["base"].add_(1)
    assert loaded["view"].tolist() == [3, 4]


@needs(2)
def test_loading_state_keeps_the_devices_of_the_model():
    source, target = nn.Linear(2, 2, device=G1), nn.Linear(2, 2, device=G0)
    saved, resumed = torch.optim.Adam(source.parameters()), torch.optim.Adam(target.parameters())
    source(ones(2, device=G1)).sum().backward()
    saved.step()
    target.load_state_dict(source.state_dict())
    resumed.load_state_dict(saved.state_dict())
    assert target.weight.device == resumed.state[target.weight]["exp_avg"].device == G0


# Random numbers

DRAWS = {
    "rand": lambda device: torch.rand(64, device=device),
    "randint": lambda device: torch.randint(1000, (64,), device=device),
    "randperm": lambda device: torch.randperm(64, device=device),
    "like": lambda device: torch.randn_like(ones(64, device=device)),
    "in_place": lambda device: ones(64, device=device).normal_(),
    "dropout": lambda device: F.dropout(ones(64, device=device)),
    "fused_dropout": lambda device: torch.native_dropout(ones(64, device=device), 0.5, True)[0],
    "multinomial": lambda device: ones(1000, device=device).multinomial(64),
    "poisson": lambda device: torch.poisson(ones(64, device=device)),
}


@needs(1)
@cases("draw", **DRAWS)
def test_a_gpu_has_its_own_generator(draw):
    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    first, second = draw(G0).tolist(), draw(G0).tolist()
    assert first != second
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.manual_seed(1)
    assert draw(CPU).tolist() != first
    assert draw(G0).tolist() == first


@needs(2)
def test_gpus_are_seeded_together_and_advance_apart():
    torch.manual_seed(1)
    first = torch.rand(8, device=G0).tolist()
    assert torch.rand(8, device=G1).tolist() == first
    torch.cuda.manual_seed(1)
    assert torch.rand(8, device=G0).tolist() == first
    assert torch.rand(8, device=G1).tolist() != first


@needs(2)
def test_random_state_can_be_saved_and_moved():
    state = torch.cuda.get_rng_state(G1)
    assert (state.device, state.numel()) == (CPU, 16)
    with torch.random.fork_rng([1]):
        first = torch.rand(8, device=G1).tolist()
    assert torch.rand(8, device=G1).tolist() == first
    torch.cuda.set_rng_state(state, G0)
    assert torch.rand(8, device=G0).tolist() == first


@needs(1)
def test_a_generator_serves_its_own_type_of_device():
    generator = torch.Generator(device=G0).manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert (generator.device, generator.initial_seed()) == (G0, 3)
    default_state, state = torch.cuda.get_rng_state(), generator.get_state()
    first = torch.randperm(64, device=G0, generator=generator)
    assert torch.equal(first, torch.randperm(64, device=G0, generator=generator.set_state(state)))
    assert torch.equal(torch.cuda.get_rng_state(), default_state)
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        torch.rand(2, device=G0, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="'cpu' device type for generator"):
        torch.rand(2, generator=generator)


@needs(2)
def test_threads_on_their_own_gpus_draw_repeatably():
    barrier = threading.Barrier(2, timeout=60)

    def draws(device, together):
        results = []
        for _ in range(20):
            if together:
                barrier.wait()
            results.append(F.dropout(torch.rand(8, device=device)).tolist())
        return results

    torch.manual_seed(0)
    expected = [draws(device, False) for device in (G0, G1)]
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(draws, (G0, G1), (True, True))) == expected


@needs(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_dropout(reentrant):
    x = ones(64, device=G1, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


# Streams, pinned memory and the allocator


@needs(2)
def test_a_stream_brings_its_device():
    side = torch.cuda.Stream(G1)
    default = torch.cuda.current_stream(G1)
    assert side.device == G1
    assert side != default == torch.cuda.default_stream(G1)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        x = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
        ready = side.record_event()
    assert (torch.cuda.current_device(), torch.cuda.current_stream(G1)) == (0, default)
    default.wait_event(ready)
    side.wait_stream(default)
    x.record_stream(default)
    ready.synchronize()
    assert ready.query()
    assert (x.device, x.tolist()) == (G1, [1, 1])


@needs(1)
def test_only_dense_gpu_tensors_record_a_stream():
    stream, s = torch.cuda.Stream(), sparse("csr", G0)
    for part in (s.values(), s.crow_indices(), s.col_indices()):
        part.record_stream(stream)
    for refused in (s, torch.ones(2)):
        with pytest.raises(RuntimeError, match="record_stream"):
            refused.record_stream(stream)


@needs(1)
def test_pinned_memory():
    host = torch.ones(4)
    pinned = host.pin_memory()
    assert (host.is_pinned(), pinned.is_pinned(), pinned.device) == (False, True, CPU)
    assert pinned.pin_memory() is pinned
    assert pinned[1:].is_pinned()
    assert not pinned.clone().is_pinned()
    assert torch.empty(4, pin_memory=True).is_pinned()
    assert ones(4).to(CPU, non_blocking=True).is_pinned()
    with pytest.raises(RuntimeError, match="CPU tensors can be pinned"):
        ones(4).pin_memory()


@needs(1)
def test_memory_follows_the_tensors():
    size = 1 << 16
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(G0)
    before = torch.cuda.memory_allocated(G0)
    view = torch.empty(size, dtype=torch.uint8, device=G0)[:1]
    assert torch.cuda.memory_allocated(G0) == before + size <= torch.cuda.memory_reserved(G0)
    del view
    assert torch.cuda.memory_allocated(G0) == torch.accelerator.memory_allocated(0) == before
    assert torch.cuda.max_memory_allocated(G0) == before + size
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate"):
        torch.empty(1 << 48, dtype=torch.uint8, device=G0)


def waits(simulation, action):
    if simulation is not None:
        before = simulation.synchronizations
        action()
        return simulation.synchronizations > before
    torch.cuda.set_sync_debug_mode("error")
    try:
        action()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@needs(1)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@cases(
    "action",
    item=lambda g: g[0].item(),
    truth=lambda g: bool(g[0]),
    tolist=lambda g: g.tolist(),
    to_host=lambda g: g.cpu(),
    to_gpu=lambda g: torch.ones(2).to(G0),
    from_data=lambda g: torch.tensor([1], device=G0),
    list_index=lambda g: g[[0, 1]],
    assigned_number=lambda g: g.__setitem__(g - 1, 1),
    nonzero=lambda g: g.nonzero(),
    mask=lambda g: g[g > 0],
    unique=lambda g: g.unique(),
    repeat_interleave=lambda g: g.repeat_interleave(g),
    stream=lambda g: torch.cuda.current_stream().synchronize(),
)
def test_the_host_waits(gpus, action):
    g = ones(2, dtype=torch.int64)
    assert waits(gpus, lambda: action(g))


@needs(1)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@cases(
    "action",
    arithmetic=lambda g: (g * 2).sum() + torch.tensor(1),
    gpu_index=lambda g: g[g],
    from_pinned=lambda g: torch.ones(2, pin_memory=True).to(G0, non_blocking=True),
    to_pinned=lambda g: g.to(CPU, non_blocking=True),
    masked_fill=lambda g: g.__setitem__(g > 0, 0),
    one_hot=lambda g: F.one_hot(g, 3),
    sized_repeat=lambda g: g.repeat_interleave(g, output_size=2),
)
def test_the_host_does_not_wait(gpus, action):
    g = ones(2, dtype=torch.int64)
    assert not waits(gpus, lambda: action(g))


# Mixed precision


@needs(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    layer, x = nn.Linear(2, 2, device=G0), ones(3, 2)
    with torch.autocast("cuda", dtype=dtype), ThreadPoolExecutor(1) as pool:
        assert torch.is_autocast_enabled("cuda")
        assert torch.get_autocast_dtype("cuda") == dtype
        y = layer(x)
        loss = F.cross_entropy(y, x[:, 0].long())
        assert y.dtype == y.relu().dtype == (x @ x.T).dtype == dtype
        assert loss.dtype == y.softmax(1).dtype == y.sum().dtype == torch.float32
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
        assert pool.submit(layer, x).result().dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert layer(x).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    loss.backward()
    assert (layer.weight.grad.dtype, layer.weight.grad.device) == (torch.float32, G0)


@needs(1)
def test_cpu_autocast_leaves_gpu_tensors_alone():
    x = ones(2, 2)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert (x @ x).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.bfloat16


@needs(2)
@pytest.mark.parametrize(("factor", "weight", "scale"), [(1.0, 0, 8), (float("inf"), 1, 4)])
def test_gradient_scaling_with_sparse_gradients(factor, weight, scale):
    table = nn.Embedding.from_pretrained(ones(3, 2, device=G1), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cuda", init_scale=8)
    scaler.scale(table(torch.tensor([0], device=G1)).sum() * factor).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (table.weight[0, 0].item(), scaler.get_scale()) == (weight, scale)


# DataParallel


class Probe(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2, device=G1)
        self.body = body
        self.not_a_buffer = ones(2, device=G1)

    def forward(self, x):
        return self.body(self, x)


@needs(2)
def test_replicas_have_their_gpus_current():
    seen = set()

    def body(replica, x):
        seen.add((x.device, replica.weight.device, torch.cuda.current_device()))
        return x + torch.zeros(2).cuda()

    assert nn.DataParallel(Probe(body), [1, 0])(torch.ones(4, 2)).device == G1
    assert seen == {(G1, G1, 1), (G0, G0, 0)}


@needs(2)
def test_a_plain_attribute_is_not_replicated():
    model = nn.DataParallel(Probe(lambda replica, x: x + replica.not_a_buffer), [1, 0])
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(4, 2))


@needs(2)
def test_the_module_must_be_on_the_first_gpu():
    with pytest.raises(RuntimeError, match=r"on device cuda:1 \(device_ids\[0\]\)"):
        nn.DataParallel(nn.Linear(2, 2, device=G0), [1, 0])(torch.ones(4, 2))
