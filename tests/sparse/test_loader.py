import numpy as np
import pytest
import scipy.sparse
import torch

from tests.support.data import dataset, matrix
from trainer import (
    PlacementError,
    Shards,
    SparseDataset,
    SparseLoader,
    device_guard,
    simulate,
    sparse_tensor,
)
from trainer.errors import CheckpointError, DataError
from trainer.placement import tensors_in

G0, G1 = torch.device("cuda:0"), torch.device("cuda:1")
LAYOUTS = {"csr": torch.sparse_csr, "coo": torch.sparse_coo, "dense": torch.strided}


def numbered(rows=23, **options):
    return SparseDataset(matrix(rows, **options), np.arange(rows))


def order(loader):
    return [y.tolist() for _, y in loader]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("resident", [True, False])
def test_batches_equal_scipy_slices(device, layout, resident):
    for seed in range(8):
        random = np.random.default_rng(seed)
        rows, width = int(random.integers(1, 40)), int(random.integers(1, 30))
        x = matrix(rows, width, random.choice([0, 0.1, 0.9]), seed)
        chosen = random.permutation(rows)[: max(rows - seed, 1)]
        data = SparseDataset(x, np.arange(rows)).subset(chosen)
        loader = SparseLoader(
            data, int(random.integers(1, 12)), device, True, seed, layout, resident
        )
        batches = list(loader)
        assert len(batches) == len(loader)
        assert sorted(row for _, y in batches for row in y.tolist()) == sorted(chosen)
        for batch, y in batches:
            assert (batch.layout, batch.device, y.device) == (LAYOUTS[layout], device, device)
            np.testing.assert_array_equal(batch.to_dense().cpu(), x[y.tolist()].toarray())


@pytest.mark.parametrize("resident", [True, False])
def test_label_sets_are_made_dense_on_the_device(device, resident):
    labels = matrix(23, 5, 0.3, seed=1) != 0
    loader = SparseLoader(SparseDataset(matrix(23), labels), 10, device, resident=resident)
    np.testing.assert_array_equal(torch.cat([y for _, y in loader]).cpu(), labels.toarray())


def test_one_shard_for_each_device(two_gpus):
    data = numbered(14)
    (x, y), (last, _) = SparseLoader(data, 13, ["cuda:1", "cuda:0"])
    assert isinstance(x, Shards) and y.device == G1
    assert [(part.device, len(part)) for part in (*x, *last)] == [
        (G1, 7),
        (G0, 6),
        (G1, 1),
        (G0, 0),
    ]
    np.testing.assert_array_equal(x[1].to_dense().cpu(), data.to_scipy()[7:13].toarray())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("resident", [True, False])
def test_batches_neither_wait_nor_pass_through_another_gpu(sim, layout, resident):
    batches = iter(SparseLoader(numbered(), 4, [1, 0], layout=layout, resident=resident))
    next(batches)
    waits, sent = sim.synchronizations, sim.transferred_bytes["cpu", "cuda:0"]
    assert len(list(batches)) == 5
    # Only a copy from pinned memory is no wait, so this also shows that all was pinned.
    assert sim.synchronizations == waits and sim.bytes_between_gpus == 0
    assert not resident or sim.transferred_bytes["cpu", "cuda:0"] - sent < 5 * 64


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("density", [0, 0.2])
def test_gpu_0_is_never_touched(resident, density):
    with simulate(2, allowed=[1]) as sim:
        for x, _ in SparseLoader(numbered(density=density), 5, G1, resident=resident):
            assert {x.crow_indices().device, x.col_indices().device, x.values().device} == {G1}
        assert sim.contexts == {"cuda:1"} and torch.cuda.current_device() == 0


@pytest.mark.parametrize(("memory", "kept"), [(1 << 20, True), (1 << 14, False)])
def test_left_alone_it_takes_a_quarter_of_free_memory_at_most(memory, kept):
    with simulate(1, memory=memory):
        loader = SparseLoader(numbered(300), 5, G0)
        next(iter(loader))
        assert bool(loader.resident_bytes) == kept == (torch.cuda.memory_allocated(0) > 4096)


