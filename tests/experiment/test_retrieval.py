"""task=retrieval through the command, from a log of plays to tomorrow's items and served lists."""

import pickle
import random
import unicodedata

import numpy as np
import pytest
import scipy.sparse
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
    again = pickle.loads(pickle.dumps(model))
    assert again.top(USERS[0], np.int64(2), [seen]).labels == [labels[3:]]
    with pytest.raises(DataError, match="list of dicts"):
        model.top([0, 2])
    matrix = scipy.sparse.csr_array(np.eye(2, 12))
    for exclude in ([[1]], [[1]] * 3, [1, 2], ["12", "3"], [[[1]], []], matrix):
        with pytest.raises(DataError, match="for each row"):
            model.top(USERS[:2], exclude=exclude)
    with pytest.raises(ConfigError, match="k is 0"):
        model.top(USERS, k=0)


def test_a_label_that_training_never_saw_counts_as_missed(cli):
    (cli.home / "test.csv").write_text("user,item\n0,song3\n0,new\n")
    assert train(cli, "data.test=test.csv").metrics["test"]["recall_at_10"] == 0.5


def write_items(path, items):
    """Each item has a user of its own."""
    path.write_text("user,item\n" + "".join(f'"u{item}","{item}"\n' for item in items * 8), "utf-8")
    return path


@pytest.mark.parametrize(
    "old, new",
    [
        (["aB3x", "It", "true"], ["Ab3X", "IT", "1"]),
        (["12e3", "x", "REC"], ["12000", "0e1", "[REC]"]),
        (["1", "7", "12"], ["007", "1.10", "1e1"]),
        (["12000", "REC", "Up"], ["12e3", "44", "55"]),
        (["12000", "REC", "Up"], ["[REC]", "(500) Days (2009)", "[Up]"]),
    ],
)
def test_an_item_that_is_spelled_much_like_another_is_another(cli, old, new):
    first = cli(*PLAYS, *SMALL, f"data.train={write_items(cli.home / 'a.csv', old)}")
    write_items(cli.home / "b.csv", new)
    scored = cli("mode=evaluate", f"checkpoint={first.folder}", "data.test=b.csv")
    assert scored.metrics["test"]["recall_at_10"] == 0
    assert len(load_model(first.folder).top([{"user": "u1"}], exclude=[new]).labels[0]) == 3
    second = cli(f"checkpoint={first.folder}", "data.train=b.csv", *STILL)
    assert sorted(load_model(second.folder).classes) == sorted(old + new)


def test_items_are_excluded_as_the_log_spells_them(cli):
    items = [unicodedata.normalize("NFD", "Amélie"), "[REC]", "Up"]
    write_items(cli.home / "a.csv", items)
    model = load_model(cli(*PLAYS, *SMALL, "data.train=a.csv").folder)
    assert model.top([{"user": "uUp"}], exclude=[items[:2]]).labels == [["Up"]]


@pytest.mark.parametrize(
    "cells, items",
    [
        (["['a']", "b,c"], ["a", "b", "c"]),
        (["[1]", "[1, 2]", "2", "3.0", "1e+05"], [1, 2, 3, 100000]),
        (["7", "7.0", "a1", "8.0"], ["7", "8", "a1"]),
    ],
)
def test_an_item_is_one_however_a_program_prints_it(cli, cells, items):
    run = cli(*PLAYS, *SMALL, f"data.train={write_items(cli.home / 'a.csv', cells)}")
    model = load_model(run.folder)
    assert model.classes == items
    assert model.top([{"user": "u"}], exclude=[[None, *items[1:]]]).labels == [items[:1]]


@pytest.mark.parametrize(
    "item, message",
    [
        ("[a, b]", "a list or one name"),
        ("Matrix, The", "a list or one name"),
        ("1.234567890123457e+18", "lost digits"),
    ],
)
def test_an_unclear_item_is_refused(cli, item, message):
    log = write_items(cli.home / "a.csv", ["c", item])
    assert message in cli.refusal(*PLAYS, f"data.train={log}")


def test_another_separator_keeps_a_title_whole(cli):
    log = write_items(cli.home / "a.csv", ["Matrix, The", "Up"])
    run = cli(*PLAYS, *SMALL, f"data.train={log}", "data.label_separator='|'")
    assert load_model(run.folder).classes == ["Matrix, The", "Up"]


def test_one_code_among_numbers_is_an_item(cli):
    log = write_plays(cli.home / "a.csv", name="{}")
    log.write_text(log.read_text() + "0,034545104X\n")
    first = cli(*PLAYS, *SMALL, "data.train=a.csv")
    second = cli(f"checkpoint={first.folder}", "data.train=a.csv", *STILL)
    assert "034545104X" in load_model(second.folder).classes


def test_stated_classes_say_which_labels_are_added(cli):
    first = train(cli, "data.classes=[0,1,2]", name="{}", items=range(3))
    write_plays(cli.home / "b.csv", name="{}", items=range(5))
    further = f"checkpoint={first.folder}", "data.train=b.csv", *STILL
    assert "data.classes=null" in cli.refusal(*further)
    assert load_model(cli(*further, "data.grow=false").folder).classes == [0, 1, 2]
    assert load_model(cli(*further, "data.classes=[9,3,1]").folder).classes == [0, 1, 2, 9, 3]
    assert load_model(cli(*further, "data.classes=null").folder).classes == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_two_towers_serve_other_tasks_too(cli, task):
    log = write_plays(cli.home / "a.csv", items=range(3))
    run = cli(*PLAYS[:3], "model=two_tower", f"task={task}", f"data.train={log}")
    assert run.metrics["val"]["loss"] < 0.2


def adagrads_sums(run):
    state = torch.load(run.folder / "checkpoints/last.pt", weights_only=True)["optimizer"]["state"]
    return [each["sum"] for each in state.values()]


def test_growth_keeps_the_optimizers_state_where_the_tables_are_equally_high(cli):
    for name, users, items in (("a", 4, 6), ("b", 6, 8)):
        rows = [f"u{n % users},d{n % 2},song{n % items}\n" for n in range(240)]
        (cli.home / name).write_text("user,day,item\n" + "".join(rows))
    roles = "data.roles={user:categorical,day:id}"
    first = cli(*PLAYS, *SMALL, roles, "data.train=a")
    one_step = "optimizer.lr=0", "trainer.max_steps=1"
    second = cli(f"checkpoint={first.folder}/checkpoints/last.pt", "data.train=b", *one_step)
    before, after = (load_model(run.folder / "checkpoints/last.pt") for run in (first, second))
    places = [after.classes.index(label) for label in before.classes]
    assert places != list(range(6))
    assert after.model.labels.weight[places].equal(before.model.labels.weight)
    old, new = (adagrads_sums(run)[1] for run in (first, second))
    assert (new[places] >= old).all() and not (new[:6] >= old).all()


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
    write_plays(cli.home / "c.csv", items=range(12, 24))
    refusal = cli.refusal(f"checkpoint={first.folder}", "data.train=c.csv", "data.grow=false")
    assert "no training row has a label" in refusal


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
