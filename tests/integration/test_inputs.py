"""Data as people have it trains as it was meant, and every record gets one score."""

import gzip
import struct

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.orc
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.batches.features.layout import layout_of
from jagline.batches.schema.contract import settled_contract
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.trainer import predict, train
from jagline.trainer.runs.inputs import job_config, open_rows

from support import click_rows
from support.forms import read_all, sample_table

KEYS = ["model.hidden=[16]", "train.tensorboard=false", "train.epochs=3", "train.optimizer.lr=0.01"]
LABELS = [0, 1] * 100


def encoder_for(data, *keys, label="y"):
    config, in_memory = job_config(None, ["data.valid_ratio=0", *keys], label, train=data)
    source = open_rows(in_memory.get("train", data), config)
    fitted = fit(source, config)
    contract = settled_contract(source, fitted.config, fitted.statistics)
    return Encoder(fitted.config.replace(data=fitted.config.data.replace(contract=contract)), fitted.statistics), source


def resolved(data, *keys, **options):
    return encoder_for(data, *keys, **options)[0].config


def lines(path, *rows):
    path.write_text("".join(row + "\n" for row in rows))
    return path


def test_anything_with_the_arrow_stream_interface(tmp_path):
    table = pa.table({"shop": ["a", "b"] * 100, "y": LABELS})
    forms = [pl.from_arrow(table), pl.from_arrow(table).lazy(), duckdb.from_arrow(table), table.to_reader()]
    for data in (*forms, duckdb.connect().register("t", table).execute("from t"), table.to_pylist()):
        assert read_all(open_source(data)).to_pydict() == table.to_pydict()
    metrics = train(None, KEYS, data=pl.from_arrow(table), valid=table.to_reader(), label="y", out=tmp_path / "run")
    assert metrics["valid"]["auc"] == 1
    assert len(predict(tmp_path / "run", duckdb.from_arrow(table))) == 200


def test_a_categorical_is_an_id(tmp_path):
    brands = [10 * (n * 7 % 60) for n in range(200)]
    days = [f"2024-01-{n % 9 + 1:02}" for n in range(200)]
    frame = pd.DataFrame({"brand": brands, "rate": np.array(brands) / 7, "day": days}, dtype="category").assign(
        y=LABELS
    )
    frame.to_parquet(tmp_path / "rows.parquet")
    polars = pl.DataFrame({"day": pl.Series(days, dtype=pl.Categorical), "y": LABELS})
    for data, count in ((frame, 3), (polars, 1), (tmp_path / "rows.parquet", 3)):
        assert [feature.type for feature in resolved(data).features.values()] == ["id"] * count


@pytest.mark.parametrize(
    ("name", "form", "kind", "keys"),
    [
        ("moment", "%Y-%m-%dT%H:00:00Z", str, []),
        ("hour", "%y%m%d%H", int, []),
        ("slot", "%y%m%d%H", float, ["features.slot.type=time"]),
        ("slot", "%y%m%d%H", str, ["features.slot.type=time"]),
        ("date", "%Y%m%d", int, []),
        ("ts", "%Y%m%d%H%M%S", int, []),
    ],
)
def test_times_in_strings_and_integers(name, form, kind, keys):
    times = pd.date_range("2025-03-11", periods=200, freq="D" if name == "date" else "h")
    encoder, source = encoder_for(pa.table({name: [kind(text) for text in times.strftime(form)], "y": LABELS}), *keys)
    assert encoder.config.features[name].type == "time"
    assert read_all(source)[name].to_pylist() == list(times)


def test_other_integers_and_strings_stay_as_they_are():
    table = pa.table({"day": [n % 7 for n in range(200)], "shop_id": [20240101 + n % 9 for n in range(200)]})
    table = table.append_column("pair", [["a|b", "c"] * 100]).append_column("y", [LABELS])
    assert read_all(encoder_for(table)[1]) == table


@pytest.mark.parametrize("mark", ["^", "\x02", "\x1d", " "])
@pytest.mark.parametrize("item", ["{}", "B00{}X"])
def test_histories_in_text_and_in_a_frame(tmp_path, mark, item):
    events = [[item.format(20 + (n + step) % 9) for step in range(1 + n % 6)] for n in range(200)]
    frame = pd.DataFrame({"clicked": map(mark.join, events), "y": LABELS})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for data in (tmp_path / "rows.csv", frame):
        encoder, source = encoder_for(data, *["features.clicked.multi=true"] * (data is frame and mark == " "))
        assert [list(map(str, row)) for row in read_all(source)["clicked"].to_pylist()] == events
        assert encoder.config.sequences or encoder.config.features["clicked"].multi


