"""What `train` and `inspect` say of data whose validation would mislead."""

import re

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.schema.copies import copied_share
from jagline.trainer import train
from jagline.trainer.report.inspection import describe, inspect

from support import click_rows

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
