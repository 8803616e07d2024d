"""Whole jobs through the Python API, in this process."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

from jagline.configs import UserError, load_config
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import evaluate, predict, train
from jagline.trainer.runs.folder import RunFolder

from support import SHARED, click_rows, needs_shared

TRAIN = click_rows(1500)
TEST = click_rows(400, seed=1)
QUICK = ["model.hidden=[16]", "train.batch_size=128", "train.epochs=2", "train.tensorboard=false"]


def run(out, *keys, data=None, label="clicked", **inputs):
    return train(
        None,
        [*QUICK, *keys],
        data=TRAIN.drop_columns("bought") if data is None else data,
        label=label,
        out=out,
        **inputs,
    )


def scores(out, data=TEST):
    return predict(out, data)["score"].to_numpy()


def stored(out):
    return StoredTables(RunFolder(out).latest().rank_folders)


@pytest.mark.slow
def test_the_resolved_config_repeats_the_run(tmp_path):
    pq.write_table(TRAIN.drop_columns("bought"), tmp_path / "train.parquet")
    first = run(tmp_path / "a", "model.dropout=0.2", "train.tensorboard=true", data=tmp_path / "train.parquet")
    again = train(tmp_path / "a" / "config.yaml", out=tmp_path / "b")
    assert (scores(tmp_path / "a") == scores(tmp_path / "b")).all() and again["valid"] == first["valid"]
    assert (tmp_path / "a" / "config.yaml").read_text() == (tmp_path / "b" / "config.yaml").read_text()
    assert json.loads((tmp_path / "a" / "metrics.json").read_text()) == first
    assert first["train"] | {"steps": 22, "rows": 2700, "resumed_from_step": 0} == first["train"]
    run(tmp_path / "c", "model.dropout=0.2", "train.seed=1", data=tmp_path / "train.parquet")
    assert (scores(tmp_path / "a") != scores(tmp_path / "c")).all()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "a" / "tensorboard")).Reload()
    assert max(event.value for event in events.Scalars("valid/auc")) == pytest.approx(first["valid"]["auc"])
    assert len(events.Scalars("train/loss")) == 22


@pytest.mark.slow
def test_a_data_frame_trains_like_the_table(tmp_path):
    run(tmp_path / "table")
    run(tmp_path / "frame", data=TRAIN.drop_columns("bought").to_pandas())
    np.testing.assert_allclose(scores(tmp_path / "frame", TEST.to_pandas()), scores(tmp_path / "table"), atol=1e-6)


@pytest.mark.slow
def test_early_stopping_keeps_the_best_model(tmp_path):
    metrics = run(
        tmp_path,
        "train.epochs=60",
        "train.patience=3",
        "train.optimizer.lr=0.05",
        "checkpoint.keep=1",
        valid=TEST,
        test=TEST,
    )
    history = [
        (entry["valid"]["auc"], entry["step"])
        for entry in RunFolder(tmp_path).latest().progress.history
        if "valid" in entry
    ]
    assert max(history) == history[-4] == (metrics["valid"]["auc"], metrics["train"]["best_step"]) and len(history) < 60
    assert metrics["test"] == metrics["valid"] == evaluate(tmp_path, TEST)
    assert metrics["test"]["auc"] == pytest.approx(roc_auc_score(TEST["clicked"], scores(tmp_path)), abs=1e-12)
    assert len(RunFolder(tmp_path).checkpoints()) == 2


def test_a_plateau_lowers_the_rates_and_validation_can_come_within_an_epoch(tmp_path):
    run(
        tmp_path,
        "train={epochs: 1, batch_size: 128, eval_every_steps: 4, decay: plateau, decay_to: 0.5, patience: "
        "null, optimizer: {lr: 0}}",
        "embedding.optimizer.lr=0",
    )
    progress = RunFolder(tmp_path).latest().progress
    assert [entry["step"] for entry in progress.history if "valid" in entry] == [4, 8, 11]
    assert progress.plateau_rate == 0.25


@pytest.mark.slow
def test_a_null_label_leaves_the_row_out_of_that_task_only(tmp_path):
    def with_nulls(table):
        return table.set_column(
            table.schema.get_field_index("bought"),
            "bought",
            pa.array(table["bought"].to_numpy(), mask=table["clicked"].to_numpy() == 0),
        )

    metrics = run(
        tmp_path,
        "train.epochs=6",
        "train.optimizer.lr=0.01",
        data=with_nulls(TRAIN),
        test=with_nulls(TEST),
        label=["clicked", "bought"],
    )
    tasks = metrics["test"]["tasks"]
    clicked = TEST["clicked"].to_numpy() == 1
    assert (tasks["clicked"]["rows"], tasks["bought"]["rows"], metrics["test"]["auc"]) == (
        400,
        clicked.sum(),
        tasks["clicked"]["auc"],
    )
    found = predict(tmp_path, TEST)
    assert found.column_names == ["score_clicked", "score_bought"]
    run(tmp_path / "zeros", "train.epochs=6", "train.optimizer.lr=0.01", data=TRAIN, label=["clicked", "bought"])
    as_negatives = predict(tmp_path / "zeros", TEST)["score_bought"].to_numpy()[~clicked].mean()
    assert found["score_bought"].to_numpy()[~clicked].mean() > 2 * as_negatives, "null labels count as negatives"


def test_focal_loss_and_task_weights_follow_their_formulas():
    from jagline.batches.features.layout import layout_of
    from jagline.trainer.network.loss import Loss
    from jagline.trainer.tasks.registry import Tasks

    config = load_config(
        {"tasks": {"a": {}, "b": {"weight": 3}}, "train": {"loss": "focal", "focal_alpha": 0.2, "focal_gamma": 1.5}}
    )
    logits = [[0.3, -2.0], [1.0, 4.0]]
    labels = [[1.0, 0.0], [math.nan, 1.0]]
    weights = [2.0, 0.5]
    expected = 0
    for row, weight in enumerate(weights):
        for task, task_weight in enumerate([1, 3]):
            if not math.isnan(label := labels[row][task]):
                right = 1 / (1 + math.exp(logits[row][task] * (1 - 2 * label)))
                expected -= weight * task_weight * (0.2 if label else 0.8) * (1 - right) ** 1.5 * math.log(right)
    assert Loss(Tasks(config), layout_of(config, {}))(
        *map(torch.tensor, (logits, labels, weights)), None, 1.0
    ).item() == pytest.approx(expected)


def test_chosen_tables_start_each_epoch_afresh(tmp_path):
    keys = ["embedding.reinitialize_above=40", "data.valid_ratio=0", "data.shuffle=false", "train.optimizer.lr=0"]
    run(tmp_path / "one", *keys, "train.max_steps=1")
    run(tmp_path / "later", *keys, "train.max_steps=13")

    def touched(out, table):
        (shard,) = stored(out).shards(table)
        return (shard.tensors["squares"].sum(1) > 0).tolist(), shard.tensors["weight"][shard.tensors["recency"] == 0]

    assert touched(tmp_path / "later", "user_id")[0] == touched(tmp_path / "one", "user_id")[0] and not all(
        touched(tmp_path / "one", "user_id")[0][1:]
    )
    assert torch.equal(touched(tmp_path / "later", "user_id")[1], touched(tmp_path / "one", "user_id")[1])
    assert (
        next(stored(tmp_path / "later").shards("city")).tensors["squares"].sum()
        > 5 * next(stored(tmp_path / "one").shards("city")).tensors["squares"].sum()
    )


@pytest.mark.slow
def test_per_table_optimizers_and_frozen_tables(tmp_path):
    tables = (
        "embedding.tables={city: {optimizer: {lr: 0}}, tags: {optimizer: {name: adam}}, user_id: {optimizer: "
        "{name: rowwise_adagrad}}}"
    )
    run(tmp_path / "a", tables, "train.max_steps=1")
    run(tmp_path / "b", tables)
    assert torch.equal(stored(tmp_path / "a").weights("city")[0], stored(tmp_path / "b").weights("city")[0])
    states = {
        name: set(next(stored(tmp_path / "b").shards(name)).tensors) - {"weight", "recency"}
        for name in ("tags", "user_id", "item_id")
    }
    assert states == {"tags": {"mean", "variance"}, "user_id": {"row_squares"}, "item_id": {"squares"}}


@pytest.mark.parametrize("columns", [["profile"], ["user_id"], ["history_item_id"], ["tags"]])
def test_one_kind_of_feature_is_enough(tmp_path, columns):
    assert 0 < run(tmp_path, data=TRAIN.select([*columns, "clicked"]))["valid"]["logloss"] < 1
    assert np.isfinite(scores(tmp_path, pa.table({column: pa.nulls(2) for column in columns}))).all()


@pytest.mark.slow
def test_mixed_precision_and_a_profiler_trace(tmp_path):
    plain = run(tmp_path / "a")
    mixed = run(tmp_path / "b", "train.precision=bf16", "train.trace_steps=2")
    assert 0 < abs(plain["valid"]["logloss"] - mixed["valid"]["logloss"]) < 0.01
    events = json.loads((tmp_path / "b" / "trace" / "rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("## backward") for event in events) == 2


def test_a_nan_loss_stops_the_job_before_it_reaches_a_table(tmp_path):
    with pytest.raises(UserError, match="nan at step 4"):
        run(tmp_path, "model.name=support.heads:Diverging", "checkpoint.every_steps=1")
    assert RunFolder(tmp_path).latest().progress.step == 3
    assert stored(tmp_path).weights("user_id")[0].isfinite().all()


@pytest.mark.parametrize(
    ("keys", "inputs", "message"),
    [
        (["model.name=support.heads:WrongShape"], {}, r"logits of shape \[128, 1\], not \[128, 3\]"),
        (["embedding={encoding: hash, size: 2000000000, dim: 512}"], {}, "The tables need .* GB.*embedding.size"),
        ([], {"test": TEST.drop_columns("city")}, "no column 'city'"),
        ([], {"valid": TEST.slice(0, 0)}, r"data.valid\) has no rows"),
        ([], {"data": TRAIN.slice(0, 0)}, "no rows"),
        ([], {"data": "absent.parquet"}, "absent.parquet"),
        (["data.weight=price"], {}, "column 'price', row .*sample weight"),
        (["train.device=cuda"] if not torch.cuda.is_available() else None, {}, "needs a GPU"),
    ],
)
def test_bad_input_is_named_and_does_not_block_the_corrected_job(tmp_path, keys, inputs, message):
    if keys is None:
        pytest.skip("this machine has a GPU")
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", *keys, **inputs)
    assert run(tmp_path / "run", "train.max_steps=1")["train"]["resumed_from_step"] == 0


def test_nothing_of_the_users_is_overwritten(tmp_path):
    pq.write_table(TEST, tmp_path / "mine.parquet")
    with pytest.raises(UserError, match="is not a jagline run"):
        run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.parquet"]
    run(tmp_path / "run", "train.max_steps=1")
    with pytest.raises(UserError, match="one of the input files"):
        predict(tmp_path / "run", tmp_path / "mine.parquet", tmp_path / "mine.parquet")
    predict(tmp_path / "run", TEST, scores := tmp_path / "scores.parquet")
    with pytest.raises(UserError, match="column 'price', row 1"):
        predict(tmp_path / "run", TEST.drop_columns("price").append_column("price", [["dear"] * 400]), scores)
    assert pq.read_table(tmp_path / "mine.parquet") == TEST and pq.read_table(scores).num_rows == 400
    assert len(list(tmp_path.iterdir())) == 3


def test_an_unpipelined_module_is_caught(tmp_path, monkeypatch):
    from jagline.embeddings.tables import Tables

    def forward(self, batch):
        return [lookup(getattr(batch, name).to("cpu")) for name, lookup in self.lookups.items()]

    monkeypatch.setattr(Tables, "forward", forward)
    with pytest.raises(RuntimeError, match="is not pipelined"):
        run(tmp_path)


@pytest.mark.slow
def test_joined_side_tables_train_like_the_joined_file(tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(25, 4)).astype(np.float32)
    users = {user: f"tier {user % 3}" for user in range(5, 40)}
    np.save(tmp_path / "look.npy", vectors)
    pq.write_table(pa.table({"user_id": list(users), "tier": list(users.values())}), tmp_path / "users.parquet")

    def joined(table):
        table = table.append_column("tier", pa.array([users.get(user) for user in table["user_id"].to_pylist()]))
        return table.append_column("look", pa.array(list(vectors[table["item_id"].to_numpy()])))

    run(tmp_path / "before", data=joined(TRAIN.drop_columns("bought")))
    joins = (
        f"data.joins=[{{path: {tmp_path}/users.parquet, key: user_id}}, {{path: {tmp_path}/look.npy, key: item_id}}]"
    )
    run(tmp_path / "during", joins)
    assert (scores(tmp_path / "during") == scores(tmp_path / "before", joined(TEST))).all()
    assert {"tier", "look"} <= RunFolder(tmp_path / "during").latest().config.features.keys()


def test_a_warm_start_keeps_learned_rows_and_grows_vocabularies(tmp_path):
    today = TRAIN.drop_columns("bought").set_column(0, "user_id", pa.array(TRAIN["user_id"].to_numpy() + 30))
    run(tmp_path / "old", "embedding.dim=8", "embedding.tables.city.encoding=dynamic", "data.valid_ratio=0")
    warm = f"train.warm_start={tmp_path / 'old'}"
    train(
        None,
        [warm, "train.epochs=1", "train.optimizer.lr=0", "embedding.optimizer.lr=0"],
        data=today,
        out=tmp_path / "new",
    )
    assert (scores(tmp_path / "new") == scores(tmp_path / "old")).all()
    assert [len(stored(tmp_path / name).weights("user_id")[0]) for name in ("old", "new")] == [41, 71]
    with pytest.raises(UserError, match=r"embedding\.dim is 4, but 8"):
        train(None, [warm, "embedding.dim=4"], data=today, out=tmp_path / "other")


@needs_shared
@pytest.mark.slow
def test_adult_as_published_trains_like_its_parquet_copy(tmp_path):
    adult = SHARED / "adult"
    keys = ["train.max_steps=20", "train.tensorboard=false"]
    clean = train(
        None, keys, data=adult / "train.parquet", test=adult / "test.parquet", label="label", out=tmp_path / "a"
    )
    keys.append(f"data.text.columns={pq.read_schema(adult / 'train.parquet').names}")
    raw = train(
        None, keys, data=adult / "adult.data.gz", test=adult / "adult.test.gz", label="label", out=tmp_path / "b"
    )
    assert raw["test"] == clean["test"]


def test_a_key_that_the_head_ignores_gets_a_warning(tmp_path, capsys):
    run(tmp_path, "model.name=dcnv2", "model.cross_layers=1", "model.experts=2", "train.max_steps=1")
    assert "Warning: The head dcnv2 does not use model.experts on this data." in capsys.readouterr().err
