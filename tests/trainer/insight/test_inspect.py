import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.planning.splits import Selection
from jagline.batches.schema.explain import role
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.loading import load_config
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.insight.drift import stability_index
from jagline.trainer.insight.inspection import describe, inspect

from support import SHARED, click_rows, jagline, needs_shared


def flagged(result):
    return {flag["column"]: flag["test"] for flag in result["leakage"]}


def test_figures_match_a_naive_count_and_roles_match_training():
    rows = click_rows(1500)
    columns = inspect(rows, "clicked")["columns"]
    for name in ("user_id", "city", "tags", "history_item_id", "price"):
        cells = rows[name].to_pylist()
        column = columns[name]
        lists = [cell if isinstance(cell, list) else [] if cell is None else [cell] for cell in cells]
        counts = Counter(value for cell in lists for value in cell)
        assert (column["nulls"], column["distinct"]) == (lists.count([]), len(counts))
        assert [top["count"] for top in column["top"]] == [count for _, count in counts.most_common(5)]
        if name != "price":
            spelled = {str(value): count for value, count in counts.items()}
            assert all(spelled[top["value"]] == top["count"] for top in column["top"])
    lengths = [len(cell) for cell in rows["tags"].to_pylist()]
    assert columns["tags"]["lengths"] == {"min": 0, "mean": pytest.approx(np.mean(lengths)), "max": 3}
    config = fit(open_source(rows), load_config({"data": {"label": "clicked"}})).config
    assert all(columns[name]["role"].startswith(role(config, name)) for name in config.features)
    assert (columns["clicked"]["role"], columns["history_time"]["role"]) == ("label", "times of sequence history")
    assert columns["user_id"]["tables"] == [{"name": "user_id", "rows": 41, "dim": 16, "bytes": 41 * 16 * 4 * 2}]


def test_no_label_is_needed():
    result = inspect(click_rows(200))
    assert result["leakage"] is None
    assert result["columns"]["clicked"]["role"] == "ID by vocabulary"


@pytest.mark.parametrize("rate", [0.5, 0.02])
def test_each_kind_of_leak_is_flagged_and_honest_columns_are_not(rate):
    rng = np.random.default_rng(0)
    rows = 20_000
    label = rng.random(rows) < rate
    some = label & (rng.random(rows) < 0.4)
    corner = label & (rng.random(rows) < 0.04)
    table = pa.table(
        {
            "label": label,
            "loved": some.astype(int),
            "status": np.where(some, "paid", rng.choice(list("abcdef"), rows)),
            "paid_at": pa.array(rng.random(rows), mask=~some),
            "mostly_null": pa.array(rng.random(rows), mask=label ^ (rng.random(rows) < 0.05)),
            "amount": np.where(some, 5 + rng.random(rows), rng.random(rows)),
            "order_code": (rng.integers(0, 20, rows) * 2 + (label ^ (rng.random(rows) < 0.008))).astype(str),
            "events": [[int(flag), *rng.integers(2, 9, 2)] for flag in label],
            "strong": rng.normal(size=rows) + 1.8 * label,
            "rare_pure": np.where(corner, 7, rng.integers(0, 5, rows)),
            "many_ids": rng.integers(0, 15_000, rows).astype(str),
            "random_nulls": pa.array(rng.random(rows), mask=rng.random(rows) < 0.5),
        }
    )
    found = flagged(inspect(table, "label"))
    assert found.pop("order_code") in ("auc", "values")
    values = dict.fromkeys(["loved", "status", "amount", "events"], "values")
    assert found == values | {"paid_at": "nulls", "mostly_null": "nulls"}
    assert "loved" not in flagged(inspect(table, "label", overrides=["data.ignore=loved"]))


def test_a_near_perfect_column_without_pure_values_is_flagged_by_its_auc():
    rng = np.random.default_rng(1)
    label = rng.random(20_000) < 0.5
    code = rng.integers(0, 100, len(label)) * 2 + (label ^ (rng.random(len(label)) < 0.01))
    assert flagged(inspect(pa.table({"label": label, "shop_id": code}), "label")) == {"shop_id": "auc"}


def test_a_leak_of_several_classes_names_those_that_count_as_positive():
    label = np.random.default_rng(0).choice(["cat", "dog", "fish"], 600, p=[0.25, 0.25, 0.5])
    keys = ["tasks.label.type=multiclass"]
    (flag,) = inspect(pa.table({"label": label, "swims": label == "fish"}), "label", overrides=keys)["leakage"]
    assert flag["reason"].endswith("Positive means 'fish'")


@pytest.mark.parametrize("rows", [30, 100, 1000])
def test_noise_is_not_flagged(rows):
    rng = np.random.default_rng(rows)
    noise = {f"x{n}": rng.integers(0, 2 + n, rows) if n % 2 else rng.normal(size=rows) for n in range(40)}
    assert not flagged(inspect(pa.table({"label": np.arange(rows) % 2, **noise}), "label"))


@needs_shared
@pytest.mark.parametrize("name", ["train.parquet", "test.parquet"])
def test_adult_has_no_leak(name):
    assert inspect(SHARED / "adult" / name, "label")["leakage"] == []