def test_shuffling_is_seeded_and_differs_by_epoch():
    loader, twin = (SparseLoader(numbered(), 5, shuffle=True, seed=3) for _ in range(2))
    next(iter(twin))
    first, second = order(loader), order(loader)
    assert first != second and [order(twin), order(twin)] == [first, second]
    assert order(SparseLoader(numbered(), 5, shuffle=True, seed=4)) != first


@pytest.mark.parametrize("stop", range(1, 6))
def test_state_resumes_anywhere(stop):
    whole, first, second = (SparseLoader(numbered(), 5, shuffle=True) for _ in range(3))
    batches = iter(first)
    seen = [next(batches)[1].tolist() for _ in range(stop)]
    second.load_state_dict(first.state_dict())
    assert seen + order(second) + order(second) == order(whole) + order(whole)


def test_state_of_other_data_is_refused():
    with pytest.raises(CheckpointError, match="rows=23 but now has rows=9"):
        SparseLoader(numbered(9)).load_state_dict(SparseLoader(numbered()).state_dict())


def test_without_targets_it_yields_features():
    assert [list(x.shape) for x in SparseLoader(SparseDataset(matrix(3)), 2)] == [[2, 30], [1, 30]]


def test_dataset_takes_any_format_and_leaves_it_alone():
    x = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    for form in (x, x.tocoo(), scipy.sparse.csc_matrix(x), x.toarray()):
        assert SparseDataset(form).to_scipy().toarray().tolist() == [[2, 0, 5]]
    assert x.indices.tolist() == [2, 0, 2]


def test_bad_data_is_refused_on_the_way_in():
    outside = matrix()
    outside.indices[3] = 99
    cases = {
        "malformed": lambda: SparseDataset(outside),
        "row 1, column 0 is inf": lambda: SparseDataset(np.array([[0], [1e39]])),
        "50 rows but there are 3 targets": lambda: SparseDataset(matrix(), [0, 1, 0]),
        "target of row 1 is nan": lambda: SparseDataset(matrix(2), [0, np.nan]),
        "array of numbers": lambda: SparseDataset(matrix(2), ["a", "b"]),
    }
    for message, make in cases.items():
        with pytest.raises(DataError, match=message):
            make()


def test_fingerprint_follows_the_content():
    data = dataset()
    others = (
        dataset(seed=1),
        data.subset(np.arange(49)),
        SparseDataset(data.to_scipy(), 1 - data.targets),
    )
    assert data.fingerprint() == dataset().fingerprint()
    assert len({each.fingerprint()["sha256"] for each in (data, *others)}) == 4


@pytest.mark.parametrize("count", [0, 2])
def test_sparse_tensor_lands_with_its_inputs(count):
    with simulate(2, allowed=[1]):
        indices = torch.arange(count, device=G1).repeat(2, 1)
        with device_guard(G0):
            x = sparse_tensor(indices, torch.ones(count, device=G1), (2, 2))
        assert {x.device, x._indices().device, x._values().device} == {G1}
        assert x.to_dense().sum().item() == count


def test_sparse_tensor_needs_one_device(two_gpus):
    indices, values = torch.tensor([[0], [1]], device=G0), torch.ones(1, device=G1)
    with pytest.raises(PlacementError, match="indices are on cuda:0 but values are on cuda:1"):
        sparse_tensor(indices, values, (2, 2))
    assert tensors_in(sparse_tensor(indices, values, (2, 2), device=G0))[0].device == G0
    with pytest.raises(DataError, match="cannot build"):
        sparse_tensor([[0], [5]], [1.0], (2, 2))


def test_resident_targets_are_aligned_wherever_their_batch_falls(one_gpu):
    data = SparseDataset(np.eye(35, dtype=np.float32), np.arange(35.0))
    targets = [y for _, y in SparseLoader(data, 5, "cuda:0", resident=True)]
    assert torch.cat(targets).tolist() == list(range(35))
    assert all(y.storage_offset() * y.element_size() % 256 == 0 for y in targets)
