"""Training that begins from another run."""

import logging

import numpy as np
import pyarrow as pa
import pytest

from jagline.configs import UserError
from jagline.configs.loading import config_values, flatten
from jagline.trainer import Callback, evaluate, export, predict, train
from jagline.trainer.bundles.bundle import ENCODERS
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows
from support.serving import run_scores, train_small

pytestmark = pytest.mark.slow

STILL = ["train.epochs=1", "train.optimizer.lr=0", "embedding.optimizer.lr=0"]
ROWS = click_rows(256)


def with_column(rows, name, values):
    return rows.drop_columns([name] if name in rows.column_names else []).append_column(name, pa.array(values))


def warm(parent, out, *keys, **inputs):
    return train(None, [f"train.warm_start={parent}", *keys], out=out, **inputs)


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jagline"), "propagate", True)
    caplog.set_level(logging.INFO, "jagline")
    return caplog


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    keys = [
        "train.epochs=3",
        "train.tensorboard=false",
        "model.name=mlp",
        "model.hidden=[16]",
        "train.optimizer.lr=0.01",
    ]
    rows = click_rows(3000).drop_columns(["bought", "history_item_id", "history_time"])
    assert train(None, keys, data=rows, label="clicked", out=run)["valid"]["auc"] > 0.85
    return run


def test_every_setting_is_inherited_unless_it_is_set(tmp_path, logged):
    def day(seed):
        rows = click_rows(200, seed).select(["user_id", "price", "clicked"]).to_pylist()
        lines = [f"{row['user_id']};{row['price'] or 'nix'};{row['clicked']};{1 + row['clicked']}" for row in rows]
        (path := tmp_path / f"{seed}.csv").write_text("\n".join(["user_id;price;clicked;w", *lines]))
        return path

    keys = ["data.weight=w", "data.text.nulls=[nix]", "train.loss=focal", "train.optimizer.lr=0.02", "train.epochs=2"]
    keys += ["train.monitor=logloss", "data.split=tail", "data.valid_ratio=0", "train.tensorboard=false"]
    train(None, keys, data=day(0), valid=day(5), label="clicked", out=tmp_path / "0")
    warm(tmp_path / "0", tmp_path / "1", "train.max_steps=2", data=day(1))
    warm(tmp_path / "1", tmp_path / "2", "train.epochs=1", "train.loss=bce", "data.weight=W", data=day(2))
    first, last = (flatten(config_values(RunFolder(tmp_path / name).latest().config)) for name in "02")
    changed = {key for key in first | last if first.get(key) != last.get(key)}
    assert changed == {"data.train", "data.valid", "train.epochs", "train.warm_start", "train.loss"}
    assert "except: train.loss was 'focal' and is now 'bce'." in logged.text


@pytest.mark.parametrize("head", ["gated", "mlp", "dcnv2", "dlrm", "finalmlp", "din", "mmoe", "transformer"])
def test_features_and_tasks_come_and_go_and_the_scores_stay(head, tmp_path):
    """The dropped features are missing in the rows to score, so the parent makes nothing of them either."""
    keys = [f"model.name={head}", "data.ignore=[bought]", "features.price.flag_missing=false"]
    train_small(tmp_path / "old", *keys, data=ROWS, label="clicked")
    today = ROWS.drop_columns(["city", "price"])
    today = with_column(with_column(today, "area", np.arange(256) % 5), "cost", np.sqrt(np.arange(256)))
    keys = [*STILL, "data.ignore=[CITY,price]", "features.area.type=id", "features.cost={}"]
    warm(tmp_path / "old", tmp_path / "new", *keys, data=today, label=["bought", "CLICKED"])
    config = RunFolder(tmp_path / "new").latest().config
    assert list(config.tasks) == ["clicked", "bought"] and {"area", "cost"} <= config.features.keys()
    assert not {"city", "price"} & config.features.keys()
    blank = today.append_column("city", pa.nulls(256, pa.string())).append_column("price", pa.nulls(256, pa.float64()))
    # A factorization machine meets a new embedding without a weight in between.
    given = today.drop_columns(["area", "cost"]) if head == "gated" else today
    np.testing.assert_allclose(
        run_scores(tmp_path / "new", given)[:, :1], run_scores(tmp_path / "old", blank), atol=1e-5
    )


