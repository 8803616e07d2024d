"""What a run chooses with no config."""

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.batches.schema.counter import KeyCounter
from jagline.batches.schema.explain import commented_config, summary
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import UserError, load_config

from support import click_rows

ROWS = 2000
RNG = np.random.default_rng(0)


def fitted(columns, *keys, label=None):
    table = pa.table({**columns, "y": np.arange(ROWS) % 3 // 2 if label is None else label})
    return fit(open_source(table), load_config(None, ["data.label=y", "data.valid_ratio=0", *keys]))


def lists(values, lengths):
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)].astype(np.int32), values)


def test_roles_and_reasons():
    lengths = RNG.integers(0, 5, ROWS)
    result = fitted(
        {
            "shop_id": RNG.integers(0, 50, ROWS),
            "huge": RNG.integers(2**63, 2**63 + 9, ROWS, np.uint64),
            "flag": RNG.random(ROWS) < 0.5,
            "count": RNG.integers(0, 20, ROWS).astype(float),
            "amount": RNG.integers(0, 10**9, ROWS),
            "spend": pa.array(np.exp(3 * RNG.normal(size=ROWS)), mask=RNG.random(ROWS) < 0.1),
            "created_at": RNG.integers(16 * 10**11, 17 * 10**11, ROWS),
            "vector": lists(RNG.normal(size=3 * ROWS), [3] * ROWS),
            "tags": lists(RNG.integers(0, 9, lengths.sum()), lengths),
            "tag_weights": lists(RNG.random(lengths.sum()), lengths),
            "same": ["x"] * ROWS,
            "nothing": np.full(ROWS, np.nan),
            "request": [f"r{row}" for row in range(ROWS)],
            "index": np.arange(ROWS),
        }
    )
    features = result.config.features
    assert {name: feature.type for name, feature in features.items()} == {
        **dict.fromkeys(["shop_id", "huge", "flag", "tags"], "id"),
        **dict.fromkeys(["count", "amount", "spend"], "number"),
        "created_at": "time",
        "vector": "vector",
    }
    assert (features["count"].as_id, features["amount"].as_id, features["tags"].weights) == (True, False, "tag_weights")
    assert (features["spend"].scale, features["spend"].flag_missing, features["amount"].scale) == (
        "log",
        True,
        "standard",
    )
    assert result.dropped == {
        "same": "constant",
        "nothing": "always missing",
        "request": "unique per row",
        "index": "unique per row",
    }
    assert "Dropped same: constant" in summary(result)


def test_parallel_lists_become_a_sequence_that_shares_the_candidates_table():
    config = fit(open_source(click_rows(ROWS)), load_config(None, ["data.label=clicked"])).config
    (sequence,) = config.sequences.values()
    assert (sequence.columns, sequence.times, sequence.newest) == (["history_item_id"], "history_time", "first")
    assert (config.features["history_item_id"].table, config.data.time, config.data.group) == (
        "item_id",
        "timestamp",
        "user_id",
    )
    lengths = RNG.integers(0, 400, ROWS)
    columns = {name: lists(RNG.integers(0, 9, lengths.sum()), lengths) for name in ("a", "b")}
    (sequence,) = fitted(
        columns | {"c": lists(RNG.integers(0, 9, lengths.sum()), lengths[::-1])}
    ).config.sequences.values()
    assert (sequence.columns, sequence.newest, sequence.max_length) == (["a", "b"], "unknown", 256)


