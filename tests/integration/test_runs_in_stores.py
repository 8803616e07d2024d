"""Jobs whose runs lie in a local S3 server, and whose machines share nothing else."""

import os
import re
import signal
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError
from jagline.trainer import Predictor, evaluate, export, predict, recommend, train
from jagline.trainer.insight.page import write_report
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, finish, free_port, jagline, jobs, start
from support.s3 import KEY, SECRET, s3_server
from support.serving import answer_scores, run_scores, serving, wait_until

COLUMNS = ["user_id", "price", "clicked"]
ROWS = click_rows(50, seed=1).select(COLUMNS)
CONFIG = {
    "data": {"valid_ratio": 0},
    "features": {"user_id": {"type": "id"}, "price": {"type": "number", "buckets": 0}},
    "model": {"name": "mlp", "hidden": [8]},
    "train": {"epochs": 1, "batch_size": 64, "tensorboard": False},
}


def train_small(out, *overrides):
    return train(CONFIG, overrides, out=out, data=click_rows(256).select(COLUMNS), label="clicked")


@pytest.fixture(scope="module")
def server():
    with s3_server() as running:
        yield running


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setenv("JAGLINE_OUTAGE_SECONDS", "1")
    monkeypatch.setenv("JAGLINE_LEASE_SECONDS", "3")
    return server.new_bucket()


