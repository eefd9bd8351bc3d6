import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, Normalizer

from tests.readers.helpers import all_rows, dense, first, restored
from trainer.errors import ConfigError
from trainer.readers import LibsvmReader, cache, read_libsvm, weighting

REFERENCES = {
    "tfidf": lambda: TfidfTransformer(sublinear_tf=True),
    "unit_rows": Normalizer,
    "max_abs": MaxAbsScaler,
}


@pytest.fixture
def counts(tmp_path):
    matrix = np.random.default_rng(0).poisson(0.3, (50, 20)) * 3.0
    matrix[[0, 17, 49]] = 0
    matrix[:30, 5] = 0  # A column that only validation rows use.
    dump_svmlight_file(matrix, np.arange(50) % 2, str(tmp_path / "counts"))
    return scipy.sparse.csr_matrix(matrix), tmp_path / "counts"


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "steps",
    [["tfidf"], ["unit_rows"], ["max_abs"], ["max_abs", "unit_rows"], ["tfidf", "max_abs"]],
)
def test_weighting_is_scikit_learns_fitted_on_training_rows(steps, mapped, counts, monkeypatch):
    if mapped:
        monkeypatch.setattr(weighting, "BLOCK_ENTRIES", 7)
        monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    matrix, path = counts
    reference = make_pipeline(*(REFERENCES[step]() for step in steps))
    reference.fit(matrix[:30])
    expected = matrix
    for _, step in reference.steps:
        expected = step.transform(expected)
    reader = LibsvmReader("classes", weighting=steps)
    train, val = reader.fit(path, first(30))
    later = restored(reader, LibsvmReader("classes"))
    for found in (dense(later.read(path)), dense(later.encode(matrix))):
        np.testing.assert_allclose(found, expected.toarray(), rtol=1e-6)
        np.testing.assert_array_equal(found, np.vstack([dense(train), dense(val)]))


def test_tfidf_keeps_signs_fractions_and_stored_zeros(write):
    dataset = read_libsvm(write("0 1:0.1 2:-0.2 3:0\n1 3:0\n"), weighting=["tfidf"])
    np.testing.assert_allclose(dense(dataset), np.array([[1, -2, 0], [0, 0, 0]]) / 5**0.5, 1e-6)


def test_too_many_columns_to_weight(write):
    with pytest.raises(ConfigError, match=r"data\.hash_features"):
        read_libsvm(write("0 1:1\n1 2000000000:1\n"), weighting=["tfidf"])


def splitmix(number):
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    number = (number ^ number >> 27) * 0x94D049BB133111EB % 2**64
    return number ^ number >> 31


def test_hashing_sums_columns_alike_in_files_and_in_memory(counts):
    assert splitmix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # SplitMix64's first output.
    matrix, path = counts
    expected = matrix @ np.eye(7)[[splitmix(column) % 7 for column in range(20)]]
    reader = LibsvmReader("classes", hash_features=7)
    train, _ = reader.fit(path, all_rows)
    later = restored(reader, LibsvmReader("classes"))
    for dataset in (train, later.read(path), later.encode(matrix)):
        np.testing.assert_array_equal(dense(dataset), expected)
        assert dataset.features.to_scipy().has_canonical_format


def test_hashing_takes_indices_of_63_bits(write):
    dataset = read_libsvm(write(f"0 {2**63 - 2}:2 1:1\n1 1:1\n"), hash_features=1000)
    assert dense(dataset)[0, splitmix(2**63 - 3) % 1000] == 2


def test_a_matrix_in_memory_follows_the_width_rule(counts, caplog):
    reader = LibsvmReader("classes")
    reader.fit(counts[1], all_rows)
    assert reader.encode(scipy.sparse.eye(3)).shape == (3, 20)
    np.testing.assert_array_equal(dense(reader.encode(scipy.sparse.eye(22))), np.eye(22, 20))
    assert "dropped 2 values" in caplog.text


def test_a_state_of_version_1_stays_readable(write):
    reader = LibsvmReader("classes")
    reader.load_state_dict(
        {
            "version": 1,
            "format": "libsvm",
            "labels": "classes",
            "classes": torch.tensor([-1, 1]),
            "width": 2,
            "hash_features": None,
            "weighting": [{"step": "max_abs", "columns": torch.tensor([2.0, 4.0])}],
            "index_base": 1,
        }
    )
    dataset = reader.read(write("1 1:1 2:1\n"))
    assert (dense(dataset).tolist(), dataset.targets.tolist()) == ([[0.5, 0.25]], [1])
