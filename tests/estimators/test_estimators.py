"""The estimators give the command's results, work with scikit-learn's tools, and save runs."""

import logging
import os
import pickle
import random
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch.testing import assert_close

from tests.support.command import Result
from trainer import Callback, SparseLinear, load_model
from trainer.errors import ConfigError, DataError, OutputError, UnnamedCodeError
from trainer.estimators import Classifier, Regressor
from trainer.readers.tabular import store

SHORT = {"trainer.max_epochs": 3, "data.batch_size": 32, "device_ids": []}
TYPED = [f"{key}={value}" for key, value in SHORT.items()]
ROLES = {"user": "id"}


def clicks(rows=400):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": draw.integers(12, size=rows),
            "city": pd.Categorical(draw.choice(["Oslo", "Lima", "Pune"], rows)),
            "age": np.where(draw.random(rows) < 0.1, np.nan, draw.integers(18, 70, rows)),
            "tags": draw.choice(["a|b", "b|c", "c", "a|c"], rows),
        }
    )
    is_click = draw.random(rows) < 0.1 + 0.8 * (frame.user % 2)
    return frame, pd.Series(np.where(is_click, "yes", "no"), name="click")


def matrix(rows=300):
    x = scipy.sparse.random_array((rows, 20), density=0.3, format="csr", rng=0)
    return x, x @ np.linspace(-1, 1, 20)


def predicted(cli, folder, file, column):
    run = cli("mode=predict", f"checkpoint={folder}", f"data.test={file}", "device_ids=[]")
    return [row[column] for row in run.table("predictions.csv")]


@pytest.mark.wide
@pytest.mark.parametrize("model", [None, "deepfm"])
def test_a_frame_gives_what_the_command_does_with_its_file(cli, model):
    frame, y = clicks()
    weights = np.arange(len(y)) % 3 + 0.5
    frame.assign(click=y, weight=weights).to_csv("log.csv", index=False)
    data = "data=table", "data.train=log.csv", "data.label=click", "data.roles={user:id}"
    run = cli(*data, "data.weight=weight", *[f"model={model}"] * bool(model), *TYPED, "seed=3")

    fitted = Classifier(model, roles=ROLES, options=SHORT, random_state=3).fit(frame, y, weights)
    assert_close(fitted.model_.model.state_dict(), run.weights("best.pt"), rtol=0, atol=0)
    assert fitted.metrics_ == run.metrics and len(fitted.history_) == 3
    scores = np.array(predicted(cli, run.folder, "log.csv", "score_yes"), float)
    assert_allclose(fitted.predict_proba(frame), np.c_[1 - scores, scores], atol=1e-6)
    assert fitted.predict(frame).tolist() == predicted(cli, run.folder, "log.csv", "prediction")


def test_a_matrix_gives_what_the_command_does_with_all_its_defaults(cli):
    x, y = matrix()
    scipy.sparse.save_npz("x.npz", x), np.save("x.labels.npy", y)
    run = cli("data=matrix", "data.train=x.npz", "task=regression")
    fitted = Regressor().fit(x.toarray(), y)
    expected = np.array(predicted(cli, run.folder, "x.npz", "prediction"), float)
    assert_allclose(fitted.predict(x), expected, atol=1e-6)

    folders = fitted.save("saved"), run.folder
    ours, theirs = (yaml.safe_load((each / "config.yaml").read_text()) for each in folders)
    assert ours == theirs | {"data": theirs["data"] | {"train": None}}


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda x: x.rename_axis("row")])
def test_every_kind_of_frame_gives_one_model(convert):
    frame, y = clicks()
    first, second = (
        Classifier(roles=ROLES, options=SHORT).fit(each, y) for each in (frame, convert(frame))
    )
    assert second.feature_names_in_.tolist() == ["user", "city", "age", "tags"]
    for rows in (convert(frame), frame.iloc[:, ::-1], frame.to_dict("records")):
        assert_array_equal(second.predict_proba(rows), first.predict_proba(frame))