def test_vocabularies_come_from_training_rows_and_have_a_trained_unseen_row():
    ids = np.r_[np.arange(ROWS - 100) % 10, 100 + np.arange(100)]
    result = fitted({"rare_id": ids, "common_id": ids % 10})
    assert result.statistics.vocabulary_rows() == {"rare_id": 11, "common_id": 11}
    encoder = Encoder(result.config, result.statistics)
    columns = {"rare_id": pa.array(ids), "common_id": pa.array(ids % 10)}
    common, rare = (encoder.encode(columns, training=True).columns["one_hot"] == 0).sum(0)
    assert 0 < common < 30 and rare == 100
    assert (encoder.encode(columns).columns["one_hot"] == 0).sum(0).tolist() == [0, 100]
    held_out = fitted({"a_id": np.arange(ROWS) // 100}, "data.valid_ratio=0.5", "data.split=tail")
    assert held_out.statistics.vocabulary_rows() == {"a_id": 11}


def test_counting_is_bounded_and_keeps_the_frequent_keys():
    counter = KeyCounter(capacity=1000)
    for chunk in np.array_split(np.arange(1_000_000, dtype=np.uint64), 20):
        counter.add(np.r_[chunk + np.uint64(10), np.arange(10, dtype=np.uint64).repeat(50)])
    keys, counts = counter.counts()
    assert not counter.exact and len(keys) <= 1000 and counts[:10].tolist() == [1000] * 10
    assert counter.distinct == pytest.approx(1_000_000, rel=0.05)


def test_ids_that_a_partial_profile_cannot_list_are_hashed():
    columns = {"open_id": RNG.integers(0, 700, ROWS), "closed_id": RNG.integers(0, 5, ROWS)}
    result = fitted(columns, "data.profile_rows=500")
    assert [result.config.embedding.table(name).encoding for name in columns] == ["hash", "vocabulary"]
    assert any("of 2,000 training rows" in note for note in result.notes)


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        (0, 1),
        (-1, 1),
        (False, True),
        (0.0, 1.0),
        ("0", "1"),
        ("no", "Yes"),
        ("not clicked", "clicked"),
        ("FALSE", "TRUE"),
    ],
)
def test_labels_as_people_have_them(negative, positive):
    labels = [negative, positive, positive, None] * (ROWS // 4)
    result = fitted({"a_id": np.arange(ROWS) % 7}, label=labels)
    block = Encoder(result.config, result.statistics).encode(
        {"a_id": pa.array([1] * 4), "y": pa.array(labels[:4])}, labelled=True
    )
    np.testing.assert_array_equal(block.columns["labels"][:, 0], [0, 1, 1, np.nan])
    assert "is positive (66.7% of rows); 500 rows without a label" in result.notes[0]


def test_of_two_other_strings_the_rarer_is_positive():
    assert (
        fitted({"a_id": np.arange(ROWS) % 7}, label=["<=50K", "<=50K.", " >50K", "<=50K"] * 500)
        .config.tasks["y"]
        .positive
        == ">50K"
    )


@pytest.mark.parametrize(
    ("keys", "label", "message"),
    [
        ([], [0, 1, 2, 3] * 500, "not binary.*tasks.y.positive"),
        ([], [1, 2] * 1000, "not binary"),
        ([], [1] * ROWS, "only one class"),
        (["tasks.y.positive=7"], None, "only one class: 7 is positive"),
        (["data.label=why"], None, "no column 'why'"),
        (["data.ignore=[nmae]"], None, "no column 'nmae'. Did you mean 'name'"),
        (["data.ignore=[name]"], None, "no column to learn from"),
        (["features.y.type=id"], None, "is a label"),
        (["features.Z*.type=id"], None, r"matches 'Z\*'"),
        (["features.name.type=number"], None, "column 'name', row 1: 'a' is not a number"),
        (["features.name.type=vector"], None, "holds string, so its type cannot be vector"),
        (["features.name={type: id, buckets: 3}"], None, "buckets does not apply"),
        (["sequences.s.columns=name"], None, "not lists"),
        (["embedding.tables.nam.dim=4"], None, "no table 'nam'"),
        (["embedding.sharding=column_wise", "embedding.optimizer.name=rowwise_adagrad"], None, "column_wise"),
        (["embedding={l2: 1, l2_scope: table, sharding: row_wise}"], None, "data_parallel"),
        (["data.split=time", "data.valid_ratio=0.1"], None, "data.time"),
    ],
)
def test_mistakes_are_named(keys, label, message):
    with pytest.raises(UserError, match=message):
        fitted({"name": ["a", "b"] * 1000}, *keys, label=label)


def test_forty_columns_by_pattern():
    columns = {f"{kind}{n}": RNG.integers(0, 30, ROWS) for kind in "IC" for n in range(1, 21)}
    config = fitted(
        columns, "features.I*.type=number", "features.C*.type=id", "features.C2.table=C1", "data.ignore=I1?"
    ).config
    assert [name for name, feature in config.features.items() if feature.type == "number"] == [
        f"I{n}" for n in [*range(1, 10), 20]
    ]
    assert len(config.embedding.tables) == 19


def test_the_printed_config_resolves_to_itself(tmp_path):
    source = open_source(click_rows(ROWS).rename_columns({"city": "a: #b\n[c]"}))
    first = fit(source, load_config(None, ["data.label=[clicked, bought]"]))
    (tmp_path / "init.yaml").write_text(commented_config(first))
    again = fit(source, load_config(tmp_path / "init.yaml"))
    assert again.config == first.config and again.statistics.to_bytes() == first.statistics.to_bytes()


def test_rows_sorted_by_label_get_a_window_that_holds_them_all(monkeypatch):
    monkeypatch.setattr("jagline.batches.schema.defaults.window_rows", lambda _: 1024)
    columns = {"a_id": np.arange(ROWS) % 7}
    assert fitted(columns).config.data.window_rows == 1024
    assert fitted(columns, label=np.arange(ROWS) // 1000).config.data.window_rows == ROWS
    assert "sorted by y" in fitted(columns, "data.window_rows=100", label=np.arange(ROWS) // 1000).notes[-1]
    monkeypatch.setattr("jagline.batches.schema.fit._LARGEST_WINDOW_BYTES", 1000)
    with pytest.raises(UserError, match="sorted by y, and are too many to shuffle"):
        fitted(columns, label=np.arange(ROWS) // 1000)


def test_a_listwise_batch_holds_the_longest_request():
    columns = {"a_id": np.arange(ROWS) % 7, "request": np.arange(ROWS) // 300}
    assert fitted(columns, "data.request=request", "train.loss=softmax").config.train.batch_size == 512
