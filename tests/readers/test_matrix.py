import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.readers.helpers import all_rows, dense, own_labels, restored
from trainer.errors import DataError
from trainer.readers import MatrixReader

MATRIX = np.array([[1.5, 0, 0], [0, -2, 4], [0, 0, 0]])
SETS = np.array([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]])
MARKET = "%%MatrixMarket matrix coordinate real general\n% note\n3 3 3\n1 1 1.5\n2 2 -2\n2 3 4\n"


def fit(path, kind="classes", **options):
    return MatrixReader(kind, **options).fit(path, all_rows)[0]


@pytest.fixture
def market(write):
    return write(MARKET, "x.mtx")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(layout, write, tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.coo_array(MATRIX).asformat(layout))
    write("+1\n-1\n1.0\n", "x.labels.txt")
    dataset = fit(tmp_path / "x.npz")
    np.testing.assert_array_equal(dense(dataset), MATRIX)
    assert own_labels(dataset) == [1, -1, 1]


@pytest.mark.parametrize(
    "options", [{}, {"field": "integer"}, {"field": "pattern"}, {"symmetry": "symmetric"}, None]
)
def test_matrix_market_as_scipy_writes_it(options, write, tmp_path):
    matrix = np.array([[1.0, 0, 1], [0, 0, 1], [1, 1, 0]])
    stored = matrix if options is None else scipy.sparse.coo_array(matrix)
    scipy.io.mmwrite(tmp_path / "x.mtx", stored, **options or {})
    write("a\nb\na", "x.labels.txt")
    np.testing.assert_array_equal(dense(fit(tmp_path / "x.mtx")), matrix)


@pytest.mark.parametrize(
    "text", ["\ufeff" + MARKET.replace("\n", " \r\n"), MARKET.rstrip(), MARKET + "\n\n"]
)
def test_matrix_market_as_editors_save_it(text, write):
    write("\ufeffa\r\nb \r\n\r\na\r\n\r\n", "x.labels.txt")
    dataset = fit(write(gzip.compress(text.encode()), "x.mtx.gz"))
    np.testing.assert_array_equal(dense(dataset), MATRIX)
    assert own_labels(dataset) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MARKET.replace("1.5", "1,5"), "line 4: '1 1 1,5' is not"),
        (MARKET.replace("real", "integer"), "line 4: '1 1 1.5' is not"),
        (MARKET.replace("-2", "nan"), "line 5"),
        (MARKET.replace("-2", "1e60"), "inf in float32"),
        (MARKET.replace("2 3 4", "2 9 4"), "out of bounds"),
        (MARKET.replace("2 3 4\n", ""), "Truncated"),
        (MARKET.replace("3 3 3", "3 3 99999999999"), "declares 99,999,999,999"),
        (MARKET.replace("3 3 3", "99999999999 3 3"), "has shape"),
        (MARKET.replace("real", "complex"), "real numbers"),
        ("", "mmwrite"),
    ],
)
def test_broken_matrix_market(text, message, write):
    with pytest.raises(DataError, match=f"x.mtx.*{message}"):
        fit(write(text, "x.mtx"))


def test_broken_npz(write, tmp_path):
    path = tmp_path / "x.npz"
    csr = {"format": "csr", "shape": [2, 2], "data": [1.0], "indices": [0], "indptr": [0, 1, 1]}
    for arrays in (
        {"dense": MATRIX},
        csr | {"indices": [5]},
        csr | {"indptr": [0, 10**6, 1]},
        csr | {"data": np.array([print], object)},
    ):
        np.savez(path, **arrays)
        with pytest.raises(DataError, match=r"x\.npz cannot be read.*save_npz"):
            fit(path)
    with pytest.raises(DataError, match="cannot be read"):
        fit(write("text", "x.npz"))


@pytest.mark.parametrize(
    ("array", "kind", "targets"),
    [
        (np.array([5, 3, 5]), "classes", [1, 0, 1]),
        (np.array(["b", "a", "b"]), "classes", [1, 0, 1]),
        (np.array([[0.5], [2], [-1]]), "values", [0.5, 2, -1]),
    ],
)
def test_labels_in_npy(array, kind, targets, market, tmp_path):
    np.save(tmp_path / "x.labels.npy", array)
    assert fit(market, kind).targets.tolist() == targets


@pytest.mark.parametrize("suffix", ["npy", "npz", "mtx"])
def test_label_sets_in_a_matrix(suffix, market, tmp_path):
    save = {"npy": np.save, "npz": scipy.sparse.save_npz, "mtx": scipy.io.mmwrite}[suffix]
    save(tmp_path / f"x.labels.{suffix}", SETS if suffix == "npy" else scipy.sparse.csr_array(SETS))
    dataset = fit(market, "sets")
    np.testing.assert_array_equal(dataset.targets.toarray(), SETS)
    assert dataset.classes == [0, 1, 2, 3]
    with pytest.raises(DataError, match="task=multilabel"):
        fit(market)


def test_label_sets_in_text(market, write):
    write("a, c\n\nb\n", "x.labels.txt")
    np.testing.assert_array_equal(fit(market, "sets").targets.toarray(), SETS[:, :3])


def test_label_files_that_do_not_fit(market, write, tmp_path):
    with pytest.raises(DataError, match=r"no labels.*x\.labels\.txt"):
        fit(market)
    text = write("label\n0\n1\n0\n", "x.labels.txt")
    with pytest.raises(DataError, match=r"has 3 rows, but .* has 4.*no header"):
        fit(market)
    np.save(tmp_path / "x.labels.npy", np.array([print] * 3, object))
    with pytest.raises(DataError, match="both give labels"):
        fit(market)
    text.unlink()
    with pytest.raises(DataError, match=r"astype\(str\)"):
        fit(market)


def test_parts_and_later_files(write, tmp_path, caplog):
    for name, matrix, labels in [("p1", np.eye(2), "a\nb"), ("p2", MATRIX, "b\nc\na")]:
        scipy.sparse.save_npz(tmp_path / f"{name}.npz", scipy.sparse.csr_array(matrix))
        write(labels, f"{name}.labels.txt")
    whole = fit(tmp_path / "p*")
    np.testing.assert_array_equal(dense(whole), np.vstack([np.eye(2, 3), MATRIX]))
    assert own_labels(whole) == list("abbca")

    reader = MatrixReader("classes")
    reader.fit(tmp_path / "p1.npz", all_rows)
    reader = restored(reader, MatrixReader("classes"))
    with pytest.raises(DataError, match=r"p2\.labels\.txt, line 2: the label 'c' is not among"):
        reader.read(tmp_path / "p*.npz")
    np.testing.assert_array_equal(dense(reader.read(write(MARKET), labelled=False)), MATRIX[:, :2])
    assert "dropped 1 value " in caplog.text
    assert dense(fit(tmp_path / "p2.npz", hash_features=1)).tolist() == [[1.5], [2], [0]]
