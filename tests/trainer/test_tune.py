"""`jagline tune`."""

import csv
import json
import signal

import pyarrow.parquet as pq
import pytest

from jagline.batches.schema import fit
from jagline.configs import UserError
from jagline.trainer import evaluate, train, tune
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, finish, jagline, jagline_command, start
from support.serving import wait_until

KEYS = ["train.epochs=3", "train.batch_size=128", "train.tensorboard=false", "model.name=mlp"]
ROWS, VALID = (click_rows(512, seed).select(["user_id", "city", "price", "clicked"]) for seed in (0, 1))


@pytest.mark.slow
def test_the_default_space_starts_from_the_default_and_profiles_once(tmp_path, monkeypatch):
    passes = []
    read_profile = fit.read_profile
    monkeypatch.setattr(fit, "read_profile", lambda *given: passes.append(1) or read_profile(*given))
    inputs = {"data": ROWS, "valid": VALID, "label": "clicked"}
    # No trial may open the test rows, which do not exist.
    result = tune(None, [*KEYS, f"data.test={tmp_path / 'absent'}"], out=tmp_path / "search", trials=5, **inputs)
    assert len(passes) == 1 and "train.batch_size" not in result["space"]
    assert result["trials"][0]["valid"] == train(None, KEYS, out=tmp_path / "plain", **inputs)["valid"]
    best = max(trial["value"] for trial in result["trials"])
    assert evaluate(tmp_path / "search" / "best", VALID)["auc"] == pytest.approx(best) and len(result["trials"]) == 5
    with (tmp_path / "search" / "trials.csv").open() as file:
        assert [float(row["auc"]) for row in csv.DictReader(file)] == [trial["value"] for trial in result["trials"]]
    assert (tmp_path / "search" / "trials.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.glob("search/trials/*/checkpoints"))) <= 1


def test_a_killed_search_resumes_and_prunes(tmp_path):
    pq.write_table(ROWS, tmp_path / "train.parquet")
    space = "train:\n  optimizer.lr: {low: 1e-6, high: 0.03, log: true}\n"
    space += "model.hidden: [[4], [8, 4]]\nembedding.min_count: [1, 50]"
    (tmp_path / "space.yaml").write_text(space)
    out = tmp_path / "search"
    data = ["--data", tmp_path / "train.parquet", "--label", "clicked"]
    arguments = ["tune", *KEYS, *data, "--space", tmp_path / "space.yaml", "--out", out, "--json"]
    search = start(jagline_command(*arguments, "--trials", 1000))
    try:
        wait_until(lambda: (out / "trials" / "002" / "config.yaml").exists())
    finally:
        search.kill()
    finish(search, -signal.SIGKILL)
    first = (out / "trials" / "001" / "metrics.json").read_bytes()
    result = json.loads(jagline(*arguments, "--trials", 10).stdout)
    assert [trial["trial"] for trial in result["trials"]] == list(range(10))
    assert {trial["state"] for trial in result["trials"]} == {"complete", "pruned"}
    assert first in [path.read_bytes() for path in out.glob("**/metrics.json")]
    settings = result["trials"][result["best"]]["settings"]
    config = RunFolder(out / "best").best().config
    assert config.train.optimizer.lr == settings["train.optimizer.lr"]
    (tmp_path / "space.yaml").write_text("model.dropout: [0.1]")
    assert "space has changed" in jagline(*arguments, expect=2).stderr


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"model.droput": [0.1]}, "Did you mean 'model.dropout'"),
        ({"model.dropout": {"low": 0, "high": 2}}, "model.dropout cannot be 2"),
        ({"train.optimizer.lr": {"low": 0, "high": 1, "log": True}}, "must be a list of choices, or a range"),
        ({"model.dropout": 0.1}, "must be a list of choices"),
        ({"data.valid_ratio": [0.1, 0.2]}, "measured alike"),
        (None, "holds something else"),
    ],
)
def test_mistakes_are_refused_before_any_trial(space, message, tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match=message):
        tune(out=tmp_path, data=ROWS, label="clicked", space=space)
