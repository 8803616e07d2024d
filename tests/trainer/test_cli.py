"""The commands, as real processes."""

import json
import os
import pty
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from jagline.trainer import predict
from jagline.trainer.cli.options import spread_values
from jagline.trainer.cli.training import _DEMO_DATA

from support import click_rows, finish, jagline, jagline_command, start, torchrun


def imported(*arguments, expect=0):
    stderr = finish(start([sys.executable, "-X", "importtime", "-m", "jagline.trainer", *arguments]), expect).stderr
    return set(re.findall(r"\| +(\w+)$", stderr, re.MULTILINE))


def test_help_and_config_errors_import_no_torch():
    assert "typer" in imported("--help") and not {"torch", "pyarrow", "numpy"} & imported("--help")
    assert "torch" not in imported("train", "train.epoch=1", "--out", "unused", expect=2)


def test_the_demo_reaches_its_auc_beside_a_users_own_trainer_module(tmp_path):
    (tmp_path / "trainer.py").write_text("raise SystemExit('the wrong trainer')")
    done = jagline("demo", cwd=tmp_path)
    run = tmp_path / "runs" / "demo"
    test = _DEMO_DATA / "test.parquet"
    auc = json.loads((run / "metrics.json").read_text())["test"]["auc"]
    assert auc >= 0.925 and f"Test: AUC {auc:.4f}" in done.stdout and "Try next" in done.stdout
    assert "is positive" in done.stderr and "table_wise" in done.stderr and "\x1b" not in done.stderr
    assert "Warning" not in done.stderr
    assert auc == pytest.approx(roc_auc_score(pq.read_table(test)["label"], predict(run, test)["score"]), abs=1e-12)


def test_init_train_evaluate_predict_on_a_terminal(tmp_path):
    pq.write_table(click_rows(3000).rename_columns({"city": "[red]\x1b[2Jcity"}), tmp_path / "rows.parquet")
    (tmp_path / "job.yaml").write_text(
        jagline("init", "rows.parquet", "data.ignore=bought", "--label", "clicked", cwd=tmp_path).stdout
    )
    ours, theirs = pty.openpty()
    command = jagline_command("train", "job.yaml", "train.epochs=2", "--out", "run")
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # the terminal closes
            while True:
                screen += os.read(ours, 1 << 16)
    assert process.returncode == 0 and "━".encode() in screen
    assert rb"[red]\x1b[2Jcity" in screen and b"\x1b[2J" not in screen
    metrics = json.loads(
        jagline("evaluate", "run", "--data", "rows.parquet", "--json", "--nproc", 2, cwd=tmp_path).stdout
    )
    jagline(
        "predict", "run", "--data", "rows.parquet", "--out", "s.parquet", "--keep", "clicked", "user_id", cwd=tmp_path
    )
    scores = pq.read_table(tmp_path / "s.parquet")
    assert scores.column_names == ["clicked", "user_id", "score"]
    assert (metrics["rows"], metrics["auc"]) == (
        3000,
        pytest.approx(roc_auc_score(scores["clicked"], scores["score"]), abs=1e-6),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--data", "absent.parquet", "--label", "y", "--out", "run", "--nproc", 2], "absent.parquet"),
        (["train", "--data", "cut.parquet", "--label", "clicked", "--out", "run"], "cut.parquet"),
        (["train", "rows.parquet", "--out", "run"], "Pass data with --data"),
        (["train", "model.name=deepmf", "--out", "run", "--nproc", 2], "Did you mean 'deepfm'"),
        (["evaluate", "absent", "--data", "rows.parquet", "--nproc", 2], "absent is not a jagline run"),
        (["init", "rows.parquet"], "--label"),
    ],
)
def test_a_mistake_exits_2_with_one_message(tmp_path, arguments, message):
    pq.write_table(click_rows(100), tmp_path / "rows.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "rows.parquet").read_bytes()[:-100])
    done = jagline(*arguments, cwd=tmp_path, expect=2)
    (line,) = done.stderr.splitlines()
    assert message in line and not done.stdout and not (tmp_path / "run").exists()


def test_a_bad_value_that_only_one_rank_reads_is_shown_once(tmp_path):
    table = click_rows(9000)
    pq.write_table(table, tmp_path / "rows.parquet")
    pq.write_table(
        table.drop_columns("clicked").append_column("clicked", [[0, 1] * 4499 + [1, 5]]), tmp_path / "valid.parquet"
    )
    arguments = [
        "train",
        "train.max_steps=1",
        "data.window_rows=1000",
        "--data",
        "rows.parquet",
        "--valid",
        "valid.parquet",
        "--label",
        "clicked",
        "--out",
        "run",
    ]
    stderr = torchrun(2, "-m", "jagline.trainer", *arguments, cwd=tmp_path, expect=1).stderr
    assert stderr.count("valid.parquet, column 'clicked', row 9,000: the label 5") == 1
    assert "jagline/trainer" not in stderr and "exitcode: 2" in stderr


def test_options_take_several_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "b.csv", "job.yaml"):
        (tmp_path / name).touch()
    spread = " ".join(
        spread_values(
            [
                "train",
                "--data",
                "a.csv",
                "b.csv",
                "job.yaml",
                "k=v",
                "--keep",
                "x",
                "y",
                "k=v",
                "--out",
                "a.csv",
                "b.csv",
            ]
        )
    )
    assert spread == "train --data a.csv --data b.csv job.yaml k=v --keep x --keep y k=v --out a.csv b.csv"
