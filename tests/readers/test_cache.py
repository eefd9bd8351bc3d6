import json
import os
import sys
import threading
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.readers.helpers import dense
from trainer.errors import ConfigError, DataError
from trainer.readers import cache as cache_module
from trainer.readers import read_libsvm, scanner

TEXT = "0 1:1 3:2\n1 2:3\n"
MATRIX = [[1, 0, 2], [0, 3, 0]]


@pytest.fixture
def scans(monkeypatch):
    """The pieces of text that reach the scanner."""
    texts, scan = [], scanner.scan
    monkeypatch.setattr(
        scanner, "scan", lambda text, *rest: texts.append(text) or scan(text, *rest)
    )
    return texts


def entries(cache):
    return [path for path in (cache / "parsed").iterdir() if path.is_dir()]


def test_a_second_run_maps_the_arrays_and_does_not_parse(write, cache, scans):
    path = write(TEXT)
    read_libsvm(path)
    rows = read_libsvm(path).features
    assert len(scans) == 1
    assert rows.to_scipy().toarray().tolist() == MATRIX
    for array, dtype in [(rows.offsets, "int64"), (rows.columns, "int32"), (rows.values, "f4")]:
        assert type(array) is np.ndarray and array.dtype == dtype
        assert array.flags.c_contiguous and array.flags.writeable and not array.flags.owndata
    assert set(path.parent.iterdir()) == {path, cache}


def test_a_change_is_seen_even_with_the_size_and_time_restored(write, cache):
    padding = "#" * 100_000 + "\n"
    path = write(padding + TEXT)
    before, earlier = path.stat(), read_libsvm(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Until the file system's clock ticks.
        path.write_text(padding + TEXT.replace("2:3", "2:9"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert dense(read_libsvm(path))[1, 1] == 9
    assert len(entries(cache)) == 1
    assert dense(earlier).tolist() == MATRIX


def test_a_changed_option_is_parsed_anew(write):
    path = write(TEXT)
    options = [{}, {"index_base": 0}, {"features": 9}, {"hash_features": 2}]
    assert [read_libsvm(path, **given).shape[1] for given in options] == [3, 4, 9, 2]


def test_nothing_stays_from_failed_killed_or_deleted_inputs(write, cache):
    read_libsvm(gone := write(TEXT))
    gone.unlink()
    (cache / "parsed" / ("a" * 32)).mkdir()
    with pytest.raises(DataError):
        read_libsvm(write("broken"))
    assert entries(cache) == []


@pytest.mark.parametrize("name", ["offsets", "columns", "values", "labels", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda b: b[:-4], lambda b: b[:-1] + b"\x7f", lambda b: b""])
def test_a_damaged_entry_is_rebuilt(name, damage, write, cache, caplog):
    read_libsvm(path := write(TEXT))
    file = entries(cache)[0] / name
    file.write_bytes(damage(file.read_bytes()))
    dataset = read_libsvm(path)
    assert (dense(dataset).tolist(), dataset.classes) == (MATRIX, [0, 1])
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("columns", np.int32([0, 3, 1])),
        ("columns", np.int32([0, -1, 1])),
        ("offsets", np.int64([0, 7, 3])),
        ("offsets", np.int64([0, 2, 4])),
        ("values", np.float32([1])),
    ],
)
def test_indices_are_checked_even_when_the_checksums_match(name, array, write, cache, scans):
    read_libsvm(path := write(TEXT))
    [folder] = entries(cache)
    array.tofile(folder / name)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checksums"][name] = zlib.crc32(array)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert dense(read_libsvm(path)).tolist() == MATRIX
    assert len(scans) == 2


def test_runs_that_start_together_parse_once(write, cache, scans):
    path, barrier = write(TEXT * 5_000), threading.Barrier(4)

    def run(_):
        barrier.wait()
        return read_libsvm(path).fingerprint()["sha256"]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(run, range(4)))) == 1
    assert len(scans) == 1


def test_a_file_that_changes_during_parsing_is_refused(write, cache, monkeypatch):
    path, scan = write(TEXT), scanner.scan
    monkeypatch.setattr(scanner, "scan", lambda *given: os.utime(path, (0, 0)) or scan(*given))
    with pytest.raises(DataError, match="changed while it was being read"):
        read_libsvm(path)


def test_where_the_cache_lives(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(write("not a folder")))
    with pytest.raises(ConfigError, match="TRAINER_CACHE"):
        read_libsvm(write(TEXT))
    monkeypatch.delenv("TRAINER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_module.cache_folder() == tmp_path / "xdg/placed-trainer"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_module.cache_folder() == tmp_path / ".cache/placed-trainer"


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_an_array_larger_than_memory_can_be_mapped(write):
    size = 8 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    os.truncate(path := write(""), size)
    array = cache_module._map(path, "int32")
    path.unlink()
    assert (array.nbytes, array[-1]) == (size, 0)


@pytest.mark.parametrize("options", [{}, {"hash_features": 64, "weighting": ["tfidf", "max_abs"]}])
def test_memory_grows_by_a_few_numbers_for_each_row(options, write, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "IN_MEMORY_BYTES", 0)
    pairs = " ".join(f"{index}:1" for index in range(1, 200))
    read_libsvm(write(TEXT))

    def peak(rows):
        path = write(f"0 {pairs}\n1 {pairs}\n" * (rows // 2))
        tracemalloc.start()
        try:
            read_libsvm(path, **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40_000) - peak(10_000) < 64 * 30_000