def test_drift_and_unseen_ids():
    before = click_rows(3000)
    after = click_rows(2000, seed=1)
    users = after["user_id"].to_numpy() + 10
    after = after.drop_columns(["user_id", "price", "profile"]).append_column("user_id", pa.array(users))
    after = after.append_column("price", pa.array(np.random.default_rng(0).normal(1, 1, 2000)))
    result = inspect(before, against=after.append_column("new", after["city"]))
    against = result["against"]
    assert {name for name, column in against["columns"].items() if column["drifted"]} == {"user_id", "price"}
    assert against["columns"]["user_id"]["unseen_share"] == pytest.approx((users >= 40).mean())
    assert against["columns"]["item_id"]["unseen_share"] == 0
    assert (against["missing"], against["extra"]) == (["profile"], ["new"])
    assert "It lacks: profile" in describe(result)
    index, _ = stability_index(np.repeat([0, 1], [5000, 5000]), np.repeat([0, 1], [2000, 8000]))
    assert index == pytest.approx(-0.3 * np.log(0.4) + 0.3 * np.log(1.6), rel=1e-3)


def test_a_turnover_among_many_ids_is_drift_and_a_long_tail_is_not():
    rng = np.random.default_rng(0)
    before, after = ({name: rng.integers(0, 4000, 6000) for name in ("same_id", "moved_id")} for _ in range(2))
    after["moved_id"] += 2000
    columns = inspect(pa.table(before), against=pa.table(after))["against"]["columns"]
    assert columns["same_id"]["unseen_share"] > 0.2
    assert (columns["same_id"]["drifted"], columns["moved_id"]["drifted"]) == (False, True)


@pytest.mark.parametrize("group_rows", [1000, 100_000])
def test_large_inputs_are_sampled_evenly_and_say_so(tmp_path, group_rows):
    numbers = np.arange(100_000)
    pq.write_table(
        pa.table({"x": numbers / 1e5, "kind": numbers % 3}), tmp_path / "a.parquet", row_group_size=group_rows
    )
    result = inspect(tmp_path / "a.parquet", overrides=["data.profile_rows=5000"])
    assert 4500 < result["rows_read"] < 5500
    assert f"a sample of {result['rows_read']:,} of the 100,000 rows" in describe(result)
    sample = sample_rows(Selection.everything(open_source(tmp_path / "a.parquet")), ["x"], 1000, 5000)["x"].to_numpy()
    assert len(set(sample)) == 1000
    assert abs(sample.mean() - 0.5) < 0.04 and abs(sample[:200].mean() - 0.5) < 0.08


def test_data_that_cannot_train_is_still_profiled():
    empty = inspect(click_rows(5)[:0], "clicked", against=click_rows(5))
    assert empty["columns"]["city"]["distinct"] == 0
    assert "no rows to train on" in describe(empty)
    infinite = inspect(pa.table({"x": [1.0, float("inf"), float("nan"), 3.0]}))
    assert (infinite["columns"]["x"]["max"], infinite["columns"]["x"]["nulls"]) == (3.0, 1)
    assert "infinite" in infinite["notes"][0]
    for result in (empty, infinite, inspect(click_rows(5), against=click_rows(5)[:0])):
        json.dumps(result, allow_nan=False)
    with pytest.raises(UserError, match="Did you mean 'clicked'"):
        inspect(click_rows(5), "clickd")


@needs_shared
@pytest.mark.parametrize("path", sorted((SHARED / "parquet-testing").glob("*.parquet")), ids=lambda path: path.name)
def test_parquet_testing_files_are_read_or_explained(path):
    result = inspect(path, against=path)
    json.dumps(result, allow_nan=False)
    assert result["rows"] == pq.ParquetFile(path).metadata.num_rows
    assert result["columns"] or result["skipped"]
    assert all(name in describe(result) for name in [*result["columns"], *result["skipped"]])
    assert not any(column["drifted"] or column["unseen_share"] for column in result["against"]["columns"].values())


@needs_shared
def test_a_pcvr_folder_brings_its_own_label_and_roles():
    columns = (result := inspect(SHARED / "pcvr" / "golden"))["columns"]
    assert columns["label_type"]["role"] == "label"
    assert any("in sequence" in column["role"] for column in columns.values())
    assert result["leakage"] == []


def test_markup_stays_text_in_the_terminal(tmp_path):
    names = ["[bold red]x[/]", "\x1b[2Jclear", "two\nlines", "\x9b31m\u202e"]
    label = np.arange(200) % 2
    table = pa.table({"y": label, **{name: np.where(label, name, "\x1b]0;title\x07") for name in names}})
    pq.write_table(table, path := tmp_path / "a.parquet")
    done = jagline("inspect", path, "--label", "y", "--against", path)
    assert all(character.isprintable() or character == "\n" for character in done.stdout + done.stderr)
    for spelled in ["[bold red]x[/]", "\\x1b[2Jclear", "two\\nlines", "\\x9b31m\\u202e"]:
        assert f"- {spelled} (label y)" in done.stdout
    assert list(json.loads(jagline("inspect", path, "--json").stdout)["columns"]) == ["y", *names]
