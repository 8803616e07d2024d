"""`jagline train` from producers in other processes."""

import json
import signal
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches import BatchRefused, StreamClosed, StreamProducer
from jagline.configs import UserError
from jagline.trainer import train
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, finish, free_port, jagline_command, jobs, start

PRODUCER = """
import os, signal, sys
import pyarrow.parquet as pq
from jagline.batches import StreamProducer

address, path, first, count, dies = sys.argv[1:3] + list(map(int, sys.argv[3:]))
table = pq.read_table(path)
with StreamProducer(address) as producer:
    for start in range(first, first + count, 30):
        producer.send(table.slice(start, 30))
        print(*table["a_number"].slice(start, 30).cast("int64").to_pylist(), flush=True)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def stream_job(folder, **stream):
    address = f"flight://127.0.0.1:{free_port()}"
    return address, jobs.write_job(folder, data={"train": address, "stream": stream}, train={"epochs": None})


def test_every_acknowledged_batch_is_trained_once_when_a_producer_dies(tmp_path):
    address, config = stream_job(tmp_path, producers=2, producer_timeout=4, queue_batches=2, sample_rows=200)
    trainer = start(
        jagline_command("train", config, "--out", tmp_path / "run", "--nproc", 2),
        env={"SPY_LOG": str(tmp_path / "log")},
    )
    shares = [(0, 900, 0), (900, 150, 1)]
    producers = [start([sys.executable, "-c", PRODUCER, address, tmp_path / "data", *share]) for share in shares]
    acknowledged = [
        int(row)
        for producer, code in zip(producers, (0, -9), strict=True)
        for row in finish(producer, code).stdout.split()
    ]
    finish(trainer)
    assert len(acknowledged) == 1050
    assert sorted(row for step in jobs.spied_rows(tmp_path / "log") for row in step) == sorted(acknowledged)
    run = RunFolder(tmp_path / "run")
    assert sorted(run.metrics()["train"]["stream"]["producers"].values()) == ["closed", "died"]
    assert audit(run)["ok"] and audit(run)["epochs"][0]["rows"] == 1050
    next(run.receipt_folder.iterdir()).write_text("")
    assert audit(run)["epochs"][0]["missing"] > 0


def test_sigterm_trains_the_queued_batches_and_the_job_resumes(tmp_path):
    address, config = stream_job(tmp_path, sample=str(tmp_path / "data"), producers=None)
    table = pq.read_table(tmp_path / "data")
    sent = 0
    trainer = start(jagline_command("train", config, "--out", tmp_path / "run"))
    with StreamProducer(address) as producer, pytest.raises(StreamClosed):
        while True:
            producer.send(table.slice(0, 70))
            sent += 70
            if sent == 1400:
                trainer.send_signal(signal.SIGTERM)
    finish(trainer, expect=128 + signal.SIGTERM)
    assert RunFolder(tmp_path / "run").latest().progress.rows == sent >= 1400
    with producing(address, [table.slice(0, 60)]):
        assert train(config, ["data.stream.producers=1"], out=tmp_path / "run")["train"]["rows"] == sent + 60
    assert audit(RunFolder(tmp_path / "run"))["ok"]


def test_every_acknowledged_row_is_trained_once_through_kills_and_other_world_sizes(tmp_path):
    address, config = stream_job(tmp_path, sample_rows=200, queue_batches=4)
    table = pq.read_table(tmp_path / "data")
    run = RunFolder(tmp_path / "run")
    command = jagline_command("train", config, "checkpoint.every_steps=7", "train.batch_size=32", "--out", run.path)
    batches = (table.slice(start, 30) for start in range(0, 1050, 30))  # so that checkpoints fall within batches

    def kill(trainer):
        for process in [*psutil.Process(trainer.pid).children(recursive=True), trainer]:
            process.kill()
        finish(trainer, expect=-signal.SIGKILL)

    with StreamProducer(address, retry_timeout=300) as producer:
        trainer = start(command)
        for batch in islice(batches, 3):
            producer.send(batch)
        kill(trainer)  # before the features are known
        assert not run.checkpoints()
        trainer = start([*command, "--nproc", "2"])
        for batch in islice(batches, 24):
            producer.send(batch)
        while not run.checkpoints():
            time.sleep(0.05)
        for batch in islice(batches, 3):
            producer.send(batch)
        kill(trainer)
        saved = run.latest().progress.rows
        assert 0 < saved < 900
        trainer = start(command, env={"SPY_LOG": str(tmp_path / "log")})
        for batch in batches:
            producer.send(batch)
    finish(trainer)
    receipts = [json.loads(line) for path in run.receipt_folder.iterdir() for line in path.read_text().splitlines()]
    covered = [30 * int(r["lease_id"].split("/")[-1]) + row for r in receipts for row in range(*r["offsets"])]
    assert sorted(covered) == list(range(1050)) and audit(run)["ok"]
    resumed = [row for step in jobs.spied_rows(tmp_path / "log") for row in step]
    assert len(set(resumed)) == len(resumed) == 1050 - saved and not list((run.path / "stream").iterdir())


class producing(threading.Thread):
    """Sends the tables from a thread, and keeps the refusals."""

    def __init__(self, address, tables):
        super().__init__(daemon=True)
        self.address = address
        self.tables = tables
        self.refusals = []

    def run(self):
        with StreamProducer(self.address) as producer:
            for table in self.tables:
                try:
                    producer.send(table)
                except BatchRefused as refusal:
                    self.refusals.append(str(refusal))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.join(60)


def test_bad_batches_are_refused_to_their_sender_and_the_model_learns(tmp_path):
    address = f"flight://127.0.0.1:{free_port()}"
    rows = click_rows(6000).drop_columns("bought")
    pq.write_table(rows.slice(0, 1000), tmp_path / "sample.parquet")
    pq.write_table(pa.table({"user_id": np.arange(40), "tier": np.arange(40) % 2}), tmp_path / "users.parquet")
    bad_label = rows.slice(0, 2).drop_columns("clicked").append_column("clicked", [[1, 7]])
    keys = {
        "data.stream.sample": tmp_path / "sample.parquet",
        "train.batch_size": 64,
        "data.joins": [{"path": str(tmp_path / "users.parquet"), "key": "user_id"}],
    }
    with producing(
        address, [rows.slice(0, 3000), rows.slice(0, 5).drop_columns("city"), bad_label, rows.slice(3000)]
    ) as producer:
        metrics = train(None, keys, data=address, test=click_rows(1000, seed=1), label="clicked", out=tmp_path / "run")
    assert "no column 'city'" in producer.refusals[0] and "row 1: the label 7" in producer.refusals[1]
    assert metrics["train"]["rows"] == 6000 and metrics["test"]["auc"] > 0.85
    assert (metrics["tables"]["user_id"]["touched"], metrics["tables"]["tier"]["touched"]) == (40, 2)


@pytest.mark.parametrize("with_sample", [False, True])
def test_an_idle_stream_ends_with_a_message(tmp_path, with_sample):
    _, config = stream_job(tmp_path, idle_timeout=0.3, sample=[str(tmp_path / "data")] * with_sample)
    with pytest.raises(UserError, match="ended without a row"):
        train(config, out=tmp_path / "run")


def test_sigterm_and_bad_values_while_the_first_rows_are_sampled(tmp_path):
    address = f"flight://127.0.0.1:{free_port()}"
    rows = click_rows(400).select(["user_id", "price", "clicked"])
    keys = ["tasks.clicked.type=binary", "train.batch_size=64", "train.tensorboard=false"]
    trainer = start(jagline_command("train", *keys, "--data", address, "--label", "clicked", "--out", tmp_path))
    with StreamProducer(address) as producer:
        producer.send(rows)
        with pytest.raises(BatchRefused, match="'price', row 1: the value is infinite"):
            producer.send(rows.slice(0, 2).set_column(1, "price", [[0.0, float("inf")]]))
        producer.send(rows.slice(0, 2).set_column(2, "clicked", [[1, 7]]))  # nothing can tell yet that 7 is wrong
        trainer.send_signal(signal.SIGTERM)
        assert "Skipping 1 row(s)" in finish(trainer, expect=128 + signal.SIGTERM).stderr
    assert RunFolder(tmp_path).latest().progress.rows == 401 and audit(RunFolder(tmp_path))["ok"]
