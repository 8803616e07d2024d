"""`jagline train` from a topic on librdkafka's mock cluster."""

import json
import signal
from collections import Counter
from contextlib import closing

import psutil
import pyarrow.parquet as pq
import pytest

from jagline.batches.stream.kafka.inlet import KafkaInlet
from jagline.batches.stream.kafka.messages import JsonColumns
from jagline.batches.stream.kafka.offsets import Offsets, Position
from jagline.batches.stream.kafka.topic import Topic
from jagline.configs import UserError
from jagline.configs.contract import Contract
from jagline.configs.loading import load_config
from jagline.trainer import Predictor, export, train
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import FIXTURES, click_rows, finish, jagline_command, jobs, start
from support.kafka import Cluster

TO_THE_END = "data.stream.kafka.stop_at_end=true"
SMALL = ["train.batch_size=64", "train.tensorboard=false", "embedding.dim=8", "model.name=dlrm", TO_THE_END]


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster()) as running:
        yield running


def receipted(run, disposition="accepted"):
    """How often the receipts cover each row, by partition, offset and row of the message."""
    covered = Counter()
    for path in RunFolder(run).receipt_folder.iterdir():
        for receipt in map(json.loads, path.read_text().splitlines()):
            partition, *offset = map(int, receipt["lease_id"].split("/")[2:])
            if receipt["disposition"] == disposition:
                places = range(*receipt["offsets"])
                covered.update((partition, offset[0], at) if offset else (partition, at, 0) for at in places)
    return covered


def test_every_message_trains_once_through_kills_and_other_world_sizes(cluster, tmp_path):
    address = cluster.topic("clicks", partitions=5)
    config = jobs.write_job(tmp_path, data={"train": address, "stream": {"sample_rows": 200}}, train={"epochs": None})
    table = pq.read_table(tmp_path / "data")
    run = RunFolder(tmp_path / "run")
    keys = ["checkpoint.every_steps=3", "train.batch_size=32", "features.a_number.as_id=false"]
    command = jagline_command("train", config, *keys, "--out", run.path)
    sent = {}
    offsets = Counter()

    def send(first, stop):
        """Partitions 0 and 1 get JSON rows, 2 gets Arrow batches that steps cut in two, 3 arrays, and 4 nothing."""
        for at in range(first, stop, 100):
            rows = table.slice(at, 100)
            messages = [rows[:20].to_pylist(), [None, *rows[20:30].to_pylist()], [rows[30:90]], [rows[90:].to_pylist()]]
            for partition, values in enumerate(messages):
                cluster.send(address, partition, values)
                for value in values:
                    objects = [value] if isinstance(value, dict) else value or []
                    for row, cells in enumerate(objects if isinstance(objects, list) else objects.to_pylist()):
                        sent[partition, offsets[partition], row] = int(cells["a_number"])
                    offsets[partition] += 1

    def saved_rows():
        return run.latest(tensors=False).progress.rows if run.checkpoints() else 0

    def kill_after(rows, ranks):
        trainer = start([*command, "--nproc", ranks], env={"SPY_LOG": str(tmp_path / "unused")})
        jobs.wait_for(lambda: saved_rows() >= rows, trainer)
        for process in [*psutil.Process(trainer.pid).children(recursive=True), trainer]:
            process.kill()
        finish(trainer, expect=-signal.SIGKILL)

    send(0, 400)
    kill_after(150, ranks=2)
    send(400, 800)
    kill_after(500, ranks=1)
    send(800, 1200)
    before = receipted(run.path).keys()
    saved = saved_rows()
    finish(start([*command, TO_THE_END, "--nproc", 3], env={"SPY_LOG": str(tmp_path / "log")}))

    assert len(sent) == 1200 and receipted(run.path) == Counter(sent.keys()) and audit(run)["ok"]
    resumed = [row for step in jobs.spied_rows(tmp_path / "log") for row in step]
    assert len(set(resumed)) == len(resumed) == 1200 - saved and saved >= 500
    assert {sent[place] for place in sent.keys() - before} <= set(resumed)
    stored = Offsets.from_dict(run.metrics()["train"]["stream"]["kafka"]).topics["clicks"]
    assert stored == {partition: Position(offsets[partition]) for partition in range(5)}