def test_recbole_headers(tmp_path):
    styles = ["jazz folk", "rock", "folk soul punk", "soul jazz"]
    rows = (f"{n % 13}\t{styles[n % 4]}\t{n % 5}\t{n % 3} 0.5\t{n % 2}" for n in range(200))
    path = lines(tmp_path / "a.inter", "user:token\tstyle:token_seq\tage:float\tmix:float_seq\tlabel:float", *rows)
    encoder, source = encoder_for(path, label="label")
    found = {
        name: (feature.type, bool(feature.multi or feature.as_id)) for name, feature in encoder.config.features.items()
    }
    assert found == {
        "user:token": ("id", False),
        "style:token_seq": ("id", True),
        "age:float": ("number", False),
        "mix:float_seq": ("vector", False),
    }
    assert read_all(source)["style:token_seq"][0].as_py() == ["jazz", "folk"]
    features = resolved(path, "data.ignore=[user, m*x]", "features.age.buckets=3", label="label").features
    assert (list(features), features["age:float"].buckets) == (["age:float", "style:token_seq"], 3)


def test_libsvm_and_libffm(tmp_path):
    def read(*rows):
        return read_all(open_source(lines(tmp_path / "rows.txt", *rows))).to_pydict()

    assert read("# made by hand", "+1 qid:3 1:0.5 3:2 # why", "-1 qid:4 2:1e-1") == {
        **{"label": [1, -1], "qid": [3, 4]},
        **{"feature_1": [0.5, 0], "feature_3": [2, 0], "feature_2": [0, 0.1]},
    }
    assert read("1 7:1 5000:0.5", "0") == {
        "label": [1, 0],
        "features.keys": [[7, 5000], None],
        "features.values": [[1, 0.5], None],
    }
    assert read("1 0:7:1 2:9:0.5 2:8:1", "0 0:3:1")["field_2.keys"] == [[9, 8], None]
    assert read("1 12:30", "0 09:15") == {"column_1": [1, 0], "column_2": ["12:30", "09:15"]}
    rows = [f"{n % 2} " + " ".join(f"{key}:1" for key in range(1 + n % 2, 4 + n % 3)) for n in range(200)]
    metrics = train(None, KEYS, data=lines(tmp_path / "a.svm", *rows), label="column_1", out=tmp_path / "run")
    assert metrics["valid"]["auc"] == 1
    whole = predict(tmp_path / "run", tmp_path / "a.svm")["score"].to_pylist()
    for row in (rows[3], rows[3][2:]):
        assert predict(tmp_path / "run", lines(tmp_path / "b.svm", row))["score"].to_pylist() == pytest.approx(
            whole[3:4]
        )


def test_orc_is_read_and_tfrecord_is_named(tmp_path):
    table = sample_table()
    (tmp_path / "day=1").mkdir()
    for number in (0, 1):
        part = table[150 * number :][:150]
        pyarrow.orc.write_table(part, tmp_path / "day=1" / f"00000{number}_0", compression="zlib", stripe_size=1000)
    assert read_all(open_source(tmp_path / "day=1")).to_pylist() == [row | {"day": 1} for row in table.to_pylist()]
    record = struct.pack("<Q", 4) + b"crc!" + b"\n\x02\n\x00" + b"crc!"
    for content in (record, gzip.compress(record)):
        (tmp_path / "examples").write_bytes(content)
        with pytest.raises(UserError, match="is a TFRecord file"):
            open_source(tmp_path / "examples")


@pytest.mark.parametrize("filler", [0, -1])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_goes_before_the_cut(filler, side):
    def padded(rows, value):
        fillers = ([value] * (8 - len(row)) for row in rows)
        return [row + pad if side == "right" else pad + row for row, pad in zip(rows, fillers, strict=True)]

    items = [[2 + (n + step) % 9 for step in range(n % 7)] for n in range(200)]
    plain = {"hist_item": items, "hist_kind": [[item % 3 for item in row] for row in items]}
    encoder, _ = encoder_for(
        pa.table({name: padded(rows, filler) for name, rows in plain.items()} | {"y": LABELS}),
        "sequences.hist.max_length=4",
    )
    assert encoder.config.features["hist_item"].padding_below == filler + 1
    found, expected = (
        encoder.encode({name: pa.array(edit(rows)) for name, rows in plain.items()}).sequences[0]
        for edit in (lambda rows: padded(rows, filler), list)
    )
    assert np.diff(found.offsets).tolist() == [min(len(row), 4) for row in items]
    np.testing.assert_array_equal(found.arrays["ids"], expected.arrays["ids"])


def test_padding_among_text_ids(tmp_path):
    rows = ("^".join([f"i{(n + step) % 7}" for step in range(1 + n % 3)] + ["0"] * (4 - n % 3)) for n in range(200))
    encoder, _ = encoder_for(
        lines(tmp_path / "a.csv", "hist,y", *(f"{row},{y}" for row, y in zip(rows, LABELS, strict=True)))
    )
    assert encoder.encode({"hist": pa.array([["i1", "i2", "0", "0"], ["0"]])}).sequences[0].offsets.tolist() == [
        0,
        2,
        2,
    ]


