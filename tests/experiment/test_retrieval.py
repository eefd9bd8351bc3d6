"""task=retrieval through the command, from a log of plays to tomorrow's items and served lists."""

import random

import numpy as np
import pytest
import torch

from tests.support import manual
from tests.support.command import ROOT
from trainer import load_model
from trainer.errors import ConfigError, DataError

PLAYS = "data=table", "data.label=item", "data.roles={user:id}", "task=retrieval", "model=two_tower"
SMALL = "model.width=8", "task.negatives=6", "data.batch_size=64", "trainer.max_epochs=3"
STILL = "optimizer.lr=0", "trainer.max_epochs=1"
USERS = [{"user": user} for user in range(0, 24, 2)]


def write_plays(path, users=range(0, 24, 2), items=range(12), name="song{}"):
    """A user plays the items whose number leaves the same remainder by 3."""
    draw = random.Random(0)
    pairs = [(user, item) for user in users for item in items if user % 3 == item % 3] * 8
    draw.shuffle(pairs)
    path.write_text("user,item\n" + "".join(f"{u},{name.format(i)}\n" for u, i in pairs))
    return path


def train(cli, *more, **plays):
    return cli(*PLAYS, *SMALL, f"data.train={write_plays(cli.home / 'a.csv', **plays)}", *more)


def logits_by_label(run):
    model = load_model(run.folder / "checkpoints/last.pt")
    logits = model(torch.tensor(model.reader.encode(USERS).to_scipy().toarray())).detach()
    return dict(zip(map(str, model.classes), logits.T, strict=True))


def test_top_and_predict_agree_with_the_scores_of_all_labels(cli):
    run = train(cli, "data.batch_size=5")
    model = load_model(run.folder)
    scores, names = model.scores(USERS), np.array(model.classes)
    order = scores.argsort(1, descending=True)
    labels, best = model.top(USERS, k=4)
    assert labels == names[order[:, :4]].tolist()
    assert np.array(best) == pytest.approx(scores.gather(1, order[:, :4]).numpy(), abs=1e-5)
    assert model.predict(USERS).tolist() == [row[0] for row in labels]
    for row, found in zip(USERS, labels, strict=True):
        assert {int(label[4:]) % 3 for label in found} == {row["user"] % 3}

    # Each row loses one label more than the last, which leaves the final rows fewer than k.
    seen = [[*names[row[:at]], "unheard of"] for at, row in enumerate(order.numpy())]
    rest, chances = model.top(USERS, k=4, exclude=seen)
    assert rest == [names[row[at : at + 4]].tolist() for at, row in enumerate(order.numpy())]
    assert chances[-1] == pytest.approx([scores[-1].min().item()], abs=1e-5)

    (cli.home / "users.csv").write_text("user\n" + "".join(f"{r['user']}\n" for r in USERS))
    predict = "mode=predict", f"checkpoint={run.folder}", "data.test=users.csv", "data.keep=[user]"
    table = cli(*predict, "top_labels=2").table("predictions.csv")
    assert list(table[0]) == ["prediction", "label_1", "score_1", "label_2", "score_2", "user"]
    assert [[row["label_1"], row["label_2"]] for row in table] == [row[:2] for row in labels]
    assert "label_10" in cli(*predict).table("predictions.csv")[0]


def test_exclude_takes_any_spelling_of_a_label_and_refuses_what_is_not_a_list_for_each_row(cli):
    model = load_model(train(cli, name="{}").folder)
    (labels,), _ = model.top(USERS[:1], k=5)
    seen = [str(labels[0]), float(labels[1]), np.int64(labels[2])]
    assert model.top(USERS[:1], k=2, exclude=[seen]).labels == [labels[3:]]
    assert model.top(USERS[:1], 2, torch.tensor([labels[:3]])).labels == [labels[3:]]
    for exclude in ([[1]], [[1]] * 3, [1, 2], ["12", "3"], [[[1]], []]):
        with pytest.raises(DataError, match="for each row"):
            model.top(USERS[:2], exclude=exclude)
    with pytest.raises(ConfigError, match="k is 0"):
        model.top(USERS, k=0)


def test_a_label_that_training_never_saw_counts_as_missed(cli):
    (cli.home / "test.csv").write_text("user,item\n0,song3\n0,new\n")
    assert train(cli, "data.test=test.csv").metrics["test"]["recall_at_10"] == 0.5