def test_a_column_of_any_type_means_the_same_in_fit_and_predict():
    y = np.arange(200) % 2
    objects = pd.Series([7, "x"] * 100), pd.Series([["a"], ["b", "c"]] * 100)
    for column in (*objects, pd.cut(y, 2), pd.arrays.SparseArray(2 * y)):
        frame = pd.DataFrame({"label": column})  # The labels' own column needs another name.
        assert Classifier(options=SHORT).fit(frame, y).score(frame, y) == 1


@pytest.mark.wide
@pytest.mark.parametrize("as_rows", [np.asarray, lambda x: pd.DataFrame(x).add_prefix("x")])
@pytest.mark.parametrize(
    "labels",
    [["10", "9", "100"], [True, False], [2.0, -1.0], ["NA", "na", "1.0"], [2**60, 2**60 + 1]],
    ids=str,
)
def test_labels_come_back_as_they_were_given(labels, as_rows):
    numbers = np.arange(150) % len(labels)
    x, y = as_rows(np.eye(len(labels))[numbers]), np.array(labels)[numbers]
    fitted = Classifier(options=SHORT).fit(x, y)
    assert fitted.classes_.tolist() == sorted(labels)
    assert_array_equal(fitted.predict(x), y, strict=True)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_a_weight_counts_as_copies(kind):
    x, y = matrix(40)
    y = y > 0 if kind is Classifier else y
    weights = np.arange(40) % 4
    copies = np.arange(40).repeat(weights)
    whole = kind(options={"data.val_fraction": 0, "trainer.max_epochs": 5, "device_ids": []})
    weighted, repeated, plain = (
        clone(whole).fit(*arguments).model_.scores(x)
        for arguments in ((x, y, weights), (x[copies], y[copies]), (x, y))
    )
    assert_close(weighted, repeated, atol=1e-5, rtol=0)
    assert (weighted - plain).abs().max() > 0.01


def test_a_search_varies_a_key_through_a_pipeline():
    texts, y = ["good fine film", "bad dull film"] * 60, ["pos", "neg"] * 60
    given = dict(SHORT)
    pipeline = make_pipeline(TfidfVectorizer(), Classifier(options=given))
    grid = {"classifier__optimizer.lr": np.array([1e-6, 0.5])}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(texts, y)
    slow, quick = -search.cv_results_["mean_test_score"]
    assert slow == pytest.approx(np.log(2), abs=1e-3) and quick < 0.3
    assert search.best_estimator_.get_params()["classifier__optimizer.lr"] == 0.5
    assert search.predict(["dull", "fine"]).tolist() == ["neg", "pos"] and given == SHORT


def test_a_pickle_predicts_and_saves_but_holds_no_rows(tmp_path):
    frame, y = clicks()
    frame["note"] = "a private note"
    fitted = Classifier("fm", roles=ROLES | {"note": "ignore"}, options=SHORT).fit(frame, y)
    stored = pickle.dumps(fitted)
    assert b"a private note" not in stored
    again = pickle.loads(stored)
    assert_array_equal(again.predict_proba(frame), fitted.predict_proba(frame))
    scores = load_model(again.save(tmp_path / "run")).scores(frame)
    assert_array_equal(scores, fitted.predict_proba(frame)[:, 1])


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["frame", "matrix", "the user's own file"])
def test_the_command_resumes_a_saved_run_exactly(cli, kind):
    x, y = (matrix()[0], matrix()[1] > 0) if kind == "matrix" else clicks()
    rows = x, y, np.arange(len(y)) % 3 + 0.1
    options = SHORT | {"optimizer": "adam", "trainer.patience": None}
    short = Classifier("mlp", options=options).fit(*rows)
    if kind == "the user's own file":
        folder, data = short.save("saved"), ["data.train=log.csv"]
        assert "data.train is not set" in cli.refusal("resume=saved", folder=folder)
        x.assign(click=y, weight=rows[2]).to_csv("log.csv", index=False)
    else:
        folder, data = short.save("saved", *rows), []
    assert Result(0, "", "", folder).metrics == short.metrics_

    resumed = cli("resume=saved", "trainer.max_epochs=5", *data, folder=folder)
    long = short.set_params(**{"trainer.max_epochs": 5}).fit(*rows)
    expected = Result(0, "", "", long.save("long"))
    assert "Resuming after step" in resumed.out and len(resumed.table("history.csv")) == 5
    assert_close(resumed.weights(), expected.weights(), rtol=0, atol=0)


