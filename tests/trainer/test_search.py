"""The search on small data: when it runs, what it keeps, and that its run repeats and resumes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import load_config
from jagline.configs.common.errors import UserError
from jagline.trainer import Callback, predict, train
from jagline.trainer.training import search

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


@pytest.mark.slow
def test_the_best_candidate_is_kept_and_its_run_repeats_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "_FEWEST_VALIDATION_ROWS", 100)
    monkeypatch.setattr("jagline.batches.schema.presets._DECAYED_STEPS_PER_EPOCH", 8)
    pq.write_table(shops(1200), path := tmp_path / "rows.parquet")
    job = {"data": path, "label": "y", "test": shops(100, 1), "out": tmp_path / "run"}
    with pytest.raises(RuntimeError, match="crash"):
        train(**job, callbacks=[Crash()])
    record = json.loads((tmp_path / "run" / "search.json").read_text())
    losses = {name: metrics["logloss"] for name, metrics in record["candidates"].items()}
    assert list(losses) == ["damped", "eager", "rates", "decayed"] and record["chosen"] == min(losses, key=losses.get)
    assert f"Chose {record['chosen']} by log loss" in capsys.readouterr().err

    resumed = train(**job)
    assert resumed["train"]["resumed_from_step"] and "Candidate" not in capsys.readouterr().err
    assert not (tmp_path / "run" / ".candidates").exists()
    repeated = train(tmp_path / "run" / "config.yaml", test=job["test"], out=tmp_path / "again")
    assert not (tmp_path / "again" / "search.json").exists()
    assert all(repeated[key] == resumed[key] for key in ("valid", "test"))
    assert repeated["train"]["steps"] == resumed["train"]["steps"]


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
    monkeypatch.setattr(search.Search, "run", lambda self, *_: found.append(self))
    train(load_config(None, keys), data=shops(1000), valid=shops(validation_rows, 1), label="y", out=tmp_path)
    assert bool(found) == searches


@pytest.mark.slow
def test_amounts_are_tried_in_linear_pieces(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 600))
    rows = pa.table({"a": x[0], "b": x[1], "c": x[2], "y": x[0] * x[1]})
    train(None, ["train.search=true", "train.epochs=3", "features.c.buckets=2"], data=rows, label="y", out=tmp_path)
    record = json.loads((tmp_path / "search.json").read_text())
    features = load_config(tmp_path / "config.yaml").features
    assert list(record["candidates"]) == ["damped", "eager", "smooth"] and record["chosen"] == "smooth"
    assert [(feature.pieces, feature.buckets) for feature in features.values()] == [(16, 0), (16, 0), (None, 2)]


def test_a_search_needs_validation_rows(tmp_path):
    with pytest.raises(UserError, match=r"train\.search needs validation rows"):
        train(None, ["train.search=true", "data.valid_ratio=0"], data=shops(100), label="y", out=tmp_path)
