"""The search on small data: when it runs, what it keeps, and that its run repeats and resumes."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.configs import load_config
from jagline.configs.common.errors import UserError
from jagline.trainer import Callback, TrainingState, predict, train
from jagline.trainer.engine import Engine
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.state import Progress
from jagline.trainer.training import search
from jagline.trainer.training.early_stopping import StopIfBehind

from support import jagline


def shops(rows, seed=0):
    """The label follows from a pair of IDs, and from neither alone."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(0, 50, rows)
    kind = rng.integers(0, 4, rows)
    logits = 3 * np.random.default_rng(99).normal(size=(50, 4))[shop, kind]
    return pa.table({"shop_id": shop, "kind_id": kind, "y": logits + rng.logistic(size=rows) > 0})


class Crash(Callback):
    def after_validation(self, state, metrics, best):
        if state.progress.epoch == 1:
            raise RuntimeError("crash")


def search_few_rows(monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_VALIDATION_ROWS", 100)
    monkeypatch.setattr("jagline.batches.schema.presets._DECAYED_STEPS_PER_EPOCH", 8)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A search on few rows, with what it trained and encoded. Its first attempt dies while it moves the winner."""
    folder = tmp_path_factory.mktemp("search")
    pq.write_table(shops(1200), folder / "rows.parquet")
    job = {"data": folder / "rows.parquet", "label": "y", "test": shops(100, 1)}
    work = Counter()
    train_step = Engine.train_step
    encode = Encoder.encode

    def counted_step(*arguments):
        batch = train_step(*arguments)
        work["steps"] += batch is not None
        return batch

    def counted_encode(encoder, columns, row_ids=None, labelled=False, training=False):
        work["encoded"] += len(row_ids) if training else 0
        return encode(encoder, columns, row_ids, labelled, training)

    with pytest.MonkeyPatch.context() as patch:
        search_few_rows(patch)
        patch.setattr(Engine, "train_step", counted_step)
        patch.setattr(Encoder, "encode", counted_encode)
        with patch.context() as dying, pytest.raises(ZeroDivisionError):
            dying.setattr(search, "move", lambda *_, **__: 1 / 0)
            train(**job, out=folder / "run")
        shutil.copytree(folder / "run", folder / "unmoved")
        metrics = train(**job, out=folder / "run")
    record = json.loads((folder / "run" / "search.json").read_text())
    return SimpleNamespace(folder=folder, job=job, work=work, metrics=metrics, record=record)


@pytest.mark.slow
def test_the_winner_is_trained_once_and_poor_candidates_stop_early(searched):
    record = searched.record
    losses = {name: metrics["logloss"] for name, metrics in record["candidates"].items()}
    assert list(losses) == ["rates", "damped", "eager", "decayed"] and record["chosen"] == min(losses, key=losses.get)
    assert searched.work["steps"] == sum(record["steps"].values())
    assert searched.metrics["train"]["steps"] == record["steps"][record["chosen"]]
    assert searched.metrics["train"]["resumed_from_step"] == 0
    assert searched.metrics["valid"] == record["candidates"][record["chosen"]]
    assert record["steps"]["decayed"] < 8 * 8  # it has no patience, and at least 8 steps in each of its 8 epochs
    assert searched.work["encoded"] == 3 * 1200  # damped and eager share their rows
    run = RunFolder(searched.folder / "run")
    assert audit(run)["ok"] and list((run.path / "tensorboard").iterdir()) and not (run.path / ".candidates").exists()


@pytest.mark.slow
def test_the_winners_config_repeats_its_run(searched, tmp_path):
    repeated = train(searched.folder / "run" / "config.yaml", test=searched.job["test"], out=tmp_path)
    assert not (tmp_path / "search.json").exists()
    assert all(repeated[key] == searched.metrics[key] for key in ("valid", "test"))
    assert repeated["train"]["steps"] == searched.metrics["train"]["steps"]


@pytest.mark.slow
def test_callbacks_see_the_winners_steps_and_its_run_resumes(searched, monkeypatch, capsys):
    search_few_rows(monkeypatch)
    job = searched.job | {"out": searched.folder / "unmoved"}
    with pytest.raises(RuntimeError, match="crash"):
        train(**job, callbacks=[Crash()])
    assert f"Chose `{searched.record['chosen']}` by log loss" in capsys.readouterr().err
    resumed = train(**job)
    assert resumed["train"]["resumed_from_step"] and "Candidate" not in capsys.readouterr().err
    assert all(resumed[key] == searched.metrics[key] for key in ("valid", "test"))


@pytest.mark.parametrize(
    ("losses", "stops"),
    [
        ([0.9], False),  # it has no pace yet
        ([0.9, 0.89], True),
        ([0.9, 0.8], False),  # six more such gains would reach 0.2
        ([0.9, 0.7, 0.75], False),  # one bad validation does not undo its pace
        ([0.9, 0.7, 0.75, 0.71], True),
        ([0.4, 0.6, 0.7], False),  # it leads
        ([1.5 - epoch / 10 for epoch in range(9)], True),  # one epoch is left, and it needs two
    ],
)
def test_a_candidate_stops_when_its_pace_cannot_reach_the_leader(losses, stops):
    config = load_config(None, ["train.epochs=10"])
    history = [{"step": 10 * (epoch + 1), "valid": {"loss": loss}} for epoch, loss in enumerate(losses)]
    progress = Progress(step=10 * len(losses), history=history)
    race = StopIfBehind(-0.5, lambda metrics: -metrics["loss"])
    race.after_validation(TrainingState(config, None, progress, None, 10), history[-1]["valid"], False)
    assert bool(progress.finished(config.train)) == stops


@pytest.mark.slow
def test_the_users_keys_win_and_two_ranks_choose_alike(tmp_path):
    pq.write_table(shops(1000), path := tmp_path / "rows.parquet")
    keys = ["train.search=true", "train.epochs=2", "train.batch_size=100", "model.name=gated", "embedding.dim=4"]
    keys += ["embedding.optimizer.name=adagrad", "train.optimizer.lr=0.003", "train.patience=2"]
    train(None, keys, data=path, label="y", out=tmp_path / "one")
    jagline("train", *keys, "--data", path, "--label", "y", "--out", tmp_path / "two", "--nproc", 2)
    one, two = (json.loads((tmp_path / run / "search.json").read_text()) for run in ("one", "two"))
    assert one["chosen"] == two["chosen"] == "rates"
    assert two["candidates"]["rates"] == pytest.approx(one["candidates"]["rates"], abs=1e-4)
    np.testing.assert_allclose(*(predict(tmp_path / run, path)["score"] for run in ("one", "two")), atol=1e-3)
    config = load_config(tmp_path / "two" / "config.yaml")
    assert (config.train.epochs, config.train.patience, config.embedding.dim) == (2, 2, 4) and config.transforms


@pytest.mark.parametrize(
    ("keys", "validation_rows", "searches"),
    [
        ([], 1000, True),
        (["train.seed=3", "features.kind_id.type=id"], 1000, True),
        ([], 999, False),
        (["train.search=false"], 1000, False),
        (["model.name=gated"], 1000, False),
        (["train.epochs=3"], 1000, False),
        (["embedding.tables.shop_id.optimizer.lr=0.5"], 1000, False),
    ],
)
def test_when_there_is_a_search(keys, validation_rows, searches, tmp_path, monkeypatch):
    monkeypatch.setattr("jagline.trainer.api.run_prepared", lambda *_: {})
    found = []
    monkeypatch.setattr(search.Search, "run", lambda self, *_, **__: found.append(self))
    train(load_config(None, keys), data=shops(1000), valid=shops(validation_rows, 1), label="y", out=tmp_path)
    assert bool(found) == searches


@pytest.mark.parametrize(
    ("rows", "fields", "dim", "batch_size", "learning_rate"),
    [(1500, 8, 16, 32, 0.003), (5000, 7, 16, 64, 0.005), (8000, 8, 8, 256, 0.005)],
)
def test_only_many_rows_get_the_faster_settings(rows, fields, dim, batch_size, learning_rate, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr("jagline.trainer.api.run_prepared", lambda job, *_: configs.append(job.encoder.config) or {})
    rng = np.random.default_rng(0)
    columns = {f"kind_{field}": rng.choice(list("abcd"), rows) for field in range(fields)}
    table = pa.table(columns | {"y": rng.random(rows) < 0.5})
    train(data=table, valid=table.slice(0, 100), label="y", out=tmp_path)
    (config,) = configs
    assert (config.embedding.dim, config.train.batch_size, config.train.optimizer.lr) == (
        dim,
        batch_size,
        learning_rate,
    )


@pytest.mark.slow
def test_amounts_are_tried_in_linear_pieces(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 600))
    rows = pa.table({"a": x[0], "b": x[1], "c": x[2], "y": np.sin(3 * x[0]) + np.sin(3 * x[1])})
    train(None, ["train.search=true", "train.epochs=3", "features.c.buckets=2"], data=rows, label="y", out=tmp_path)
    record = json.loads((tmp_path / "search.json").read_text())
    features = load_config(tmp_path / "config.yaml").features
    assert list(record["candidates"]) == ["damped", "smooth", "eager"] and record["chosen"] == "smooth"
    assert [(feature.pieces, feature.buckets) for feature in features.values()] == [(16, 0), (16, 0), (None, 2)]


def test_a_search_needs_validation_rows(tmp_path):
    with pytest.raises(UserError, match=r"train\.search needs validation rows"):
        train(None, ["train.search=true", "data.valid_ratio=0"], data=shops(100), label="y", out=tmp_path)
