"""Integers that are codes, numbers in pieces, the trend of a time, and the events that come after their row."""

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.batches.features.future import without_future
from jagline.batches.schema.fit import fit
from jagline.batches.schema.ordering import is_code
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config
from jagline.configs.data import SequenceConfig
from jagline.configs.loading import config_values

from support import click_rows

DAY = 86_400


def encoded(result, rows):
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    return Encoder(result.config, result.statistics).encode(columns)


@pytest.mark.parametrize("kind", ["binary", "regression", "multiclass"])
def test_an_integer_is_an_id_if_its_values_matter_and_their_order_does_not(kind):
    rng = np.random.default_rng(0)
    columns = dict(zip(["store", "rising", "arched", "idle", "told"], rng.integers(0, 200, (5, 12_000)), strict=True))
    effects = rng.normal(size=200)
    signal = effects[columns["store"]] + effects[columns["told"]] + columns["rising"] / 70 - 1.4
    signal += 1 - 3 * (columns["arched"] / 100 - 1) ** 2 + rng.logistic(size=12_000)
    label = {"binary": signal > 0, "regression": signal, "multiclass": np.digitize(signal, [-1, 1])}[kind]
    config = load_config({"tasks": {"y": {"type": kind}}, "features": {"told": {"buckets": 4}}})
    features = fit(open_source(pa.table(columns | {"y": label})), config).config.features
    assert [name for name, feature in features.items() if feature.type == "id"] == ["store"]


def test_a_column_named_for_an_entity_is_an_id_even_if_its_order_matters():
    rng = np.random.default_rng(0)
    columns = dict(zip(["Item", "user", "items", "user_age"], rng.integers(0, 100, (4, 3000)), strict=True))
    rows = pa.table(columns | {"y": sum(columns.values()) > 200})
    features = fit(open_source(rows), load_config({"data": {"label": "y"}})).config.features
    assert {name for name, feature in features.items() if feature.type == "id"} == {"Item", "user"}


@pytest.mark.parametrize("form", ["levels off", "even", "per user", "no effect"])
def test_a_count_keeps_its_order(form):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        rate = np.repeat(rng.uniform(0, 30, 400) if form == "even" else rng.gamma(1, 4 + seed, 400), 8)
        counts = rng.poisson(rate) if form in ("levels off", "even") else np.round(rate)
        labels = np.repeat(rng.random(400) < 0.5, 8) if form == "no effect" else rng.poisson(rate / 2) > 0
        assert not is_code(counts.astype(float), [labels.astype(float)]), seed


@pytest.mark.parametrize("unit", ["s", "ns", None])
def test_a_times_trend_stops_at_the_ends_of_training(unit):
    def rows(days):
        seconds = pa.array(1_700_000_000 + np.int64(np.array(days) * DAY))
        times = seconds.cast(pa.timestamp("s")).cast(pa.timestamp(unit)) if unit else seconds
        return pa.table({"time": times, "y": np.arange(len(days)) % 2})

    result = fit(open_source(rows(np.linspace(0, 60, 500))), load_config({"data": {"label": "y", "valid_ratio": 0}}))
    assert result.config.features["time"].calendar == ["hour", "weekday", "day"]
    block = encoded(result, rows([-900, 0, 30, 60, 9000]))
    trend = block.columns["dense"][:, 0]
    periods = block.columns["one_hot"][:, -1]
    assert trend == pytest.approx(np.sqrt(3) * np.array([-1, -1, 0, 1, 1]), abs=0.03)
    assert periods[0] == periods[1] < periods[3] == periods[4]


def test_linear_pieces_ramp_between_quantiles():
    rows = pa.table({"x": np.linspace(0, 100, 401), "flat": [3.5] * 401, "y": np.arange(401) % 2})
    features = {name: {"pieces": 4, "buckets": 0, "scale": "none"} for name in ("x", "flat")}
    result = fit(open_source(rows), load_config({"data": {"label": "y", "valid_ratio": 0}, "features": features}))
    dense = encoded(result, pa.table({"x": [-1e300, 37.5, 1e300, None], "flat": [0, 3.5, 9, None]})).columns["dense"]
    expected = [[-0.5] * 4, [0.5, 0, -0.5, -0.5], [0.5] * 4, [0] * 4]
    np.testing.assert_allclose(dense[:, -4:], expected, atol=0.01)
    assert not dense[:, 1:5].any()


def test_a_resolved_config_without_the_newer_keys_gets_none_of_them():
    source = open_source(click_rows(1500))
    values = config_values(fit(source, load_config({"data": {"label": "clicked"}})).config)
    newer = [(values["features"]["timestamp"], key) for key in ("trend", "calendar")]
    newer += [(values["sequences"]["history"], "future"), *((values["train"], key) for key in ("calibrate", "monitor"))]
    for section, key in newer:
        del section[key]
    assert config_values(fit(source, load_config(values)).config) == values


def test_future_events_are_as_if_they_had_never_been_there():
    rows = click_rows(300)
    config = {"data": {"label": "clicked"}, "sequences": {"history": {"max_length": 3}}}
    config["transforms"] = {"again": {"type": "contains", "of": ["history_item_id", "item_id"]}}
    result = fit(open_source(rows), load_config(config))
    leaky = rows.to_pylist()
    for row in leaky[::2]:
        row["history_item_id"].insert(0, row["item_id"])
        row["history_time"].insert(0, row["timestamp"] + 1)
    clean = encoded(result, rows)
    dropped = encoded(result, pa.Table.from_pylist(leaky, rows.schema))
    assert dropped.counts["history_time"].future == 150 and "history_time" not in clean.counts
    assert np.array_equal(dropped.columns["dense"], clean.columns["dense"])
    for name, values in clean.sequences[0].arrays.items():
        assert np.array_equal(dropped.sequences[0].arrays[name], values)


@pytest.mark.parametrize(
    ("newest", "times", "kept"), [("first", [9, 5, 1], [[2], [], [1, 2]]), ("last", [1, 5, 9], [[1], [], [1, 2]])]
)
def test_ragged_lists_lose_the_events_at_their_newest_end(newest, times, kept):
    columns = {"now": pa.array([5, 5, None]), "at": pa.array([times] * 3), "item": pa.array([[1, 2], None, [1, 2]])}
    changed, dropped = without_future(columns, SequenceConfig(columns=["item"], times="at", newest=newest), "now")
    assert changed["item"].to_pylist() == kept and dropped == 2