def test_a_resume_is_exact(cli):
    whole, part = train(cli, "seed=4"), train(cli, "seed=4", "trainer.max_steps=8")
    resumed = cli(f"resume={part.folder}", "trainer.max_steps=null", folder=part.folder)
    torch.testing.assert_close(resumed.weights(), whole.weights(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "monday, tuesday",
    [
        ({}, {"items": range(6, 20)}),
        ({}, {"items": range(12, 20), "users": range(30)}),
        ({}, {"items": range(24), "users": range(24)}),  # As many labels as features, on both days.
        ({"name": "{}", "items": range(5, 17)}, {"name": "{}", "items": range(20)}),
        ({"name": "{}"}, {"name": "song{}"}),
    ],
    ids=str,
)
def test_new_items_get_rows_and_the_old_keep_theirs(cli, monday, tuesday):
    first = train(cli, **monday)
    further = f"checkpoint={first.folder}/checkpoints/last.pt", "data.train=b.csv"
    log = write_plays(cli.home / "b.csv", **tuesday)
    before, after = logits_by_label(first), logits_by_label(cli(*further, *STILL))
    assert set(after) == set(before) | {line.split(",")[1] for line in log.read_text().split()[1:]}
    torch.testing.assert_close({label: after[label] for label in before}, before)
    assert cli(*further, "trainer.max_epochs=10").metrics["val"]["recall_at_10"] > 0.9


def test_labels_do_not_grow_if_asked_not_to(cli):
    first = train(cli)
    write_plays(cli.home / "b.csv", items=range(20))
    second = cli(f"checkpoint={first.folder}", "data.train=b.csv", "data.grow=false", *STILL)
    assert load_model(second.folder).classes == load_model(first.folder).classes


def test_labels_grow_beside_hashed_features_in_a_libsvm_file(cli):
    for name, labels in (("a", range(1, 6)), ("b", range(4, 9))):
        (cli.home / name).write_text("".join(f"0,{n} {n}:1 20:1\n" for n in labels) * 20)
    libsvm = "data=libsvm", "data.hash_features=64", "task=retrieval", "model=two_tower"
    first = cli(*libsvm, "data.train=a", *SMALL)
    second = cli(f"checkpoint={first.folder}/checkpoints/last.pt", "data.train=b", *STILL)
    assert load_model(second.folder).classes == list(range(9))
    assert second.weights()["labels.weight"][:6].equal(first.weights()["labels.weight"])


@pytest.mark.slow
def test_sharded_tables_give_the_same_run_and_grow(cli):
    shared = "device_ids=[0,1]", "simulate=true", "strategy=ddp", "shard=tables"
    plain, sharded = train(cli, "optimizer=sgd"), train(cli, "optimizer=sgd", *shared)
    torch.testing.assert_close(sharded.joined_weights(), plain.weights(), atol=1e-3, rtol=1e-3)
    assert sharded.metrics["val"] == pytest.approx(plain.metrics["val"], rel=1e-3)
    write_plays(cli.home / "b.csv", items=range(17))
    last = f"checkpoint={sharded.folder}/checkpoints/last.pt"
    grown = cli(last, "data.train=b.csv", *STILL, *shared).joined_weights()["labels.weight"]
    assert len(grown) == 17 and grown[:12].equal(sharded.joined_weights()["labels.weight"])


@pytest.mark.slow
def test_the_page_on_many_labels(cli):
    manual.run_commands(cli, ROOT / "docs/how-to/many-labels.md", limit="trainer.max_epochs=4")
    rows = (cli.home / "new-tags.txt").read_text().splitlines()
    lines = (cli.home / "runs/tagged/predictions.csv").read_text().splitlines()[1:]
    pairs = zip(rows, lines, strict=True)
    assert np.mean([line.split(",")[0] in row.split()[0].split(",") for row, line in pairs]) > 0.9


@pytest.mark.slow
def test_the_page_on_recommending(cli):
    page = ROOT / "docs/how-to/recommend.md"
    manual.run_commands(cli, page, limit="trainer.max_epochs=6")
    exec(manual.examples(page)[1], {})
    model = load_model("runs/plays-tuesday")
    assert set(model.top([{"user": 5}], k=15).labels[0]) == {f"song{n}" for n in range(1, 60, 4)}
    biases = model.model.biases.weight.flatten()
    assert model.predict([{"user": 12345}]) == model.classes[biases.argmax()]


@pytest.mark.parametrize("name", ["many_labels", "movielens"])
def test_the_shipped_experiments_learn(cli, name):
    (folder := cli.home / name).mkdir()
    for part in ("train", "test"):
        write_plays(folder / f"{part}.csv")
        (folder / f"{part}.txt").write_text("".join(f"{n} {n}:1\n" for n in range(12)))
    run = cli(f"experiment={name}", f"data_dir={cli.home}", "task.k=4")
    assert run.metrics["test"]["recall_at_4"] > 0.9