def test_a_bad_message_is_named_and_then_skipped_and_the_model_learns(cluster, tmp_path, caplog):
    caplog.set_level("WARNING", "jagline")
    address = cluster.topic("events", partitions=2)
    rows = click_rows(5000).drop_columns("bought")
    objects = [{key: value for key, value in row.items() if value is not None} for row in rows.to_pylist()]
    for row in objects:
        row["context"] = {"city": row.pop("city")} if "city" in row else None
    good = objects[0]
    bad = {
        "Column 'price': 'cheap' is not a number": good | {"price": "cheap"},
        "neither JSON nor an Arrow": b"\x80garbage",
        "schema registry": b"\0\0\0\0\x07avro",
        "must be a JSON object": [1, 2],
        "the label 7": good | {"clicked": 7},
        "the unknown 'prise' is there": {"prise" if key == "price" else key: value for key, value in good.items()},
        "for any other of the model's": {"heartbeat": 1},
        "not valid Arrow data": b"\xff\xff\xff\xff\x10\0\0\0cut short",
        "has no column": rows[:3].select(["user_id"]),
    }
    sample = ["data.stream.sample_rows=1500", *SMALL]
    cluster.send(address, 0, objects[:2500])
    cluster.send(address, 1, objects[2500:4990])
    run = tmp_path / "run"
    train(None, [*sample, "train.max_steps=3"], data=address, label="clicked", out=run)
    cluster.send(address, 1, bad.values())
    cluster.send(address, 1, [good | {"user_id": "guest", "price": "1.5"}, *objects[4990:]])

    with pytest.raises(UserError, match=r"partition 1, offset 2490 of kafka://.*/events is bad. Column 'price'"):
        train(None, sample, data=address, label="clicked", out=run)
    assert RunFolder(run).latest().progress.rows > 2490  # what came before it is saved
    keys = [*sample, "data.on_error=skip", f"publish.to={tmp_path / 'published'}"]
    metrics = train(None, keys, data=address, label="clicked", out=run)
    for offset, problem in enumerate(bad, 2490):
        assert any(f"partition 1, offset {offset} " in line and problem in line for line in caplog.messages), problem
    assert {offset for _, offset, _ in receipted(run, "skipped")} == set(range(2490, 2499))
    assert metrics["train"]["rows"] == 5001 and audit(RunFolder(run))["ok"] and metrics["publish"]["published"]

    export(run, out=tmp_path / "bundle")
    scores = Predictor.load(tmp_path / "bundle").predict(objects[:1000])
    clicked = rows["clicked"].to_numpy()[:1000] == 1
    assert scores[clicked].mean() - scores[~clicked].mean() > 0.2


def test_offsets_that_are_gone_are_an_error_and_a_warm_start_goes_on_from_its_parent(cluster, tmp_path):
    address = cluster.topic("short", partitions=1)
    rows = click_rows(300).select(["user_id", "price", "clicked"])
    job = {"data": address, "label": "clicked"}
    cluster.send(address, 0, [rows[:200]])
    with pytest.raises(KeyboardInterrupt):
        train(None, SMALL, **job, out=tmp_path / "first", callbacks=[jobs.Terminate(after_step=1)])
    assert train(None, SMALL, **job, out=tmp_path / "first")["train"]["rows"] == 200
    cluster.send(address, 0, [rows[200:]])
    warm = [*SMALL, f"train.warm_start={tmp_path / 'first'}"]
    assert train(None, warm, **job, out=tmp_path / "second")["train"]["rows"] == 100

    with closing(Cluster()) as other, pytest.raises(UserError, match="has offsets of the Kafka cluster"):
        train(None, [*SMALL, "train.epochs=2"], data=other.topic("short", 1), label="clicked", out=tmp_path / "first")
    for number in range(7):
        cluster.send(address, 0, [{"user_id": 1, "price": 1.0, "clicked": number % 2, "padding": "x" * 900_000}])
    with pytest.raises(UserError, match=r"Partition 0 of .* must go on at offset 1, but the broker has deleted"):
        train(None, [*SMALL, "train.epochs=2"], **job, out=tmp_path / "first")
    assert train(None, [*warm, "data.stream.kafka.start=earliest"], **job, out=tmp_path / "third")["train"]["rows"] < 7


