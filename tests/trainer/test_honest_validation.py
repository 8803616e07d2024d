"""What `train` and `inspect` say of data whose validation would mislead."""

import re

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.schema.copies import copied_share
from jagline.configs import UserError
from jagline.trainer import train
from jagline.trainer.insight.inspection import describe, inspect
from jagline.trainer.insight.page import write_report

from support import click_rows
from support.drift import SMALL, drifting_rows

pytestmark = pytest.mark.slow

QUICK = {"train": {"epochs": 1, "tensorboard": False}}


@pytest.fixture
def warnings(tmp_path, capsys):
    def of(data, config=QUICK, **splits):
        train(config, data=data, label="clicked", out=tmp_path / "run", **splits)
        return "\n".join(line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning"))

    return of


def clicks(rows=1000, seed=0, labels=None):
    table = click_rows(rows, seed).drop_columns("bought")
    return table if labels is None else table.drop_columns("clicked").append_column("clicked", [labels])


def test_honest_data_gets_no_warning(warnings):
    assert warnings(clicks(2000), test=clicks(seed=1)) == ""
    found = inspect(clicks(), "clicked")
    assert (found["duplicate_share"], found["future_events"]) == (0, {})


def test_copies_on_both_sides_of_the_split(warnings):
    tripled = pa.concat_tables([clicks(400, labels=np.random.default_rng(0).integers(0, 2, 400))] * 3)
    said = warnings(tripled, QUICK | {"data": {"split": "random"}})
    assert re.search(r"validation figures will flatter the model: \S+ of these rows are copies", said)
    found = inspect(tripled, "clicked")
    assert found["duplicate_share"] == pytest.approx(2 / 3) and "Duplicates: 66.7%" in describe(found)


@pytest.mark.parametrize("values", [3, 12, 40])
@pytest.mark.parametrize("noise", [0, 0.01, 0.5])
def test_rows_that_are_alike_by_chance_are_no_copies(values, noise):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, values, (3, 5000))
    rows = pa.table({"a": a, "b": b, "c": c, "y": (a % 2 == 0) ^ (rng.random(5000) < noise)})
    assert copied_share(rows[:500], rows[500:], "abc", "y") == copied_share(rows, None, "abc", "y") == 0


@pytest.mark.parametrize(
    ("split", "clause"),
    [("copies", "100% of these rows are copies"), ("earlier", "precede the newest"), ("later", None)],
)
@pytest.mark.parametrize("name", ["valid", "test"])
def test_given_rows_that_repeat_or_precede_the_training_rows_are_named(split, clause, name, tmp_path, capsys):
    rows = drifting_rows(5)
    given = {"copies": rows[:200], "earlier": drifting_rows(4), "later": drifting_rows(6)}[split]
    metrics = train(None, [*SMALL, "train.epochs=1"], data=rows, label="y", out=tmp_path, **{name: given})
    if clause is None:
        assert "caveats" not in metrics and "flatter" not in capsys.readouterr().err
    else:
        assert list(metrics["caveats"]) == [name] and clause in metrics["caveats"][name][0]
        assert clause in capsys.readouterr().err
    if (split, name) == ("copies", "test"):
        assert clause in write_report(tmp_path).read_text()


def test_sessions_validate_as_new_ones_do_and_are_no_leak(tmp_path, capsys):
    def sessions(first):
        rng = np.random.default_rng(first)
        x = rng.normal(size=400)
        columns = {"k": [f"s{first + n}" for n in range(400)], "x": x, "y": x + rng.logistic(size=400) > 0}
        return pa.table(columns).take(np.arange(2400) // 6).append_column("noise", [rng.normal(size=2400)])

    metrics = train(
        None, [*SMALL, "data.valid_ratio=0.3"], data=sessions(0), test=sessions(400), label="y", out=tmp_path
    )
    assert metrics["valid"]["auc"] < metrics["test"]["auc"] + 0.1 and "leak" not in capsys.readouterr().err
    assert inspect(sessions(0), "y")["leakage"] == []


def test_groups_that_the_split_cuts_get_no_list_metrics(tmp_path):
    rng = np.random.default_rng(0)
    rows = pa.table({"user_id": np.arange(3000) // 10, "x": rng.normal(size=3000), "y": np.arange(3000) % 10 == 0})
    valid = train(None, SMALL, data=rows, label="y", out=tmp_path / "cut")["valid"]
    assert valid["ndcg@10"] is valid["mrr@10"] is None and valid["gauc"] is not None
    valid = train(None, [*SMALL, "data.group=user_id", "train.metrics=ndcg"], data=rows, label="y", out=tmp_path / "b")
    assert valid["valid"]["ndcg@10"] == pytest.approx(0.45, abs=0.12)


@pytest.mark.parametrize("name", ["valid", "test"])
@pytest.mark.parametrize("wrong", ["class", "refund", "input"])
def test_rows_that_cannot_be_scored_are_refused_before_training(name, wrong, tmp_path):
    x = np.random.default_rng(0).normal(size=300)
    rows = {"x": x, "y": ["rock", "pop", "jazz"] * 100 if wrong == "class" else np.exp(1.5 * x)}
    column, value = {"class": ("y", "folk"), "refund": ("y", -4.5), "input": ("x", np.inf)}[wrong]
    given = pa.table(rows | {column: [*rows[column][:-1], value]})
    keys = ["tasks.y.type=multiclass"] if wrong == "class" else []
    with pytest.raises(UserError, match=f"column '{column}', row 300"):
        train(QUICK, keys, data=pa.table(rows), label="y", out=tmp_path / "run", **{name: given})
    assert not (tmp_path / "run").exists()


def test_validation_rows_that_could_pick_no_model_are_refused(tmp_path):
    with pytest.raises(UserError, match="all the same one"):
        train(data=clicks(), valid=clicks(200, 1, np.ones(200, int)), label="clicked", out=tmp_path / "run")


def test_a_leaked_column(warnings):
    rows = clicks()
    said = warnings(rows.append_column("paid", [rows["clicked"].to_numpy() * 9.5]))
    assert "Column 'paid' may leak the label 'clicked'" in said and "data.ignore=paid" in said


@pytest.mark.parametrize(("label", "words"), [(None, "have no labels for clicked"), (1, "have only one class")])
def test_validation_labels_that_judge_nothing(label, words, warnings):
    assert f"The validation rows {words}" in warnings(clicks(), valid=clicks(200, 1, pa.array([label] * 200, "int64")))


@pytest.mark.parametrize("kind", ["binary", "regression", "multiclass"])
def test_a_model_that_is_worse_than_a_constant(kind, warnings):
    test = clicks(seed=1)
    test = clicks(seed=1, labels=1 - test["clicked"].to_numpy())
    said = warnings(clicks(2000), QUICK | {"tasks": {"clicked": {"type": kind}}}, test=test)
    assert "On the test rows, the model predicts clicked no better than a constant" in said and "validation" not in said


def test_future_events_are_counted(warnings):
    rows = clicks().to_pylist()
    for row in rows[:100]:
        row["history_item_id"].insert(0, 3)
        row["history_time"].insert(0, row["timestamp"] + 60)
    rows = pa.Table.from_pylist(rows, clicks(1).schema)
    assert "in data.train were dropped. history_time: 100." in warnings(rows)
    found = inspect(rows, "clicked")
    assert found["future_events"] == {"history": pytest.approx(100 / len(rows["history_time"].chunk(0).values))}
    assert "later than their row's time" in describe(found)
