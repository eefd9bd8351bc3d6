import csv
import gzip
import io
import logging

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.readers.helpers import all_rows, dense, first, own_labels, restored
from trainer.errors import ConfigError, DataError
from trainer.readers import TableReader
from trainer.readers.tabular import sources

ROWS = [
    ["review text", "city", "price", "label"],
    ["'Tis great, works well", "Paris", "1200.5", "good"],
    ["#1 broken; the dogs'", "Zürich", "-13.25", "bad"],
    ['He said "great"\nto me', "Paris", "7", "good"],
    ["Never buy, never again", "Rome", "4.5", "bad"],
    ["Would buy this again", "Oslo", "25", "good"],
]
LISTS = {"text": ["review text"], "categorical": ["city"], "numeric": ["price"]}


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def fit(path, kind="classes", **options):
    return TableReader(kind, **{"label": "label"} | options).fit(path, all_rows)[0]


def fitted(path, **options):
    """A reader that knows the training file only through its saved state."""
    reader = TableReader("classes", label="label", **options)
    reader.fit(path, all_rows)
    return restored(reader, TableReader("classes", columns=options.get("columns")))


def test_encoding_is_scikit_learns_fitted_on_training_rows(write):
    text, city, price, labels = (np.array(column) for column in zip(*ROWS[1:], strict=True))
    price, city = price.astype(float)[:, None], city[:, None]
    words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2))
    characters = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 3))
    expected = np.hstack(
        [
            StandardScaler().fit(price[:4]).transform(price),
            OneHotEncoder(handle_unknown="ignore").fit(city[:4]).transform(city).toarray(),
            words.fit(text[:4]).transform(text).toarray(),
            characters.fit(text[:4]).transform(text).toarray(),
        ]
    )
    path = write(saved())
    reader = TableReader("classes", label="label", ngrams=2, char_ngrams=[2, 3], **LISTS)
    train, val = reader.fit(path, first(4))
    np.testing.assert_allclose(np.vstack([dense(train), dense(val)]), expected, rtol=1e-6)
    later = restored(reader, TableReader("classes"))
    np.testing.assert_allclose(dense(later.read(path)), expected, rtol=1e-6)
    assert own_labels(later.read(path)) == labels.tolist()
    assert later.encode(expected).shape == expected.shape
    with pytest.raises(DataError, match="the table was encoded into"):
        later.encode(expected[:, 1:])