def test_the_command_uses_a_saved_run_and_trains_it_further(cli):
    frame, y = clicks()
    fitted = Classifier("fm", roles=ROLES, options=SHORT).fit(frame, y)
    fitted.save("saved")
    assert predicted(cli, "saved", _written(frame), "prediction") == fitted.predict(frame).tolist()
    tomorrow = _written(frame.assign(user=frame.user + 2, click=y))
    further = cli("checkpoint=saved", f"data.train={tomorrow}", *TYPED)
    assert load_model(further.folder).reader.width == fitted.model_.reader.width + 2


def _written(frame):
    frame.to_parquet("rows.parquet")
    return "rows.parquet"


def test_a_resume_refuses_other_rows_and_a_save_a_used_folder(cli):
    x, y = matrix()
    fitted = Regressor(options=SHORT).fit(x, y)
    folder = fitted.save("saved", x, -y)
    assert "data has changed" in cli.refusal("resume=saved", "trainer.max_epochs=5", folder=folder)
    with pytest.raises(OutputError, match="is in use"):
        fitted.save("saved")


class Own(SparseLinear):
    pass


def test_a_class_of_your_own_needs_trust_only_once_it_is_saved(tmp_path):
    x, y = matrix()
    fitted = pickle.loads(pickle.dumps(Regressor(Own, options=SHORT).fit(x, y)))
    assert type(fitted.model_.model) is Own and fitted.score(x, y) > 0.5
    with pytest.raises(UnnamedCodeError):
        load_model(fitted.save(tmp_path / "run"))


def global_state():
    log = logging.getLogger("trainer")
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    handlers = list(log.handlers), log.level, log.propagate, signal.getsignal(signal.SIGINT)
    return generators, handlers, dict(os.environ), os.getcwd(), torch.get_num_threads()


def test_it_prints_nothing_and_leaves_nothing_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(store, "UNCACHED_BYTES", 0)
    monkeypatch.setattr(sys, "argv", ["notebook", "--token=secret"])
    frame, y = clicks()
    before = global_state()
    fitted = Classifier("mlp", roles=ROLES, options=SHORT).fit(frame, y)
    pickle.loads(pickle.dumps(fitted)).predict(frame)
    assert global_state() == before
    assert capfd.readouterr() == ("", "") and list(tmp_path.iterdir()) == []
    assert Result(0, "", "", fitted.save("run")).json("run.json")["arguments"] == []

    fitted.set_params(verbose=True).fit(frame, y)
    assert capfd.readouterr().out.count("val_auroc") == 3


def test_fits_in_threads_follow_their_seeds():
    x, y = matrix()

    def fit(seed):
        options = SHORT | {"model.dropout": 0.5}
        return Regressor("mlp", options=options, random_state=seed).fit(x, y).predict(x)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(fit, (1, 2))
    assert_array_equal([first, second], [fit(1), fit(2)])
    assert not np.allclose(first, second)


class CtrlC(Callback):
    def on_evaluation(self, event):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_stops_the_fit_and_leaves_no_earlier_model():
    x, y = matrix()
    fitted = Regressor(options=SHORT).fit(x, y)
    with pytest.raises(KeyboardInterrupt):
        fitted.set_params(**{"callbacks.stop._target_": CtrlC}).fit(x, y)
    with pytest.raises(NotFittedError):
        fitted.predict(x)