def test_a_reader_that_falls_behind_or_loses_its_broker_says_so(cluster, monkeypatch):
    def failure(address, then=lambda: None):
        data = load_config(None, ["data.stream.idle_timeout=1"]).data
        with closing(KafkaInlet(Topic(address, data.stream.kafka), data, rank=0, ranks=1)) as inlet:
            inlet.start({0: Position(0)}, {}, None)
            then()
            jobs.wait_for(lambda: inlet.ended)
            return inlet.failure

    monkeypatch.setattr("jagline.batches.stream.kafka.topic._REPLY_SECONDS", 1.0)
    overrun = cluster.topic("overrun", partitions=1)
    for _ in range(7):
        cluster.send(overrun, 0, [b"x" * 900_000])
    assert "must go on at offset 0, but the broker has deleted" in failure(overrun)
    quiet = cluster.topic("quiet", partitions=1)
    assert failure(quiet) is None
    try:
        assert "Cannot reach" in failure(quiet, then=lambda: cluster.set_down(True))
    finally:
        cluster.set_down(False)


def test_a_rank_takes_its_share_of_new_partitions(cluster, monkeypatch):
    monkeypatch.setattr("jagline.batches.stream.kafka.inlet._NEW_PARTITIONS_SECONDS", 0.1)
    address = cluster.topic("grown", partitions=4)
    for partition in range(4):
        cluster.send(address, partition, [b'{"id": %d}\n{"id": %d}\n' % (partition, 10 + partition)])
    data = load_config(None, ["data.stream.idle_timeout=null"]).data
    with closing(KafkaInlet(Topic(address, data.stream.kafka), data, rank=1, ranks=2)) as inlet:
        inlet.validate = lambda batch, _: batch["id"].to_pylist()
        known = {0: Position(0), 1: Position(0)}  # as if the topic had these two when the job started
        inlet.start(known, {}, JsonColumns(["id"], [], [], Contract()))
        assert [inlet.take(60).payload for _ in range(2)] == [[1, 11], [3, 13]]


def test_wrong_addresses_and_settings(cluster, tmp_path):
    (tmp_path / "client.properties").write_text("# a comment\nsasl.password=hunter2\nsecurity.protocl=ssl\n")
    empty = cluster.topic("empty", partitions=1)
    cases = [
        (f"kafka://{cluster.brokers}/absent", [], "Unknown topic"),
        (f"kafka://me:hunter2@{cluster.brokers}/empty", [], "is not a Kafka address"),
        (empty, [f"data.stream.kafka.properties={tmp_path / 'client.properties'}"], "security.protocl"),
        (empty, ["data.where=price > 1"], "data.where is for files and tables"),
        (empty, [TO_THE_END], "ended without a row"),
    ]
    for address, keys, message in cases:
        with pytest.raises(UserError, match=message) as refusal:
            train(None, keys, data=address, label="clicked", out=tmp_path / "run")
        assert "hunter2" not in str(refusal.value)


def test_stored_offsets_open():
    stored = json.loads((FIXTURES / "kafka_offsets_1.json").read_text())
    assert Offsets.from_dict(stored) == Offsets("cluster-a", {"clicks": {0: Position(120), 1: Position(7, 30)}})
    with pytest.raises(UserError, match="newer jagline"):
        Offsets.from_dict(stored | {"format": 2})