def on_fresh_machines(tmp_path, *arguments, ranks=2):
    """Each rank has an empty working directory and an empty temporary folder of its own."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    processes = []
    for rank in range(ranks):
        (machine := tmp_path / f"machine-{world['MASTER_PORT']}-{rank}").mkdir()
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "TMPDIR": str(machine)}
        command = [sys.executable, "-P", "-m", "jagline.trainer", *arguments]
        processes.append(start(command, world | place, cwd=machine))
    return processes


def kill_at(server, pattern, processes):
    """Kills the ranks as the store gets a request that matches, which then has no effect."""
    reached = threading.Event()

    def hook(request):
        if not reached.is_set() and re.search(pattern, f"{request.method} {request.full_path}"):
            for process in processes:
                os.kill(process.pid, signal.SIGKILL)
            reached.set()
        return reached.is_set()

    server.before = hook
    jobs.wait_for(reached.is_set, processes[0])
    for process in processes:
        finish(process, expect=-signal.SIGKILL)
    server.before = None


def test_two_ranks_killed_at_several_moments_score_as_an_unbroken_run_on_disk(server, bucket, tmp_path):
    config = jobs.write_job(
        tmp_path,
        data={"valid_ratio": 0.1},
        features={"a_number": {"type": "number"}},
        # The table `user_id` is too large for one request.
        embedding={
            "tables": {
                "user_id": {"encoding": "hash", "size": 140_000, "sharding": "table_wise"},
                "item_id": {"encoding": "dynamic", "size": 20},
            }
        },
        model={"name": "mlp", "hidden": [16], "dropout": 0.3},
        train={"final_pass": True, "tensorboard": True},
        checkpoint={"every_steps": 11},
    )
    run = f"{bucket}/run"
    jagline("train", config, "--nproc", 2, "--out", tmp_path / "whole")
    moments = [
        (r"PUT .*/000002-step-22/.*partNumber=2", ["000001-step-11"]),
        (r"PUT .*/000003-step-33/manifest.json", ["000002-step-22", "000001-step-11"]),
        (r"DELETE .*/000001-step-11/manifest.json", ["000003-step-33", "000002-step-22", "000001-step-11"]),
    ]
    for number, (pattern, committed) in enumerate(moments):
        kill_at(server, pattern, on_fresh_machines(tmp_path, "train", config, "--out", run))
        assert [checkpoint.path.name for checkpoint in RunFolder(run).checkpoints()] == committed
        assert audit(RunFolder(run))["ok"] and b"job" in server.read("run/.lock")
        assert number or server.unfinished_uploads()
    for process in on_fresh_machines(tmp_path, "train", config, "--out", run):
        finish(process)

    whole = RunFolder(tmp_path / "whole")
    resumed = RunFolder(run)
    assert resumed.metrics()["train"]["resumed_from_step"] == 33
    assert predict(run, tmp_path / "data").equals(predict(whole.path, tmp_path / "data"))
    assert resumed.latest().progress.history == whole.latest().progress.history
    assert "The audit passed." in jagline("audit", run).stdout
    on_disk = {path.relative_to(tmp_path / "whole").as_posix() for path in whole.path.rglob("*") if path.is_file()}
    in_store = {key.removeprefix("run/") for key in server.objects()}
    assert not [name for name in on_disk ^ in_store if "tfevents" not in name]
    assert any("tfevents" in name for name in in_store) and not server.unfinished_uploads()


def test_a_log_resumes_on_machines_that_share_no_disk(server, bucket, tmp_path):
    rows = click_rows(1500).select(["user_id", "item_id", "timestamp"])
    pq.write_table(rows, log := tmp_path / "log.parquet")
    job = ["train", "model.name=sasrec", "embedding.dim=8", "train.epochs=2", "train.batch_size=16", "--events", log]
    job += ["--user", "user_id", "--item", "item_id", "--time", "timestamp", "--out"]
    jagline(*job, tmp_path / "whole", "--nproc", 2)
    run = f"{bucket}/run"
    kill_at(server, r"PUT .*/000002-step-\d+/rank-0/", on_fresh_machines(tmp_path, *job, run))
    for process in on_fresh_machines(tmp_path, *job, run):
        finish(process)
    assert audit(RunFolder(run))["ok"] and not [key for key in server.objects() if ".events" in key]
    for process in on_fresh_machines(tmp_path, "recommend", run, "--events", log, "--out", f"{bucket}/lists.parquet"):
        finish(process)
    lists = pq.read_table(pa.BufferReader(server.read("lists.parquet")))
    expected = recommend(tmp_path / "whole", log)
    assert lists.select([0, 1]).equals(expected.select([0, 1]))
    np.testing.assert_allclose(*(table["scores"].combine_chunks().values for table in (lists, expected)), 1e-6, 1e-6)


def test_every_command_takes_a_uri_and_keeps_its_credentials_out(server, bucket, tmp_path, monkeypatch, capfd):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9" if "URL" in name else "unused")

    def uri(name):
        return f"s3://{KEY}:{SECRET}@{server.bucket}/{name}?endpoint_override={server.address}&scheme=http"

    first = train_small(uri("parent"), f"publish.to={uri('served')}")
    assert first["publish"]["to"] == f"{bucket}/served"
    warm = {"config": None, "out": uri("child"), "data": click_rows(256, seed=2).select(COLUMNS)}
    train(overrides=[f"train.warm_start={uri('parent')}", "train.max_steps=2"], **warm)
    resumed = train(overrides=[f"train.warm_start={uri('parent')}", "train.max_steps=3"], **warm)
    assert resumed["train"]["resumed_from_step"] == 2

    scores = run_scores(uri("parent"), ROWS)
    export(uri("parent"), uri("bundle"))
    for name in ("bundle", "served"):
        np.testing.assert_allclose(run_scores(uri(name), ROWS), scores, atol=1e-5)
    assert evaluate(uri("bundle"), ROWS).keys() == evaluate(uri("parent"), ROWS).keys()
    assert len(Predictor.load(uri("bundle")).predict(ROWS)) == len(ROWS)
    for _ in range(2):
        predict(uri("bundle"), ROWS, uri("scores.csv"))
    assert server.read("scores.csv").count(b"\n") == len(ROWS) + 1
    server.client.put_object(Bucket=server.bucket, Key="mine/scores.csv", Body=b"mine")
    for command, cause in [
        (lambda: predict(uri("bundle"), ROWS, uri("mine/scores.csv")), "is not a file of scores"),
        (lambda: predict(uri("bundle"), ROWS, uri("parent/metrics.json")), "part of a run"),
        (lambda: train_small(uri("mine")), "is not a jagline run"),
        (lambda: export(uri("parent"), uri("mine")), "holds something else"),
        (lambda: predict(uri("absent"), ROWS), f"{bucket}/absent is not a jagline run"),
    ]:
        with pytest.raises(UserError, match=cause):
            command()
    assert str(write_report(uri("parent"))) == f"{bucket}/parent/report.html"
    assert "dummy" not in "".join(capfd.readouterr())
    assert not [key for key in server.objects() if b"dummy" in server.read(key)]


def test_a_long_outage_ends_the_job_and_a_server_outlasts_it(server, bucket):
    run = f"{bucket}/run"
    served = f"{bucket}/served"
    keys = [f"publish.to={served}", "publish.every_steps=2", "checkpoint.every_steps=2"]
    train_small(run, *keys, "train.max_steps=2")
    request = {"rows": ROWS.drop_columns("clicked").to_pylist()}

    def health(key):
        time.sleep(0.05)
        return client.get("/health").json()[key]

    with serving(served) as (client, running):
        running._poll_seconds = 0.3  # the S3 server shares this process
        before = answer_scores(client.post("/predict", json=request))
        is_down = threading.Event()

        def go_down_within_a_publication(request):
            if request.method == "PUT" and re.search(r"00000002-base/bundle.json", request.path):
                is_down.set()
            return is_down.is_set()

        server.before = go_down_within_a_publication
        with pytest.raises(UserError, match=r"does not answer.* The earlier checkpoints are whole"):
            train_small(run, *keys, "train.max_steps=4")
        wait_until(lambda: health("stale"))
        assert np.array_equal(answer_scores(client.post("/predict", json=request)), before)
        server.before = None
        wait_until(lambda: not health("stale"))
        assert health("step") == 2 == RunFolder(run).latest().progress.step
        server.client.put_object(Bucket=server.bucket, Key="served/00000002-base/left-over", Body=b"")

        train_small(run, *keys, "train.epochs=2", "train.max_steps=6")
        wait_until(lambda: health("step") == 6)
        after = answer_scores(client.post("/predict", json=request))
    np.testing.assert_allclose(after, run_scores(run, ROWS), atol=1e-5)
    assert "served/00000002-base/left-over" not in server.objects() and audit(RunFolder(run))["ok"]


def test_a_reader_keeps_its_checkpoint_and_a_second_job_is_refused(server, bucket, tmp_path):
    run = f"{bucket}/run"
    config = jobs.write_job(tmp_path, train={"epochs": 1000}, checkpoint={"every_steps": 4, "keep": 1})
    commits = []

    def note_commits(request):
        if request.method == "PUT" and request.path.endswith("/manifest.json"):
            commits.append(request.path)

    server.after = note_commits
    (job,) = on_fresh_machines(tmp_path, "train", config, "--out", run, ranks=1)
    try:
        jobs.wait_for(lambda: commits, job)
        held = RunFolder(run).latest()
        later = len(commits) + 3
        with pytest.raises(UserError, match=f"Another job .process {job.pid} "):
            train_small(run)
        jobs.wait_for(lambda: len(commits) >= later, job)
        assert held.damage() is None
        server.client.put_object(Bucket=server.bucket, Key="run/.lock", Body=b'{"job": "another"}')
        assert "has lost its lease" in finish(job, expect=2).stderr
    finally:
        job.kill()
    assert server.read("run/.lock") == b'{"job": "another"}'