FORMS = {
    "semicolons": saved(delimiter=";"),
    "pipes": saved(delimiter="|"),
    "tabs": saved(delimiter="\t"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "backslashes": saved().replace('""great""', '\\"great\\"'),
    "Excel": "\ufeff" + saved(lineterminator="\r\n"),
    "mixed line ends": saved().replace("good\n", "good\r\n").replace("bad\n", "bad\r").rstrip(),
    "title": "Reviews, 2024\n\n" + saved(),
    "padded title": "Reviews,,,\n,,,\n" + saved(),
    "separator line": "sep=;\n" + saved(delimiter=";"),
    "empty rows": saved().replace("bad\n", "bad\n\n  \n,,,\n"),
    "header case": saved([[" Review_Text", "CITY ", "Price", "Label"], *ROWS[1:]]),
    "column order": saved([row[::-1] for row in ROWS]),
    "row numbers": saved([[number or "", *row] for number, row in enumerate(ROWS)]),
    "final separators": saved([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "repeated header": saved([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "cell spelling": saved().replace("Paris,7", " PARIS , 7.0").replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ways_of_saving_one_table(form, write):
    clean, other = write(saved()), write(FORMS[form])
    expected = fit(clean, **LISTS)
    for dataset in (fit(other), fitted(clean).read(other)):
        np.testing.assert_array_equal(dense(dataset), dense(expected))
        assert own_labels(dataset) == own_labels(expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encoding_is_a_key(encoding, write):
    path = write(gzip.compress(saved().encode(encoding)), "it's [1].csv.gz")
    assert fit(path, encoding=encoding).fingerprint() == fit(write(saved())).fingerprint()
    with pytest.raises(DataError, match=r"not utf-8 text.*data\.encoding"):
        fit(path)


def test_parquet_reads_as_its_csv_does(write, tmp_path):
    path, text = tmp_path / "label=x" / "t[1].parquet", write(saved())
    path.parent.mkdir()
    pa.parquet.write_table(pa.csv.read_csv(text), path)
    assert fit(path).fingerprint() == fit(text).fingerprint()
    assert len(fit([path, text])) == 10
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        fit(write(saved(), "text.parquet"))


def test_parquet_lists_nulls_and_odd_names(tmp_path):
    path, columns = tmp_path / "t.parquet", {'a.b" --': [1.0, None, 3.0]}
    pa.parquet.write_table(pa.table(columns | {"label": [["x", "y"], [], ["y"]]}), path)
    dataset = fit(path, "sets", numeric=['a.b" --'])
    assert dense(dataset).tolist() == [[-1], [0], [1]]
    assert dataset.targets.toarray().tolist() == [[1, 1], [0, 0], [0, 1]]


def test_no_header_and_bare_quotes(write, caplog):
    text = 'A title\nham\t"Yes" it is, ok\nspam\t"Win now, call\nham\tIt is 5" long\n'
    assert own_labels(fit(write(text), columns=["label", "text"])) == ["ham", "spam", "ham"]
    assert "skipped a title" in caplog.text


def test_quotes_that_may_enclose_rows_need_the_key(write):
    path = write('label\ttext\nham\t"so it\nspam\tis 5"\nspam\tno way\n')
    with pytest.raises(DataError, match=r"line 2: .*data\.quote=none"):
        fit(path)
    assert [len(fit(path, quote=quote)) for quote in ("none", "double")] == [3, 2]


def test_prediction_gives_one_row_for_each_row(write):
    reader = fitted(write(saved()))
    expected = dense(reader.read(write(saved())))
    for rows in ([row[:3] for row in ROWS], [ROWS[0], *([*row[:3], "?"] for row in ROWS[1:])]):
        path = write(saved([*rows[:2], [""] * len(rows[0]), *rows[2:]]) + "\n")
        dataset = reader.read(path, labelled=False)
        np.testing.assert_array_equal(dense(dataset), np.insert(expected, 1, 0, axis=0))
        assert dataset.targets is None


@pytest.mark.parametrize("header", [True, False])
def test_prediction_from_one_column_of_text(header, write):
    text = "label\ttext\n" * header + "a\taa bb\nb\tcc dd\n"
    reader = fitted(write(text), columns=None if header else ["label", "text"])
    dataset = reader.read(write("text\n" * header + "aa, cc\n\ndd, bb\n\n"), labelled=False)
    assert (dense(dataset) > 0).tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]]


def test_the_default_roles_are_logged(write, caplog):
    caplog.set_level(logging.INFO, "trainer")
    fit(write(saved()), ignore=["city"])
    assert "using 'data.numeric=[price]' 'data.text=[review text]'" in caplog.text


def test_missing_constant_and_decimal_comma_numbers(write):
    path = write("a;b;label\n1,5;0,1;2,5\nNA;0,1;1\n3,5;0,1;\u22121\n")
    dataset = fit(path, "values", decimal=",")
    np.testing.assert_allclose(dense(dataset), [[-1, 0], [0, 0], [1, 0]], atol=1e-12)
    assert dataset.targets.tolist() == [2.5, 1, -1]
    with pytest.raises(DataError, match=r"line 2: '1,5' .*data\.decimal"):
        fit(path, "values")
    with pytest.raises(DataError, match=r"line 3: '1\.500'"):
        fit(write("a;label\n1,5;1\n1.500;2\n"), decimal=",")


def test_categories(write):
    path = write("a,label\n7,x\n7.0,y\n,x\n?,y\n")
    assert dense(fit(path, categorical=["a"])).tolist() == [[1, 0], [1, 0], [0, 0], [0, 1]]
    assert dense(fit(path, categorical=["a"], min_count=2)).tolist() == [[1], [1], [0], [0]]


def test_hashing_keeps_the_geometry_and_no_vocabulary(write):
    path = write(saved())
    reader = fitted(path, hash_features=1 << 16)
    hashed, plain = dense(reader.read(path)), dense(fit(path))
    assert hashed.shape == (5, 1 << 16)
    np.testing.assert_array_equal(hashed[:, 0], plain[:, 0])
    np.testing.assert_allclose(hashed @ hashed.T, plain @ plain.T, atol=1e-6)
    assert [terms["vocabulary"] for terms in reader.state_dict()["terms"]] == [[], []]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["+1", "-1", "1.0"], [-1, 1]),
        (["10", "9", "9"], [9, 10]),
        (["007", "7", "7"], ["007", "7"]),
        (["=A1", "-1", "=A1"], ["-1", "=A1"]),
        (["a", "A", "a"], ["A", "a"]),
        (["0", "1", "2+", "2+"], ["0", "1", "2+"]),
    ],
)
def test_classes_are_the_files_own_labels(labels, classes, write):
    assert fit(write(saved([["label", "x"], *numbered(labels)]))).classes == classes


def numbered(labels):
    return [[label, number] for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("cell", "options"), [("b, a", {}), ("a|b", {"label_separator": "|"}), ("['a', 'b']", {})]
)
def test_label_sets(cell, options, write):
    path = write(saved([["label", "x"], *numbered([cell, "", "b"])]))
    assert fit(path, "sets", **options).targets.toarray().tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (["a", "b", "a,b"], "classes", "task=multilabel"),
        (["a", "b", "a|b"], "sets", r"data\.label_separator"),
        (["1", "2", "2.5"], "classes", "task=regression"),
        (["1", "2", "high"], "values", 'task=classification .labels="classes"'),
        (["0", "1", "NaN"], "classes", "the only one that is not a number"),
        (["a", "b", ""], "classes", "no label"),
        (["Spam", "ham", "spam."], "classes", "spelled almost like 'Spam'"),
    ],
)
def test_labels_that_do_not_fit(labels, kind, message, write):
    with pytest.raises(DataError, match=f"line 4: .*{message}"):
        fit(write(saved([["label", "x"], *numbered(labels)])), kind)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (saved(), {"label": "y"}, "no column 'y'. The columns found are 'review text', 'city'"),
        (saved(), {"label": None}, "data.label is not set.*'city'"),
        (saved(), {"text": ["body"]}, "no column 'body'.*'city'"),
        (saved(), {"ignore": ["id"]}, "no column 'id'"),
        (saved(ROWS[1:]), {}, r"data\.columns"),
        (saved(ROWS[1:]), {"columns": ["a", "label"]}, "line 1: the row has 4 cells"),
        (saved() + "a,b,1,good,more\n", {}, "line 8: the row has 5 cells, but the header has 4"),
        (saved().replace("\n", "\nx,", 1), {}, "4 cells, but the first row has 5"),
        (saved().replace("Rome,", ""), {}, "line 6: the row has 3 cells"),
        (saved() + '"open,b,1,good\nx,b,1,bad\n', {}, "line 8: the quoting is broken"),
        (saved().replace("4.5", "#DIV/0!"), {}, "line 6: '#DIV/0!' in the numeric column"),
        (saved().replace("4.5", "1e99"), {}, "line 6: '1e99' in the numeric column"),
        (saved().replace("city", "price"), {}, "2 columns named 'price'"),
        (saved().replace("Rome", "Rome\0"), {}, "line 6 holds a NUL"),
        (saved(ROWS[:1]), {}, "has no rows"),
        ("", {}, "has no rows"),
        ("label\na\nb\n", {}, "gives no features"),
    ],
    ids=range(17),
)
def test_faults_name_their_cause(text, options, message, write):
    with pytest.raises(DataError, match=message):
        fit(write(text), **options)


