"""An ID is one ID in either Unicode form, except to the models that learned the two apart."""

import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources.composing import composed
from jagline.configs.loading import load_config
from jagline.trainer import Predictor, export, predict, train

KEYS = ["model.hidden=[8]", "train.epochs=1", "train.tensorboard=false", "embedding.init_range=[-0.5,0.5]"]
KEYS += ["data.valid_ratio=0", "model.name=mlp"]
NAMES = ["café", "Åre", "서울", "plain"]


def rows(form):
    names = [unicodedata.normalize(form, name) for name in NAMES]
    return pa.table(
        {"shop": names, "tags": [[name, "x"][: 1 + n % 2] for n, name in enumerate(names)], "y": [0, 1] * 2}
    )


def scores(model, data):
    return predict(model, data)["score"].to_numpy()


def test_any_array_is_composed_as_python_does():
    texts = [None, "", "a", "e\u0301", "\u212b", "\u1112\u1161\u11ab", "東京", "q\u0307\u0323"]
    expected = [text and unicodedata.normalize("NFC", text) for text in texts]
    for kind in (pa.string(), pa.large_string()):
        assert composed(pa.array(texts, kind)[1:]).to_pylist() == expected[1:]
        assert composed(pa.array(texts, kind).dictionary_encode()).to_pylist() == expected
        assert composed(pa.array([None, texts], pa.list_(kind))).to_pylist() == [None, expected]
    assert composed(pa.array([b"e\xcc\x81", b"e\xcc\x81\xff", None])).to_pylist() == [
        b"\xc3\xa9",
        b"e\xcc\x81\xff",
        None,
    ]


def test_both_forms_score_alike_by_every_road(tmp_path):
    pq.write_table(pa.concat_tables([rows("NFD"), rows("NFC")] * 10), tmp_path / "train.parquet")
    pq.write_table(pa.table({"shop": rows("NFD")["shop"], "size": [1.5, 2.5, 4.5, 9.5]}), tmp_path / "shops.parquet")
    keys = [*KEYS, f"data.joins=[{{path: {tmp_path / 'shops.parquet'}, key: shop}}]"]
    metrics = train(None, keys, data=tmp_path / "train.parquet", label="y", out=tmp_path / "run")
    export(tmp_path / "run", tmp_path / "bundle")
    assert metrics["tables"]["shop"]["rows"] == len(NAMES) + 1
    expected = scores(tmp_path / "run", rows("NFC"))
    assert len(set(expected)) == len(NAMES)
    for form in ("NFC", "NFD"):
        table = rows(form)
        pq.write_table(table, tmp_path / "a.parquet")
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
        tags = ["|".join(tags) for tags in table["tags"].to_pylist()]
        pyarrow.csv.write_csv(table.set_column(1, "tags", [tags]), tmp_path / "a.csv")
        as_bytes = table.set_column(0, "shop", table["shop"].cast(pa.binary()))
        frames = [table, as_bytes, table.to_pylist(), table.to_pandas()]
        for data in [*frames, *(tmp_path / name for name in ("a.parquet", "a.jsonl", "a.csv"))]:
            for model in ("run", "bundle"):
                np.testing.assert_allclose(scores(tmp_path / model, data), expected, atol=1e-6)
        for data in frames:
            np.testing.assert_allclose(Predictor.load(tmp_path / "bundle").predict(data).ravel(), expected, atol=1e-6)
        assert predict(tmp_path / "run", table, keep=["shop"])["shop"] == table["shop"]


def test_a_contract_of_version_1_and_its_warm_starts_keep_the_forms_apart(tmp_path):
    both = pa.concat_tables([rows("NFD"), rows("NFC")] * 10)
    train(None, [*KEYS, "data.contract.version=1"], data=both, label="y", out=tmp_path / "old")
    train(None, [*KEYS, f"train.warm_start={tmp_path / 'old'}"], data=both, label="y", out=tmp_path / "warm")
    export(tmp_path / "old", tmp_path / "bundle")
    assert load_config(tmp_path / "warm" / "config.yaml").data.contract.version == 1
    for model in ("old", "warm", "bundle"):
        found = scores(tmp_path / model, both[:8].to_pylist())
        assert len(set(found)) == 7 and found == pytest.approx(scores(tmp_path / model, both[:8]), abs=1e-6)