def test_it_trains_on_gpus_and_predicts_on_the_cpu(two_gpus):
    x, y = matrix()
    on_cpu = Regressor(options=SHORT).fit(x, y)
    before = torch.cuda.get_rng_state(1)
    on_gpus = Regressor(options=SHORT | {"device_ids": [1, 0]}, random_state=0).fit(x, y)
    assert on_gpus.model_.device.type == "cpu" and torch.cuda.get_rng_state(1).equal(before)
    assert torch.cuda.memory_allocated(1) == 0 or two_gpus is None  # cuBLAS keeps a workspace.
    assert_allclose(on_gpus.predict(x), on_cpu.predict(x), atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": "deepfn"}, "Did you mean deepfm"),
        ({"model": torch.nn.Linear(1, 1)}, "model is a Linear, which a run cannot record"),
        ({"options": {"max_epochs": 3}}, "Did you mean trainer.max_epochs"),
        ({"options": {"optimizer.rl": 3}}, "optimizer.rl is not an option"),
        ({"options": {"data.train": "file"}}, "give the rows to fit"),
        ({"options": {"resume": "auto"}}, "use the command"),
        ({"options": {"strategy": "ddp"}}, "only the command starts"),
        ({"options": {"seed": 1}, "random_state": 2}, "both set seed"),
        ({"options": ["seed=1"]}, "give a dict"),
        ({"roles": ROLES}, "give a frame"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(ConfigError, match=message):
        Regressor(**parameters).fit(*matrix())


def test_bad_rows_are_refused():
    frame, y = clicks()
    with pytest.raises(DataError, match="X has the labels as its column 'click'"):
        Classifier().fit(frame.assign(click=y), y)
    with pytest.raises(DataError, match="from zero up"):
        Classifier().fit(frame, y, np.arange(len(y)) - 1)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        Classifier().fit(frame, y[1:])
    with pytest.raises(ConfigError, match="both weigh the rows"):
        Classifier(options={"data.weight": "age"}).fit(frame, y, np.ones(len(y)))

    fitted = Classifier(roles=ROLES, options=SHORT).fit(frame, y)
    with pytest.raises(DataError, match="fitted on a frame"):
        fitted.predict(np.ones((3, fitted.model_.reader.width)))
    with pytest.raises(DataError, match="no column 'age'"):
        fitted.predict(frame.drop(columns="age"))
    with pytest.raises(DataError, match="X has 2 columns named 'age'"):
        Classifier().fit(pd.concat([frame, frame.age], axis=1), y)
    with pytest.raises(ConfigError, match="'town' fits no column of X,"):
        Classifier(roles={"town": "id"}).fit(frame, y)


@pytest.mark.parametrize("kind", ["pandas", "words", "polars", "arrow"])
def test_numbered_categories_are_no_amounts_unless_a_role_says_so(kind):
    codes = np.random.default_rng(0).integers(50, size=1500)
    frame = {
        "pandas": pd.DataFrame({"shop": pd.Categorical(codes)}),
        "words": pd.DataFrame({"shop": pd.Categorical([*map(str, codes[:-1]), "?"])}),
        "polars": pl.DataFrame({"shop": pl.Series(codes.astype(str), dtype=pl.Categorical)}),
        "arrow": pa.table({"shop": pa.array(codes).dictionary_encode()}),
    }[kind]
    assert Classifier(options=SHORT).fit(frame, codes % 2).score(frame, codes % 2) > 0.99
    as_amounts = Classifier(roles={"s*": "numeric"}, options=SHORT).fit(frame, codes % 2)
    assert as_amounts.model_.reader.width == 1


def test_a_categorical_type_changes_no_other_role_and_counts_in_a_file_too(cli):
    draw = np.random.default_rng(0)
    codes, x = draw.integers(5, size=300), draw.normal(size=300)
    queries = pd.Categorical(np.arange(300) // 10)
    frame = pd.DataFrame({"x[0]": pd.Categorical(codes), "x0": x, "qid": queries})
    assert Classifier(options=SHORT).fit(frame, x > 0).model_.reader.width == 5 + 1
    frame.assign(label=x > 0).to_parquet("rows.parquet")
    run = cli("data=table", "data.train=rows.parquet", "data.label=label", *TYPED)
    assert load_model(run.folder).reader.width == 5 + 1


def test_fit_takes_dicts_and_a_random_state():
    frame, y = clicks()
    found = [
        Classifier(roles=ROLES, options=SHORT, random_state=np.random.RandomState(seed))
        .fit(rows, y)
        .predict_proba(frame)
        for rows, seed in ((frame, 1), (frame.to_dict("records"), 1), (frame, 2))
    ]
    assert_array_equal(found[0], found[1])
    assert not np.array_equal(found[0], found[2])