def test_a_padded_title_in_a_file_with_no_header_is_pointed_out(write, caplog):
    fit(write("Report,\na,one\na,two\nb,three\nb,four\n"), columns=["label", "x"])
    assert "line 1: the label 'Report' is in no other row" in caplog.text


def test_long_cells_are_read_up_to_the_limit(write, monkeypatch):
    path = write(f"text,label\n{'long text ' * 20_000},a\nshort text,b\n")
    assert fit(path).shape == (2, 3)
    monkeypatch.setattr(sources, "MAX_LINE", 1000)
    monkeypatch.setattr(sources, "PIECE_BYTES", 1000)
    with pytest.raises(DataError, match="beyond the limit"):
        fit(path)


@pytest.mark.parametrize(
    "options",
    [
        {"text": "city"},
        {"text": ["label"]},
        {"text": ["city"], "categorical": ["City"]},
        {"columns": ["a", "a"]},
        {"encoding": "rot13"},
        {"separator": "::"},
        {"quote": ","},
        {"decimal": ";"},
        {"ngrams": 0},
        {"char_ngrams": [5, 2]},
        {"min_count": 2, "hash_features": 8},
        {"hash_features": 1},
    ],
)
def test_bad_options_are_named(options, write):
    with pytest.raises(ConfigError, match=f"data.{next(iter(options))}"):
        fit(write(saved()), **options)
