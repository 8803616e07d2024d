import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs.common.errors import UserError
from jagline.trainer import predict, train
from jagline.trainer.models.registry import RANKERS
from jagline.trainer.serving import Predictor, export

from support import SHARED, TESTS, click_rows, needs_shared
from support.serving import answer_scores, run_scores, serving, train_small

ROWS = click_rows(60, seed=1)
FIXTURE = TESTS / "fixtures" / "bundle_format_1"


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.reshape(found, np.shape(expected)), expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    pq.write_table(click_rows(256), folder / "private-clicks.parquet")
    train_small(folder / "run", data=folder / "private-clicks.parquet")
    return folder / "run"


@pytest.fixture(scope="module")
def bundle(run):
    assert not export(run, run.parent / "bundle")["made_up_rows"]
    return run.parent / "bundle"


def test_a_file_named_like_a_stream_still_checks_the_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(click_rows(256), "flights.parquet")
    train_small(tmp_path / "run", data="flights.parquet")
    assert not export("run", "bundle")["made_up_rows"]


@pytest.mark.parametrize("head", RANKERS)
def test_bundle_and_server_match_the_run(tmp_path, head):
    train_small(tmp_path / "run", f"model.name={head}", "model.batch_norm=true", "model.dropout=0.1")
    assert export(tmp_path / "run", tmp_path / "bundle")["made_up_rows"]
    expected = run_scores(tmp_path / "run", ROWS)
    rows = ROWS.to_pylist()
    assert expected.std(0).min() > 1e-4
    predictor = Predictor.load(tmp_path / "bundle")
    for data in (ROWS, ROWS.to_pandas(), rows):
        close(predictor.predict(data), expected)
    close([predictor.predict([row]) for row in rows[:12]], expected[:12])
    with serving(tmp_path / "bundle") as (client, _):
        close(answer_scores(client.post("/predict", json={"rows": rows})), expected)
        close(answer_scores(client.post("/predict", json={"rows": rows[:1]})), expected[:1])


def test_bundle_holds_only_safetensors_and_json_and_no_path(bundle):
    assert {file.suffix for file in bundle.iterdir()} == {".json", ".safetensors"}
    assert not any(b"private-clicks" in file.read_bytes() for file in bundle.iterdir())


def test_smaller_dtypes_stay_close_and_the_check_can_fail(run, tmp_path):
    expected = run_scores(run, ROWS)
    for dtype, tolerance in (("fp16", 1e-3), ("int8", 1e-2)):
        result = export(run, tmp_path / "bundle", dtype)  # the second replaces the first
        assert 0 < result["largest_gap"] < tolerance
        close(Predictor.load(tmp_path / "bundle").predict(ROWS), expected, tolerance)
    with pytest.raises(UserError, match="beyond the tolerance"):
        export(run, tmp_path / "strict", "int8", tolerance=1e-7)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    with pytest.raises(UserError, match="stays as it is"):
        export(run, run)


def test_damaged_and_newer_bundles_are_refused(bundle, tmp_path):
    for number, name in enumerate(("table-0.safetensors", "dense.safetensors", "bundle.json")):
        copy = shutil.copytree(bundle, tmp_path / str(number))
        content = bytearray((copy / name).read_bytes())
        content[-9] ^= 1
        (copy / name).write_bytes(content)
        with pytest.raises(UserError, match=f"damaged: {name}"):
            Predictor.load(copy)
    (copy / "bundle.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer jagline"):
        Predictor.load(copy)


def test_predict_file_keeps_order_and_locates_a_bad_row(bundle, run, tmp_path):
    pq.write_table(ROWS, tmp_path / "rows.parquet", row_group_size=25)
    predict(bundle, tmp_path / "rows.parquet", tmp_path / "scores.parquet", ["user_id"])
    scores = pq.read_table(tmp_path / "scores.parquet")
    assert scores["user_id"] == ROWS["user_id"]
    close(np.column_stack([scores["score_clicked"], scores["score_bought"]]), run_scores(run, ROWS))
    bad = ROWS.drop(["price"]).append_column("price", pa.array([0.0] * 30 + [np.inf] * 30))
    pq.write_table(bad, tmp_path / "bad.parquet", row_group_size=25)
    with pytest.raises(UserError, match=r"bad.parquet, column 'price', row 31"):
        predict(bundle, tmp_path / "bad.parquet")


