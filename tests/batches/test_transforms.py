"""Transforms against naive loops, and on every road from training to ONNX."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.batches.features.transforms.derived import transforms_of, with_derived
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config
from jagline.configs.common.errors import UserError
from jagline.trainer import export, predict, train
from jagline.trainer.insight.inspection import inspect
from jagline.trainer.insight.planning import plan
from jagline.trainer.serving import Predictor

from support import FIXTURES, click_rows, jagline

EVERY = {
    "pair": {"type": "cross", "of": ["user_id", "city"]},
    "seen": {"type": "count", "of": ["user_id", "item_id"]},
    "user_seen": {"type": "count", "of": "user_id"},
    "rate": {"type": "label_rate", "of": ["item_id", "city"], "smoothing": 3},
    "gap": {"type": "difference", "of": ["price", "seen"]},
    "share": {"type": "ratio", "of": ["user_seen", "seen"]},
    "again": {"type": "contains", "of": ["history_item_id", "item_id"]},
}
QUICK = {"epochs": 2, "tensorboard": False}


def fitted(rows, transforms, known=None, **data):
    config = {"data": {"label": "clicked", "valid_ratio": 0} | data, "transforms": transforms}
    return fit(open_source(rows), load_config(config), known)


def derived(result, rows, training=False):
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    numbers = np.arange(len(rows)) if training else None
    found = with_derived(columns, transforms_of(result.config, result.statistics), numbers)
    return {name: found[name].to_pylist() for name in result.config.transforms}


def test_new_rows_get_what_a_loop_over_the_training_rows_gives():
    rows = click_rows(700)
    new = click_rows(80, seed=1)
    found = derived(fitted(rows, EVERY), new)
    trained = rows.to_pylist()
    overall = np.mean([row["clicked"] for row in trained])
    pairs = {}
    for place, row in enumerate(new.to_pylist()):

        def like(*names, row=row):
            return [other["clicked"] for other in trained if all(other[name] == row[name] for name in names)]

        seen = len(like("user_id", "item_id"))
        labels = like("item_id", "city")
        assert found["seen"][place] == seen
        assert found["rate"][place] == pytest.approx(
            [(sum(labels) + 3 * overall) / (len(labels) + 3), np.log1p(len(labels))]
        )
        assert found["gap"][place] == (None if row["price"] is None else row["price"] - seen)
        assert found["share"][place] == (len(like("user_id")) / seen if seen else None)
        assert found["again"][place] == (row["item_id"] in row["history_item_id"])
        assert pairs.setdefault((row["user_id"], row["city"]), found["pair"][place]) == found["pair"][place]
    assert len(set(pairs.values())) == len(pairs)


def test_a_training_row_never_sees_its_own_label_even_after_a_warm_start():
    rows = click_rows(300)
    transforms = {"rate": {"type": "label_rate", "of": "user_id", "smoothing": 1e-9}}

    def rates(table):
        first = fitted(table, transforms)
        again = fitted(table, transforms, first.statistics)
        counts = [np.expm1(derived(result, table)["rate"][0][1]) for result in (first, again)]
        assert counts[1] == pytest.approx(2 * counts[0])  # new rows see what both runs counted
        return np.array([derived(result, table, training=True)["rate"] for result in (first, again)])

    before = rates(rows)
    for place in np.flatnonzero(before[0, :, 1] > 0)[:3]:
        labels = rows["clicked"].to_numpy().copy()
        labels[place] ^= 1
        after = rates(rows.set_column(rows.column_names.index("clicked"), "clicked", [labels]))
        np.testing.assert_allclose(after[:, place], before[:, place], atol=1e-8)
        assert np.abs(after - before).max() > 0.01


def test_validation_rows_feed_no_tally_and_a_training_row_does_not_count_itself():
    rows = click_rows(200).append_column("own", [np.arange(200)])
    result = fitted(
        rows, {"n": {"type": "count", "of": "own"}, "r": {"type": "label_rate", "of": "own"}}, valid_ratio=0.25
    )
    found = derived(result, rows)
    assert sum(found["n"]) == sum(count > 0 for _, count in found["r"]) == 150
    assert not any(derived(result, rows, training=True)["n"])


def test_the_budget_keeps_the_frequent_keys():
    keys = np.concatenate([np.zeros(100, int), np.arange(1, 901)])
    rows = click_rows(1000).append_column("key", [keys])
    result = fitted(rows, {"rate": {"type": "label_rate", "of": "key"}}, transform_budget=1600)
    assert sum(result.statistics.arrays[f"transform_{name}"]["rate"].nbytes for name in ("cells", "sums")) <= 1600
    assert derived(result, rows)["rate"][0][1] == pytest.approx(np.log1p(100))


def test_rates_of_classes_and_amounts_and_differences_of_times():
    moments = pa.array([0, 1000, None, 86_400_000], pa.timestamp("ms"))
    rows = pa.table({"shop": list("aabb"), "kind": list("xyyz"), "spent": [1.5, 2.5, None, 8.0], "end": moments})
    rows = rows.append_column("start", pa.array([0] * 4, pa.timestamp("s")))
    rate = {"type": "label_rate", "of": "shop", "smoothing": 1e-9}
    config = {
        "data": {"valid_ratio": 0},
        "tasks": {"kind": {"type": "multiclass", "classes": list("xyz")}, "spent": {"type": "regression"}},
        "transforms": {"k": rate, "s": rate | {"task": "spent"}, "t": {"type": "difference", "of": ["end", "start"]}},
    }
    found = derived(fit(open_source(rows), load_config(config)), rows)
    assert found["k"][0] == pytest.approx([0.5, 0.5, 0, np.log(3)], abs=1e-6)
    assert [row[0] for row in found["s"]] == pytest.approx([2, 2, 8, 8])
    assert found["t"] == [0, 1, None, 86_400]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"type": "crosss", "of": ["user_id", "city"]}, "there is no transform 'crosss'. Did you mean 'cross'"),
        ({"type": "cross", "of": "city"}, "a cross takes 2 or more columns, not 1"),
        ({"type": "cross", "of": ["city", "tags"]}, "'tags' holds list.*needs single values"),
        ({"type": "cross", "of": ["city", "clicked"]}, "'clicked' is a label"),
        ({"type": "count", "of": "citty"}, "no column 'citty'. Did you mean 'city'"),
        ({"type": "count", "of": "city", "smoothing": 1}, "transforms.x.smoothing does not apply"),
        ({"type": "count", "of": "city", "feature": {"pooling": "sum"}}, "feature.pooling does not apply"),
        ({"type": "count", "of": "pair"}, "'pair' is a transform"),
        ({"type": "ratio", "of": ["price", "x"]}, "x reads x"),
        ({"type": "ratio", "of": ["price", "city"]}, r"column 'city', row \d+: 'city \d' is not a number"),
        ({"type": "contains", "of": ["item_id", "tags"]}, "needs lists"),
        ({"type": "label_rate", "of": "city", "task": "bought"}, "there is no task 'bought'"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(transform, message):
    with pytest.raises(UserError, match=message):
        fitted(click_rows(60), {"pair": EVERY["pair"], "x": transform})


def test_a_transform_may_not_take_a_columns_name():
    with pytest.raises(UserError, match="has a column of that name"):
        fitted(click_rows(60), {"Price": EVERY["seen"]})


@pytest.mark.slow
def test_the_run_its_config_its_bundle_and_onnx_agree(tmp_path):
    import onnxruntime

    pq.write_table(click_rows(1500), path := tmp_path / "rows.parquet")
    transforms = EVERY | {"own": {"type": "support.own_transform:ShareOfLargest", "of": "price"}}
    config = {"data": {"ignore": ["bought", "city", "price"]}, "transforms": transforms, "train": QUICK}
    config["train"] = QUICK | {"average_steps": 20}
    first = train(config, data=path, label="clicked", out=tmp_path / "run")
    assert train(tmp_path / "run" / "config.yaml", out=tmp_path / "again")["valid"] == first["valid"]
    export(tmp_path / "run", tmp_path / "bundle", onnx=True)
    with pytest.raises(UserError, match=r"would import and run support\.own_transform"):
        Predictor.load(tmp_path / "bundle")
    predictor = Predictor.load(tmp_path / "bundle", allow_custom_head=True)
    new = click_rows(50, seed=1)
    expected = predict(tmp_path / "run", new)["score"].to_numpy()
    np.testing.assert_allclose(predictor.predict(new.to_pylist()), expected, atol=1e-5)
    np.testing.assert_allclose(predictor.predict(new.to_pylist()[7:8]), expected[7:8], atol=1e-5)
    session = onnxruntime.InferenceSession(tmp_path / "bundle" / "model.onnx")
    np.testing.assert_allclose(session.run(None, predictor.onnx_inputs(new))[0][:, 0], expected, atol=1e-4)

    jagline("report", tmp_path / "run")
    assert (
        inspect(path, "clicked", overrides={"data.ignore": "city", "transforms": EVERY})["columns"]["city"]["role"]
        == "read by a transform"
    )
    warm = {"train": QUICK | {"warm_start": str(tmp_path / "run"), "epochs": 1}}
    assert train(warm, data=click_rows(1500, seed=2), out=tmp_path / "warm")["valid"]["auc"] > 0.8


@pytest.mark.slow
def test_noise_stays_at_chance_with_every_transform(tmp_path):
    def noise(seed):
        rng = np.random.default_rng(seed)
        rows = click_rows(4000, seed).drop_columns(["clicked", "bought", "user_id"])
        return rows.append_column("user_id", [rng.integers(0, 2000, 4000)]).append_column("y", [rng.random(4000) < 0.5])

    rates = {f"rate_{name}": {"type": "label_rate", "of": name} for name in ("user_id", "item_id", "city")}
    config = {"data": {"valid_ratio": 0.5}, "transforms": EVERY | rates, "train": QUICK | {"epochs": 4}}
    metrics = train(config, data=noise(0), test=noise(1), label="y", out=tmp_path)
    assert abs(metrics["valid"]["auc"] - 0.5) < 0.04 and abs(metrics["test"]["auc"] - 0.5) < 0.03  # 3 deviations
    assert metrics["test"]["logloss"] < np.log(2) * 1.005


def test_the_stored_run_and_bundle_score_as_they_did():
    folder = FIXTURES / "transform_format_1"
    expected = json.loads((folder / "scores.json").read_text())
    for model in ("run", "bundle"):
        assert predict(folder / model, folder / "rows.parquet")["score"].to_pylist() == pytest.approx(
            expected, abs=1e-6
        )


def test_plan_counts_the_table_of_a_cross():
    config = {
        "data": {"infer": False},
        "features": {"price": {"type": "number"}},
        "transforms": {"pair": EVERY["pair"]},
    }
    planned = plan(config | {"embedding": {"encoding": "hash", "size": 12_345}})
    assert {table["name"]: table["rows"] for table in planned["tables"]}["pair"] == 12_345


def test_the_encoder_reads_only_raw_columns():
    result = fitted(click_rows(100), {"pair": EVERY["pair"]}, infer=False)
    assert Encoder(result.config, result.statistics).columns() == ["user_id", "city"]
