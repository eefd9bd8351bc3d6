"""One served row beside the same row in a frame, and the mean of a list's items."""

import random

import numpy as np
import pytest

from trainer.errors import ConfigError, DataError
from trainer.readers import TableReader
from trainer.readers.tabular import terms

ROLES = {
    "x": "numeric",
    "views": "log",
    "age": "buckets",
    "point": "vector",
    "city": "categorical",
    "user": "id",
    "zip": "id",
    "tags": "multi",
    "note": "text",
}
TRAINED = {
    "x": ["1", "2", "", "3"],
    "views": ["0", "15", "-3", "900"],
    "age": ["18", "40", "NA", "65"],
    "point": ["[1 2]", "[0 5]", "", "[2 2]"],
    "city": ["Oslo", "São Paulo", "NA", "true", "2024-01-01", "7", "100000"],
    "user": ["7", "A1", "a1", "-5", "null"],
    "zip": ["007", "012", "345"],
    "tags": ["a|b", "b", "", "c|7|a", "None"],
    "note": ["very good value", "good good", "", "broke at once"],
}
ODD = [
    *(None, True, False, 7, -5, 12, 0, 7.0, 0.1, -0.0, 1e5, 1e-50, 1e39, 2.0**60, 2**70, 10**400),
    *(float("nan"), float("inf"), np.int64(7), np.float64(7), np.float32(0.1), b"Oslo", "\ud800"),
    *(
        " OSLO ",
        "são  paulo",
        "n/a",
        "None",
        "1e+05",
        "1.2e+17",
        "7.0",
        "2,5",
        "-",
        "1 days",
        "\u0667",
    ),
    *("2024-01-01 00:00:00", "['a', 'b']", "a|a|zz", "|", "good\ngood", [], ["a", "b"], [7, 8]),
    *([2**70], [1.5, 2], ["a", None], [True], ("a",), {"a": 1}, [2**60, 0.5], ["a", 7], "\u0667"),
]


def fitted(folder, **options):
    lines = [[cells[row % len(cells)] for cells in TRAINED.values()] for row in range(60)]
    text = [["y", *TRAINED], *([str(row % 2), *line] for row, line in enumerate(lines))]
    (folder / "rows.tsv").write_text("".join("\t".join(line) + "\n" for line in text))
    reader = TableReader("classes", label="y", roles=ROLES, **options)
    reader.fit(folder / "rows.tsv", lambda rows: (np.arange(rows), np.arange(0)))
    return reader


def outcome(reader, rows, caplog):
    """The entries or the error, and what was said of drift."""
    caplog.clear()
    reader._reported_drift.clear()
    try:
        found = reader.encode(rows).features
    except DataError as error:
        return str(error)
    arrays = found.offsets, found.columns, found.values
    return [(each.dtype, each.tobytes()) for each in arrays], caplog.messages


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by_field": True, "decimal": ",", "char_ngrams": [2, 3]},
        {"hash_features": 24},
        {"hash_features": 400, "by_field": True, "weighting": ["unit_rows"]},
    ],
)
def test_a_row_alone_gets_what_columns_of_one_value_get(tmp_path, caplog, monkeypatch, options):
    monkeypatch.setattr(terms, "_SMALL_VOCABULARY", 5)  # Some columns have more terms.
    reader, chance = fitted(tmp_path, **options), random.Random(0)
    caplog.set_level("INFO", "trainer")
    refused = 0
    for name, cells in TRAINED.items():
        for value in [*cells, *ODD]:
            row = {key: chance.choice(each) for key, each in TRAINED.items()} | {name: value}
            expected = outcome(reader, {key: [each] for key, each in row.items()}, caplog)
            assert outcome(reader, row, caplog) == expected, (name, value)
            refused += isinstance(expected, str)
    assert 50 < refused < 250


def test_a_row_alone_finds_columns_as_a_file_does(tmp_path):
    reader, row = fitted(tmp_path), {name: cells[0] for name, cells in TRAINED.items()}
    shouted = {name.upper(): value for name, value in row.items()}
    assert (reader.encode([shouted]).to_scipy() != reader.encode([row]).to_scipy()).nnz == 0
    del row["city"]
    with pytest.raises(DataError, match="the list has no column 'city'"):
        reader.encode([row])


def tags_of(reader, cells):
    rows = reader.encode([dict.fromkeys(TRAINED) | {"tags": each} for each in cells]).to_scipy()
    names = [reader.name_of(feature) for feature in range(reader.width)]
    return rows[:, [names.index(f"tags has {tag}") for tag in "abc"]].toarray().tolist()


@pytest.mark.parametrize(
    ("options", "each_of_two"),
    [
        ({}, 1),
        ({"by_field": True}, 0.5),
        ({"by_field": True, "list_pooling": "sum"}, 1),
        ({"list_pooling": "mean"}, 0.5),
    ],
)
def test_the_known_items_of_a_list_share_one(tmp_path, options, each_of_two):
    reader = TableReader("classes")
    reader.load_state_dict(fitted(tmp_path, **options).state_dict())
    two = [each_of_two, 0, each_of_two]
    assert tags_of(reader, ["b", "a|c", "c|new|a|a", "new"]) == [[0, 1, 0], two, two, [0, 0, 0]]


def test_a_stored_state_keeps_its_sum(tmp_path):
    state = fitted(tmp_path, by_field=True).state_dict() | {"version": 5}
    for item in state["terms"]:
        del item["averages"]
    reader = TableReader("classes", by_field=True)
    reader.load_state_dict(state)
    assert tags_of(reader, ["a|c"]) == [[1, 0, 1]]


def test_an_unknown_pooling_is_refused():
    with pytest.raises(ConfigError, match=r"data\.list_pooling is 'means'\. Did you mean mean"):
        TableReader("classes", list_pooling="means")
