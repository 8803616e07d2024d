"""What is published, by whom, and what happens when that fails."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError
from jagline.trainer import Callback, Predictor, train
from jagline.trainer.bundles.follower import entries
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, finish, jagline, jagline_command, start
from support.serving import CONFIG, run_scores, train_small, wait_until

KEYS = ["train.epochs=2", "train.tensorboard=false", "model.name=mlp", "model.hidden=[16]", "train.optimizer.lr=0.01"]


def day(seed, change=lambda labels: labels, label="clicked"):
    rows = click_rows(2500, seed).select(["user_id", "city", "price", "clicked"])
    labels = rows["clicked"].to_numpy() + (np.random.default_rng(seed).normal(0, 0.1, 2500) if label == "amount" else 0)
    return rows.drop_columns("clicked").append_column(label, pa.array(change(labels)))


@pytest.mark.parametrize("label", ["clicked", "amount"])
@pytest.mark.slow
def test_a_clearly_worse_model_is_held_back(label, tmp_path):
    live = tmp_path / "live"
    shuffled = np.random.default_rng(0).permutation

    def job(name, rows, *keys, valid=None):
        keys = [*KEYS, f"publish.to={live}", "publish.every_steps=25", *keys]
        return train(None, keys, data=rows, valid=valid, label=label, out=tmp_path / name)["publish"]

    assert job("first", day(0, label=label))["final_held_back"] is None
    served = entries(live)
    for name, rows, valid, reason in [
        ("shuffled", day(1, shuffled, label), day(2, label=label), "below the served|RMSE"),
        ("all shuffled", day(1, shuffled, label), None, "under half the skill"),
        ("reversed", day(1, lambda labels: 1 - labels, label), None, "backwards"),
    ]:
        summary = job(name, rows, valid=valid)
        assert not summary["published"] and re.search(reason, summary["final_held_back"]), summary
        assert entries(live) == served
    for name, rows, keys in [
        ("next", day(3, label=label), [f"train.warm_start={tmp_path / 'first'}"]),
        ("reversed", day(1, lambda labels: 1 - labels, label), ["publish.hold_back=false"]),
    ]:
        assert job(name, rows, *keys)["published"]
        np.testing.assert_allclose(
            Predictor.load(live).predict(rows), run_scores(tmp_path / name, rows)[:, 0], atol=1e-5
        )


def command(tmp_path, *keys):
    pq.write_table(click_rows(256), tmp_path / "train.parquet")
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    data = ["--data", tmp_path / "train.parquet", "--label", "clicked", "--out", tmp_path / "run"]
    return ["train", tmp_path / "config.yaml", f"publish.to={tmp_path / 'live'}", "publish.every_steps=2", *keys, *data]


def test_a_second_job_is_kept_out_and_a_failed_publication_saves_on_all_ranks(tmp_path):
    live = tmp_path / "live"
    arguments = command(tmp_path, "data.valid_ratio=0.2", "train.patience=null")
    first = start(jagline_command(*arguments, "train.epochs=100000", "--nproc", 2))
    try:
        wait_until(lambda: live.is_dir() and entries(live))
        with pytest.raises(UserError, match=r"Another job \(process \d+ .* choose another publish\.to"):
            train_small(tmp_path / "second", f"publish.to={live}")
        assert first.poll() is None
        while not live.is_file():  # a file where the folder was
            live.rename(tmp_path / f"moved-{np.random.default_rng().integers(1 << 60)}")
            if not live.exists():
                live.open("x").close()
        done = finish(first, expect=2, timeout=60)
    finally:
        first.terminate()
    step = RunFolder(tmp_path / "run").latest().progress.step
    assert f"{live}" in done.stderr and "The run is saved" in done.stderr and "Traceback" not in done.stderr
    live.unlink()
    jagline(*arguments, f"train.max_steps={step + 1}", "train.epochs=100000")
    assert RunFolder(tmp_path / "run").metrics()["train"]["resumed_from_step"] == step and entries(live)


def test_no_step_is_lost_when_a_publication_fails(tmp_path):
    class Spoil(Callback):
        def after_step(self, state):
            self.step = state.progress.step
            if self.step == 3:
                (tmp_path / "live").rename(tmp_path / "moved")
                (tmp_path / "live").touch()

    keys = [f"publish.to={tmp_path / 'live'}", "publish.every_steps=2"]
    with pytest.raises(UserError, match="The run is saved"):
        train(CONFIG, keys, data=click_rows(1024), label="clicked", out=tmp_path / "run", callbacks=[spoil := Spoil()])
    assert 4 <= RunFolder(tmp_path / "run").latest().progress.step == spoil.step < 16
