"""`mode=export` from a run's folder to a served row, and predictions as Parquet."""

import json
import re
import sys
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.utils import murmurhash3_32
from torch import nn

from tests.support.command import SMALL, python
from trainer import load_model

TABLE = "data=table", "data.train=rows.csv", "data.label=y", "trainer.max_epochs=2"
ROLES = "data.roles={user:id,city:categorical,tags:multi,views:log,age:buckets,price:numeric}"
# It runs with only the package that is named, and fails if it imports one of the others.
ALONE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import numpy as np
inputs = dict(np.load("inputs.npz"))
if "torch" in sys.argv:
    import onnxruntime
    scores = onnxruntime.InferenceSession(f"{sys.argv[1]}/model.onnx").run(None, inputs)[0]
else:
    import torch
    module = torch.export.load(f"{sys.argv[1]}/model.pt2").module()
    scores = module(*map(torch.from_numpy, inputs.values())).numpy(force=True)
np.save("scores.npy", scores)
"""


def write_log(rows=200):
    random = np.random.default_rng(0)
    tags = ["|".join(random.permutation(list("abcde"))[: row % 4]) for row in range(rows)]
    frame = pd.DataFrame(
        {
            "user": [f"U{each}" for each in random.integers(9, size=rows)],
            "city": random.choice(["Oslo", "Rome"], rows),
            "tags": tags,
            "views": random.integers(500, size=rows),
            "age": random.integers(18, 80, rows),
            "price": random.normal(50, 9, rows),
            "y": [int("a" in each) for each in tags],
        }
    )
    frame.to_csv("rows.csv", index=False)
    return frame


@pytest.mark.slow
def test_an_exported_deepfm_runs_without_this_package(cli):
    frame = write_log()
    run = cli(*TABLE, ROLES, "model=deepfm", "data.test=rows.csv").folder
    (cli.home / "rows.csv").unlink()
    exported = cli("mode=export", f"checkpoint={run}", "device_ids=[1,0]")
    assert "made-up rows" in exported.out and not exported.err
    model = load_model(run)
    np.savez("inputs.npz", **model.encode(frame))
    for absent in (("trainer", "torch"), ("trainer", "onnxruntime")):
        python("-c", ALONE, exported.folder, *absent, cwd=cli.home)
        np.testing.assert_allclose(np.load("scores.npy"), model.scores(frame), atol=1e-5, rtol=0)
    assert b"trainer/" not in (exported.folder / "model.onnx").read_bytes()


def by_the_manual(encoding, row):
    """Encode a row of ordinary cells with nothing but docs/reference/formats.md."""
    entries = {}
    for each in encoding["numeric"]:
        number = row[each["column"]]
        number = np.sign(number) * np.log1p(abs(number)) if each["is_log"] else number
        entries[each["start"]] = (number - each["mean"]) / each["deviation"]
    for each in encoding["buckets"]:
        entries[each["start"] + sum(edge < row[each["column"]] for edge in each["edges"])] = 1
    for each in encoding["terms"]:
        cell = row[each["column"]]
        cell = cell if each["analyzer"] == "id" or each["keeps_case"] else cell.lower()
        items = re.split(f"[{each['separator']}]", cell) if each["analyzer"] == "multi" else [cell]
        terms = set(items) - {""}
        if encoding["hash_features"]:
            keys = (f"{each['column']}\t{each['analyzer']}\t{term}" for term in terms)
            places = [abs(murmurhash3_32(key)) % each["width"] for key in keys]
        else:
            places = [each["vocabulary"].index(t) for t in terms if t in each["vocabulary"]]
        for place in places:
            value = 1 / len(places) if each["averages"] else 1
            entries[each["start"] + place] = entries.get(each["start"] + place, 0) + value
    arrays = [0, len(entries)], list(entries), np.float32(list(entries.values()))
    return dict(zip(("offsets", "indices", "values"), map(np.array, arrays), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("options", [["model=dcn"], ["model=mlp", "data.hash_features=64"]])
def test_the_encoding_is_enough_to_serve_a_raw_row(cli, options):
    frame = write_log()
    run = cli(*TABLE, ROLES, *options).folder
    exported = cli("mode=export", f"checkpoint={run}", "data.test=rows.csv")
    assert "data.test" in exported.out
    encoding = json.loads((exported.folder / "encoding.json").read_text())
    assert encoding["terms"][-1]["averages"] == ("model=dcn" in options)
    session = onnxruntime.InferenceSession(exported.folder / "model.onnx")
    found = [session.run(None, by_the_manual(encoding, r))[0] for r in frame.to_dict("records")]
    np.testing.assert_allclose(np.concatenate(found), load_model(run).scores(frame), atol=1e-5)


def images():
    pixels = torch.randn(20, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(pixels, torch.arange(20) % 3)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(32, 3)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).view(len(x), -1))


@pytest.mark.slow
def test_a_dense_model_takes_its_own_tensor(cli):
    own, test = f"model._target_={__name__}.Convolution", f"data.test._target_={__name__}.images"
    run = cli("data=torch", f"data.train._target_={__name__}.images", own, "trainer.max_epochs=1")
    export = "mode=export", f"checkpoint={run.folder}", own
    assert "add data.test._target_" in cli.refusal(*export)
    folder, x = cli(*export, test).folder, torch.randn(100, 1, 6, 6)
    [found] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"inputs": x.numpy()})
    expected = load_model(run.folder, allow=[f"{__name__}.Convolution"]).scores(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        row = images()[0][0].numpy().tobytes()
        assert not any(row in archive.read(name) for name in archive.namelist())


def texts():
    return [{"tokens": torch.arange(5) * row % 11, "labels": row % 2} for row in range(12)]


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 2)

    def forward(self, tokens, labels=None):
        logits = self.embed(tokens).mean(1)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


@pytest.mark.slow
def test_a_dict_gives_named_inputs_of_any_length(cli):
    own = f"model._target_={__name__}.Tokens", f"data.test._target_={__name__}.texts"
    train = "data=torch", f"data.train._target_={__name__}.texts", "task=model_loss"
    run = cli(*train, *own, "trainer.max_epochs=1")
    folder = cli("mode=export", f"checkpoint={run.folder}", *own).folder
    tokens = np.arange(18).reshape(2, 9) % 11
    [found] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"tokens": tokens})
    expected = run.weights("best.pt")["embed.weight"].numpy()[tokens].mean(1)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_missing_extra_is_named(cli, monkeypatch):
    run = cli(*SMALL).folder
    imports = sys.modules["lightning_utilities.core.imports"]
    monkeypatch.setattr(imports, "RequirementCache", lambda name: name != "onnxscript")
    assert 'pip install ".[export]"' in cli.refusal("mode=export", f"checkpoint={run}")


@pytest.mark.parametrize("model", ["deepfm", "fm"])
def test_a_served_row_scores_as_it_does_in_a_batch(cli, model):
    frame = write_log(40)
    trained = load_model(cli(*TABLE, ROLES, f"model={model}").folder)
    alone = [trained.scores(row) for row in frame.to_dict("records")]
    torch.testing.assert_close(torch.cat(alone), trained.scores(frame), atol=1e-6, rtol=0)
    assert not alone[0].is_inference()


def test_kept_identifiers_are_exact_in_parquet(cli):
    frame = write_log(4 * 10)
    kept = {
        "big": pa.array([2**63 - 1, 2**53 + 1, None, -7] * 10),
        "code": pa.array(["007", " =1+1 ", "-a", 'x,"y"\n'] * 10),
        "name": pa.array(["a", None, "", "a"] * 10),
        "at": pa.array([1, 2, 3, 10**18 + 1] * 10, pa.timestamp("ns", "UTC")),
    }
    pq.write_table(pa.table(pa.table(frame).to_pydict() | kept), "later.parquet")
    run = cli(*TABLE, ROLES).folder
    predict = "mode=predict", f"checkpoint={run}", "predictions=parquet"
    folder = cli(*predict, "data.test=later.parquet", "data.keep=[big,code,name,at]").folder
    found = pq.read_table(folder / "predictions.parquet")
    assert found.column_names == ["prediction", "score_1", *kept]
    assert all(found[name].to_pylist() == kept[name].to_pylist() for name in ("code", "name"))
    assert all(found[name].combine_chunks().equals(kept[name]) for name in ("big", "at"))
    np.testing.assert_allclose(found["score_1"], load_model(run).scores(frame), atol=1e-6)

    frame.assign(code=["007", "=A1"] * 20).to_csv("later.csv", index=False)
    folder = cli(*predict, "data.test=later.csv", "data.keep=[code]").folder
    assert pq.read_table(folder / "predictions.parquet")["code"].to_pylist() == ["007", "=A1"] * 20
