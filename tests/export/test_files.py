"""The exported files, in ONNX Runtime and in torch, beside the model that they came from."""

import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scipy.sparse
import torch
from torch import nn

from trainer import FieldEmbedding, SparseDataset, SparseLinear, SparseLoader, models, tasks
from trainer.errors import ConfigError
from trainer.export.files import write_files
from trainer.export.tracing import Scorer

FIELDS, WIDTH = [3, 0, 9, 18], 30


def matrix(rows, density=0.2):
    random = np.random.default_rng(rows)
    dense = random.normal(size=(rows, WIDTH)) * (random.random((rows, WIDTH)) < density)
    return scipy.sparse.csr_array(dense.astype(np.float32))


def export(folder, model, task, layout="csr"):
    torch.manual_seed(0)
    for parameter in model.parameters():  # Some start from zero, which would hide them.
        nn.init.normal_(parameter, std=0.3)
    sparse = "coo" if layout == "coo" else "csr"
    loaders = (SparseLoader(SparseDataset(matrix(rows)), layout=sparse) for rows in (9, 2, 1))
    batches = [batch for loader in loaders for batch in loader]
    write_files(folder, Scorer(model, task, batches[0], layout == "dense").eval(), batches, {})


def assert_agreement(folder, model, task, layout):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    program = torch.export.load(folder / "model.pt2").module()
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        contents = [*map(archive.read, archive.namelist()), (folder / "model.onnx").read_bytes()]
    assert not any(str(Path(models.__file__).parents[2]).encode() in each for each in contents)
    single = scipy.sparse.csr_array(np.eye(1, WIDTH, 4, np.float32))
    for x in (single, matrix(1), matrix(1, 0), matrix(3, 0), matrix(5, 1), matrix(3000, 0.05)):
        parts = x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data
        with torch.no_grad():
            expected = task.predict(model, *SparseLoader(SparseDataset(x), 5000, layout=layout))
            again = program(*map(torch.from_numpy, parts))
        [found] = session.run(None, dict(zip(("offsets", "indices", "values"), parts, strict=True)))
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(again, expected, atol=1e-5, rtol=1e-5)


BUNDLED = {
    "deepfm": lambda outputs: models.DeepFM(FIELDS, outputs, 4, [8]),
    "dcn": lambda outputs: models.DCN(FIELDS, outputs, 4, 2, [8]),
    "fm": lambda outputs: models.FactorizationMachine(WIDTH, outputs),
    "mlp": lambda outputs: models.MLP(WIDTH, outputs, [8, 4], 0.5),
    "linear": lambda outputs: models.Linear(WIDTH, outputs),
}


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_model_takes_batches_of_any_size(tmp_path, name, outputs):
    model, task = BUNDLED[name](outputs), tasks.Classification()
    export(tmp_path, model, task)
    assert_agreement(tmp_path, model, task, "csr")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "outputs", "layout"),
    [
        (tasks.Regression(3.0, 2.0), 1, "dense"),
        (tasks.Multilabel(), 4, "coo"),
        (tasks.Ranking(), 1, "csr"),
        (tasks.Classification(), 2, "dense"),
    ],
)
def test_the_output_is_the_tasks_scores(tmp_path, task, outputs, layout):
    model = BUNDLED["fm"](outputs)
    export(tmp_path, model, task, layout)
    assert_agreement(tmp_path, model, task, layout)


class Own(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(torch.empty(WIDTH, 3))
        self.dense, self.fields = nn.Linear(WIDTH, 3), FieldEmbedding(FIELDS, 4)
        self.bag = nn.EmbeddingBag(WIDTH, 3, mode="sum", include_last_offset=True)
        self.attend = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.compute(self, x)


def attention(self, x):
    vectors = self.fields(x)
    return self.attend(vectors, vectors, vectors)[0].reshape(len(x), -1)


def by_indices(self, x):
    rows, columns = x.coalesce().indices()
    terms = self.weight[columns] * x.values()[:, None]
    return torch.zeros(x.size(0), 3).index_add(0, rows, terms)


OWN = {
    "attention": (attention, "csr"),
    "linear": (lambda self, x: self.dense(x) + x @ self.weight, "csr"),
    "mm": (lambda self, x: torch.sparse.mm(x, self.weight) + torch.mm(x, self.weight), "coo"),
    "to_dense": (lambda self, x: self.dense(x.to_dense().tanh()), "csr"),
    "bag": (lambda self, x: self.bag(x.col_indices(), x.crow_indices(), x.values()), "csr"),
    "indices": (by_indices, "coo"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_a_users_model_of_our_layers_or_plain_torch(tmp_path, name):
    compute, layout = OWN[name]
    model, task = Own(compute), tasks.Regression()
    export(tmp_path, model, task, layout)
    assert_agreement(tmp_path, model, task, layout)
    assert "len" not in globals()


class Odd(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def forward(self, x):
        return self.compute(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: torch.stack([row * 2 for row in x]), "number of rows"),
        (lambda x: x if len(x) > 100 else -x, "number of rows"),
        (lambda x: torch.special.bessel_j0(x), "bessel_j0"),
        (lambda x: x.double().tan(), "Tan"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, capfd, compute, reason):
    model = nn.Sequential(SparseLinear(WIDTH, 4), nn.ReLU(), Odd(compute), nn.Identity())
    with pytest.raises(ConfigError, match=rf"^the layer model\.2 \(Odd\) cannot be .*{reason}"):
        export(tmp_path, model, tasks.Regression())
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_an_operator_on_the_sparse_batch_is_named(tmp_path):
    model = nn.Sequential(Odd(torch.abs), SparseLinear(WIDTH, 1))
    with pytest.raises(ConfigError, match=r"model\.0 \(Odd\) .* abs cannot be traced on a sparse"):
        export(tmp_path, model, tasks.Regression())


@pytest.mark.slow
def test_files_that_score_otherwise_are_not_kept(tmp_path):
    model = nn.Sequential(SparseLinear(WIDTH, 1), Odd(lambda x: x + torch.compiler.is_exporting()))
    with pytest.raises(ConfigError, match="differs from the run's scores by 1, so nothing"):
        export(tmp_path, model, tasks.Regression())
    assert not list(tmp_path.iterdir())