def test_an_id_of_zero_is_not_padding():
    sorted_sets = [[0, 1 + n % 5, 7][n % 2 :] for n in range(200)]
    anywhere = [[n % 3, n % 2, 4, n % 5] for n in range(200)]
    features = resolved(pa.table({"sets": sorted_sets, "hist": anywhere, "y": LABELS})).features
    assert [feature.padding_below for feature in features.values()] == [None, None]


@pytest.mark.parametrize(
    ("key", "changed"),
    [
        ("features.*.buckets=8", {"price", "visits"}),
        ("features.visits.buckets=8", {"visits"}),
        ("features.*.pooling=sum", {"tags"}),
        ("features.history_item_id.padding_below=1", {"history_item_id"}),
        ("features.history_item_id.type=id", set()),
        ("features.history_*.limit=99", {"history_item_id"}),
        ("sequences.history.newest=unknown", {"history"}),
        ("sequences.*.max_length=3", {"history"}),
        ("sequences.history.times=history_time", set()),
    ],
)
def test_one_key_changes_only_that_key(key, changed):
    table = click_rows(300).append_column("visits", [[n % 9 for n in range(300)]])
    before, after = (resolved(table, *keys, label="clicked") for keys in ([], [key]))
    settings = [config.features | config.sequences for config in (before, after)]
    assert list(settings[0]) == list(settings[1])
    name, value = key.rpartition(".")[2].split("=")
    for column in changed:
        assert str(getattr(settings[1][column], name)) == value
        settings[1][column] = settings[1][column].replace(**{name: getattr(settings[0][column], name)})
    assert settings[0] == settings[1]


def test_a_derived_name_gives_way_to_a_column():
    table = pa.table({"price": [n / 7 for n in range(200)], "price:bucket": ["low", "high"] * 100, "y": LABELS})
    encoder, _ = encoder_for(table)
    layout = layout_of(encoder.config, encoder.statistics.vocabulary_rows())
    assert {field.name: field.column for field in layout.one_hot} == {
        "price:bucket_": "price",
        "price:bucket": "price:bucket",
    }
    rows = encoder.encode({name: table[name].combine_chunks() for name in ("price", "price:bucket")}).columns["one_hot"]
    assert sorted(len(np.unique(column)) for column in rows.T) == [2, 4]


def test_one_score_per_record(tmp_path):
    rows = [f"{n % 9},{'uv'[n % 2]},{n % 2}" for n in range(200)]
    train(
        None,
        KEYS,
        data=lines(tmp_path / "a.csv", "visitor_id,city,y", "guest,u,1", *rows),
        label="y",
        out=tmp_path / "r",
    )
    for header, records in [
        ("visitor_id,city", ["1,u", ",", "2,v"]),
        ("visitor_id,city", [",", ","]),
        ("visitor_id\tcity", ["\t", "1", "\tv"]),
        ("visitor_id,city", ["guest,Rome", "1,u", "2,v", "3,u", "Total,v"]),
        ("city,visitor_id", ["u,1", "v,2", "Total,3"]),
        ("city,visitor_id", ["u,1", "v,2", "Total,"]),
        ("city,visitor_id", ["#1,1", "city,2"]),
        ("# a comment", ['{"city": "u", "visitor_id": 1}', "{}"]),
    ]:
        path = lines(tmp_path / "b.csv", header, *records, "", "  ")
        assert len(predict(tmp_path / "r", path)) == len(records), records
    assert len(predict(tmp_path / "r", tmp_path / "a.csv")) == 201


def test_warm_starts_take_any_case_and_name_what_changed(tmp_path):
    table = pa.table({"shop": ["a", "b"] * 100, "price": [n / 7 for n in range(200)], "y": LABELS})
    train(None, KEYS, data=table, label="y", out=tmp_path / "run")
    warm = [*KEYS, f"train.warm_start={tmp_path / 'run'}"]
    shouting = table.rename_columns(["SHOP", "Price", "Y"])
    assert train(None, warm, data=shouting, label="y", out=tmp_path / "next")["valid"]["auc"] == 1
    for keys, label, message in [
        (["features.PRICE.buckets=7"], "Y", "features.price.buckets is 7"),
        (["model.hidden=[8]"], "y", r"model.hidden was \[16\] and is now \[8\]"),
    ]:
        with pytest.raises(UserError, match=message):
            train(
                None,
                warm + keys,
                data=table.append_column("bought", table["y"]),
                label=label,
                out=tmp_path / message[:5],
            )