def test_side_tables_travel_in_the_bundle(tmp_path):
    items = {
        "item_id": np.arange(22),
        "brand": [None if item == 3 else f"bränd {item % 4}" for item in range(22)],
        "fresh": [item % 3 == 0 for item in range(22)],
        "topics": [None if item == 5 else list(range(item % 3)) for item in range(22)],
    }
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    np.save(tmp_path / "taste.npy", np.random.default_rng(0).normal(size=(35, 4)).astype(np.float32))
    joins = [
        {"path": str(tmp_path / "items.parquet"), "key": "item_id"},
        {"path": str(tmp_path / "taste.npy"), "key": "user_id"},
        {"path": str(tmp_path / "items.parquet"), "key": "history_item_id", "side_key": "item_id"}
        | {"columns": ["brand"], "prefix": "seen_"},
    ]
    train_small(tmp_path / "run", f"data.joins={json.dumps(joins)}", "features.topics.type=id")
    export(tmp_path / "run", tmp_path / "bundle")
    expected = run_scores(tmp_path / "run", ROWS)
    (tmp_path / "items.parquet").unlink()
    (tmp_path / "taste.npy").unlink()
    predictor = Predictor.load(tmp_path / "bundle")
    assert {"brand", "topics", "taste", "seen_brand"} <= set(predictor.encoder.columns())
    close(predictor.predict(ROWS.to_pylist()), expected)
    empty = next(number for number, events in enumerate(ROWS["history_time"].to_pylist()) if not events)
    nulls = {"history_item_id": None, "history_time": None}
    close(predictor.predict([ROWS.to_pylist()[empty] | nulls]), expected[empty])
    with pytest.raises(UserError, match=r"items.parquet.*data.joins"):
        export(tmp_path / "run", tmp_path / "again")


def test_float32_columns_are_rounded_as_in_training(tmp_path):
    rate = np.random.default_rng(0).choice([0.1, 0.2, 0.3], 200)
    pq.write_table(pa.table({"rate": rate.astype(np.float32), "y": rate == 0.2}), tmp_path / "rows.parquet")
    config = {"features": {"rate": {"type": "number", "as_id": True, "buckets": 3}}, "train": {"epochs": 2}}
    train(config, out=tmp_path / "run", data=tmp_path / "rows.parquet", label="y")
    export(tmp_path / "run", tmp_path / "bundle")
    scores = Predictor.load(tmp_path / "bundle").predict([{"rate": value} for value in rate.tolist()])
    close(scores, run_scores(tmp_path / "run", tmp_path / "rows.parquet"), 1e-6)


def test_own_head_is_imported_only_when_allowed(tmp_path, monkeypatch):
    (tmp_path / "served_head.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, shapes, config):\n"
        "        super().__init__()\n"
        "        self.out = nn.Linear(shapes.dim, 1)\n"
        "    def forward(self, inputs):\n"
        "        return self.out(inputs.fields.sum(1))[:, 0]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    train_small(tmp_path / "run", "model.name=served_head:Net", label="clicked")
    export(tmp_path / "run", tmp_path / "bundle")
    del sys.modules["served_head"]
    with pytest.raises(UserError, match="--allow-custom-head"):
        Predictor.load(tmp_path / "bundle")
    assert "served_head" not in sys.modules
    scores = Predictor.load(tmp_path / "bundle", allow_custom_head=True).predict(ROWS)
    assert scores.shape == (len(ROWS),)
    close(scores, run_scores(tmp_path / "run", ROWS))


@pytest.mark.slow
def test_onnx_matches_the_run_at_any_batch_size_and_list_length(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export(run, tmp_path / "bundle", onnx=True)
    assert b".py" not in (tmp_path / "bundle" / "model.onnx").read_bytes()
    predictor = Predictor.load(tmp_path / "bundle")
    session = onnxruntime.InferenceSession(tmp_path / "bundle" / "model.onnx")
    rows = ROWS.to_pylist()
    rows[0] |= {"tags": [], "history_item_id": [], "history_time": [], "user_id": 999}
    rows[1] |= {"tags": ["t1"] * 3, "city": None}
    expected = run_scores(run, pa.Table.from_pylist(rows, ROWS.schema))
    for part in (slice(0, 1), slice(1, 2), slice(0, 60)):
        close(session.run(["scores"], predictor.onnx_inputs(rows[part]))[0], expected[part])


def test_format_1_still_opens():
    stored = json.loads((FIXTURE / "expected.json").read_text())
    close(Predictor.load(FIXTURE).predict(stored["rows"]), stored["scores"])


@needs_shared
@pytest.mark.slow
def test_int8_keeps_the_auc_on_adult(tmp_path):
    from sklearn.metrics import roc_auc_score

    adult = SHARED / "adult"
    train(None, ["train.epochs=1"], out=tmp_path / "run", data=adult / "train.parquet", label="label")
    export(tmp_path / "run", tmp_path / "bundle", "int8")
    rows = pq.read_table(adult / "test.parquet")
    full = roc_auc_score(rows["label"], run_scores(tmp_path / "run", rows)[:, 0])
    assert full > 0.89
    assert full - roc_auc_score(rows["label"], Predictor.load(tmp_path / "bundle").predict(rows)) < 0.001