def test_a_new_feature_is_mentioned_and_learned_once_it_is_named(parent, tmp_path, logged):
    rows = click_rows(2000, 1).drop_columns(["bought", "history_item_id", "history_time"])
    rows = with_column(
        rows, "hint", np.where(np.random.default_rng(0).random(2000) < 0.9, rows["clicked"], 2).astype(str)
    )
    plain = warm(parent, tmp_path / "plain", "train.epochs=1", data=rows)
    assert "does not use the new column(s) 'hint'." in logged.text
    added = warm(parent, tmp_path / "added", "train.epochs=2", "data.infer=true", data=rows)
    assert added["parent"]["valid"] == pytest.approx(plain["parent"]["valid"], abs=1e-5)
    assert added["valid"]["auc"] > 0.98 > plain["valid"]["auc"] and not added["parent"]["kept"]


def test_what_cannot_be_carried_over_is_refused_by_key(tmp_path):
    train_small(tmp_path / "old", "model.name=rankmixer", "data.ignore=[tags]", data=ROWS)
    for number, (keys, rows, message) in enumerate(
        [
            (["features.tags={}"], ROWS, r"features\.tags is new; the head rankmixer \(model\.name\)"),
            (["model.width=16", "features.tags={}"], ROWS, r"model\.width was 8 and is now 16\. Undo"),
            (["sequences.history.max_length=2"], ROWS, r"sequences\.history\.max_length was 5"),
            ([], ROWS.drop_columns("city"), r"no column 'city'.*add it to data\.ignore"),
        ]
    ):
        with pytest.raises(UserError, match=message) as refusal:
            warm(tmp_path / "old", tmp_path / str(number), *keys, data=rows)
        assert "Size" not in str(refusal.value)


def test_a_user_seen_once_a_day_gets_a_row(tmp_path):
    keys = ["embedding.min_count=3", "data.valid_ratio=0", "train.epochs=1", "model.hidden=[4]"]
    vocabularies = []
    for day in range(3):
        rows = pa.table({"user": ["often"] * 8 + ["daily", f"once {day}"], "y": [0, 1] * 5})
        parent = [f"train.warm_start={tmp_path / str(day - 1)}"] * bool(day)
        train(None, [*keys, *parent, "features.user.type=id"], data=rows, label="y", out=tmp_path / str(day))
        vocabularies.append(RunFolder(tmp_path / str(day)).latest().statistics.vocabulary_rows()["user"])
    assert vocabularies == [2, 2, 3]
    export(tmp_path / "2", tmp_path / "bundle")
    assert b"rare_keys" not in (tmp_path / "bundle" / ENCODERS).read_bytes()


@pytest.mark.parametrize("clean_validation", [True, False])
def test_a_child_of_shuffled_labels_keeps_its_parent(parent, clean_validation, tmp_path, logged):
    class Crash(Callback):
        def after_step(self, state):
            raise RuntimeError

    rows = click_rows(3000, 1)
    rows = with_column(rows, "clicked", np.random.default_rng(0).permutation(rows["clicked"]))
    rows = with_column(rows, "user_id", rows["user_id"].to_numpy() + 5)  # five new IDs
    inputs = {"data": rows, "valid": click_rows(500, 2) if clean_validation else None}
    with pytest.raises(RuntimeError):
        warm(parent, tmp_path, **inputs, callbacks=[Crash()])
    metrics = warm(parent, tmp_path, **inputs)
    assert metrics["parent"]["kept"] and metrics["train"]["best_step"] == 0 and "keeps its parent" in logged.text
    assert metrics["valid"] == metrics["parent"]["valid"] and audit(RunFolder(tmp_path))["ok"]
    np.testing.assert_allclose(run_scores(tmp_path, rows), run_scores(parent, rows), atol=1e-6)


def test_far_more_unseen_or_missing_values_are_warned_of(parent, tmp_path, logged):
    export(parent, tmp_path / "bundle")
    rows = click_rows(300, 3)
    shifted = with_column(with_column(rows, "city", ["Oslo"] * 300), "price", [float("nan"), 1.0] * 150)
    for model in (parent, tmp_path / "bundle"):
        for command in (predict, evaluate):
            logged.clear()
            command(model, rows)
            assert "differs" not in logged.text
            command(model, shifted)
            assert "city is 100% unseen, against 0%; price is 50% missing, against" in logged.text
