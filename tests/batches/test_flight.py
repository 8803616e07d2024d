import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.producer import BatchRefused, StreamClosed, StreamLost, StreamProducer
from jagline.batches.stream.wire import Address, Connection, Unreachable, pack, write_batch
from jagline.configs.common.errors import UserError
from jagline.configs.stream import StreamConfig

pytestmark = pytest.mark.timeout(60)

ANY_PORT = "flight://127.0.0.1:0"

PRODUCER = """
import sys
import pyarrow as pa
from jagline.batches.stream.producer import StreamClosed, StreamProducer

name, count = sys.argv[1], int(sys.argv[2])
try:
    with StreamProducer() as producer:
        for number in range(count):
            producer.send(pa.table({"n": [number] * 50}), name.encode())
            print(number, flush=True)
except StreamClosed:
    pass
assert "torch" not in sys.modules
"""


@pytest.fixture
def stack(monkeypatch):
    for name in ("JAGLINE_STREAM", "JAGLINE_STREAM_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    def start(ranks=1, address=ANY_PORT, **options):
        config = StreamConfig(**{"producer_timeout": 2.0, **options})
        endpoints = [stack.enter_context(StreamEndpoint(address, config, rank)) for rank in range(ranks)]
        for endpoint in endpoints:
            endpoint.announce([endpoint.address for endpoint in endpoints])
        return endpoints

    return start


@pytest.fixture
def spawn(stack, monkeypatch):
    def spawn(address, name, count):
        monkeypatch.setenv("JAGLINE_STREAM", address)
        command = [sys.executable, "-c", PRODUCER, name, str(count)]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    return spawn


def rows(number, count=3):
    return pa.record_batch({"n": np.full(count, number)})


def number(item):
    return item.batch["n"][0].as_py()


def lockstep(endpoints):
    """Takes as a trainer does: at most one batch per rank and step, until every rank has ended."""
    while not all(endpoint.ended for endpoint in endpoints):
        for rank, endpoint in enumerate(endpoints):
            if item := endpoint.take(0.01):
                yield rank, item


def numbers(endpoints):
    return sorted(number(item) for _, item in lockstep(endpoints))


def until(condition):
    while not condition():
        time.sleep(0.01)


def unused_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"flight://127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_every_acknowledged_batch_is_taken_once_though_a_producer_is_killed(start, spawn):
    endpoints = start(2, producers=2, queue_batches=2)
    steady = spawn(endpoints[0].address, "steady", 150)
    doomed = spawn(endpoints[0].address, "doomed", 10**6)
    taken = {b"steady": [], b"doomed": []}
    ranks = set()
    for rank, item in lockstep(endpoints):
        assert item.sequence == number(item)
        taken[item.metadata].append(number(item))
        ranks.add((rank, item.metadata))
        if len(taken[b"doomed"]) == 40:
            doomed.kill()
    acknowledged = len(doomed.stdout.read().split())
    assert steady.wait() == 0 and sorted(taken[b"steady"]) == list(range(150))
    # The batch in flight may have been queued without its producer living to say so.
    assert sorted(taken[b"doomed"]) in (list(range(acknowledged)), list(range(acknowledged + 1)))
    assert len(ranks) == 4
    assert [endpoint.reason for endpoint in endpoints] == ["1 of 2 producers died, and none is left"] * 2


def test_a_producer_exits_cleanly_when_the_trainer_stops_early(start, spawn):
    endpoints = start(2, queue_batches=1)
    process = spawn(endpoints[0].address, "endless", 10**6)
    until(lambda: all(endpoint.queued for endpoint in endpoints))
    for endpoint in reversed(endpoints):
        endpoint.close()
    assert process.wait(20) == 0 and process.stdout.read().split() == ["0", "1"]


def test_tables_frames_and_changing_schemas_arrive_intact(start):
    (endpoint,) = start()
    lists = pa.array([[2**64 - 1], None, [], [0, 5]], pa.list_(pa.uint64()))
    table = pa.table({"ids": lists, "word": pa.array(["a", None, "é", "a"]).dictionary_encode()})
    chunked = pa.concat_tables([table.slice(1), table])
    with StreamProducer(endpoint.address) as producer:
        producer.send(chunked, b"\x00\xff!")
        producer.send(table.slice(0, 0))
        producer.send(pd.DataFrame({"x": [0.5, 1.5]}, index=[7, 9]))
        with pytest.raises(BatchRefused, match="it is a list"):
            producer.send([1, 2])
    first, second = (item for _, item in lockstep([endpoint]))
    assert (first.batch.to_pydict(), first.metadata) == (chunked.to_pydict(), b"\x00\xff!")
    assert first.batch["ids"].values.to_numpy().flags.aligned
    assert second.batch.to_pydict() == {"x": [0.5, 1.5]}
    assert (endpoint.reason, endpoint.producers) == ("all producers closed", {producer.id: "closed"})
    with pytest.raises(StreamClosed):
        producer.send(table)


@pytest.mark.slow
@pytest.mark.parametrize("bound", [{"queue_batches": 2}, {"queue_bytes": 20_000}])
def test_a_full_queue_blocks_its_producer_who_is_neither_dead_nor_idle(start, bound):
    (endpoint,) = start(producer_timeout=1.0, idle_timeout=1.0, **bound)

    def produce():
        with StreamProducer(endpoint.address) as producer:
            for index in range(5):
                producer.send(rows(index, 1000))

    with ThreadPoolExecutor() as pool:
        producing = pool.submit(produce)
        until(lambda: endpoint.queued == 2)
        time.sleep(1.4)
        assert (endpoint.queued, endpoint.reason, producing.done()) == (2, None, False)
        assert numbers([endpoint]) == list(range(5))
        producing.result()


def test_a_full_rank_does_not_starve_an_empty_one(start):
    stuck, hungry = start(2, queue_batches=1)
    with StreamProducer(stuck.address) as producer:
        for index in range(3):
            producer.send(rows(index))
            if index:
                assert number(hungry.take(0)) == index
    assert numbers([stuck, hungry]) == [0]


def test_lost_requests_and_replies_repeat_no_batch(start, monkeypatch):
    endpoints = start(2, queue_batches=100)
    rng = random.Random(0)
    call = Connection.call
    late = []

    def flaky(connection, action, body, timeout):
        luck = rng.random() if action == "send" else 1
        if luck < 0.15:
            late.append((connection, body))
            raise Unreachable("the request is delayed")
        reply = call(connection, action, body, timeout)
        if luck < 0.3:
            raise Unreachable("the reply is lost")
        return reply

    monkeypatch.setattr(Connection, "call", flaky)
    with StreamProducer(endpoints[0].address) as producer:
        for index in range(25):
            producer.send(rows(index))
        for connection, body in late:
            with contextlib.suppress(UserError):
                call(connection, "send", body, 5)
    assert numbers(endpoints) == list(range(25))
    assert sum(endpoint.counters["retries"] for endpoint in endpoints) > len(late) > 0


def test_a_retry_that_overtakes_a_slow_check_is_queued_once(start):
    (endpoint,) = start()
    release = threading.Event()
    calls = []
    endpoint.validate = lambda batch, metadata: calls.append(1) or (len(calls) == 1 and release.wait(20))
    with StreamProducer(endpoint.address, request_timeout=0.3) as producer:
        producer.send(rows(0))
        release.set()
        until(lambda: endpoint.counters["retries"])
    assert numbers([endpoint]) == [0]


def test_nothing_is_acknowledged_after_the_end(start):
    (endpoint,) = start()
    entered = threading.Event()
    release = threading.Event()
    endpoint.validate = lambda batch, metadata: entered.set() or release.wait(20)
    with StreamProducer(endpoint.address) as producer, ThreadPoolExecutor() as pool:
        sending = pool.submit(producer.send, rows(0))
        entered.wait()
        endpoint.stop()
        assert endpoint.ended
        release.set()
        with pytest.raises(StreamClosed, match="stopped consuming"):
            sending.result()
    assert endpoint.take() is None


@pytest.mark.slow
def test_the_idle_timeout_waits_for_every_rank(start):
    first, second = start(2, idle_timeout=1.0)
    with StreamProducer(first.address) as producer:
        producer.send(rows(0))
        producer.send(rows(1))
        first.take()
        time.sleep(1.4)
        assert first.reason is None
        assert numbers([first, second]) == [1] and "idle_timeout" in second.reason
        with pytest.raises(StreamClosed, match="no batch came"):
            producer.send(rows(2))


def test_the_stream_waits_for_all_expected_producers(start):
    (endpoint,) = start(producers=2)
    StreamProducer(endpoint.address).close()
    assert endpoint.take(0.3) is None and not endpoint.ended
    with pytest.raises(ZeroDivisionError), StreamProducer(endpoint.address) as producer:
        producer.send(rows(1))
        producer.send(rows(1 // 0))
    assert numbers([endpoint]) == [1] and endpoint.reason.startswith("1 of 2 producers died")


def test_a_producer_waits_for_the_trainer_and_follows_it_through_a_restart(start):
    address = unused_address()
    with StreamProducer(address) as producer, ThreadPoolExecutor() as pool:
        sending = pool.submit(producer.send, rows(0))
        time.sleep(0.2)
        crashed = start(2, address)
        sending.result()
        for endpoint in crashed:
            endpoint._listener.close()  # gone without a word
            endpoint._listener.close = lambda: None
        crashed[0]._told.add(producer.id)
        sending = pool.submit(producer.send, rows(1))
        restarted = start(2, address)
        sending.result()
        producer.send(rows(2))
    assert [number(endpoint.take(0)) for endpoint in restarted] == [1, 2]


@pytest.mark.slow
def test_a_trainer_that_never_comes_or_vanishes_is_reported(start):
    with pytest.raises(UserError, match="No trainer answered"), StreamProducer(unused_address(), None, None, 0.2) as p:
        p.send(rows(0))
    (endpoint,) = start()
    with StreamProducer(endpoint.address, retry_timeout=0.2) as producer:
        producer.send(rows(0))
        endpoint._listener.close()
        endpoint._listener.close = lambda: None
        endpoint._told.add(producer.id)
        with pytest.raises(StreamLost, match="no longer answers"):
            producer.send(rows(1))


def test_refused_batches_go_back_to_their_sender(start):
    (endpoint,) = start(max_batch_bytes=10_000)

    def validate(batch, metadata):
        if "n" not in batch.schema.names:
            raise UserError("The batch has no column 'n'.")
        return 10 // batch["n"][0].as_py()

    endpoint.validate = validate
    offsets = pa.py_buffer(np.array([0, 2], np.int32))
    broken = pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(b"\xff\xfe")])
    bad = {
        "has no column 'n'": pa.table({"m": [1]}),
        "ZeroDivisionError": rows(0),
        "max_batch_bytes": rows(1, 5000),
        "not valid Arrow data": pa.record_batch({"n": broken}),
    }
    with StreamProducer(endpoint.address) as producer:
        for message, batch in bad.items():
            with pytest.raises(BatchRefused, match=message):
                producer.send(batch)
            producer.send(rows(5))
    assert [item.payload for _, item in lockstep([endpoint])] == [2] * 4


def test_the_endpoint_survives_malformed_requests(start):
    (endpoint,) = start(max_batch_bytes=10_000)
    connection = Connection(Address.parse(endpoint.address), None, None, "")
    run = connection.call("hello", pack({"producer": "raw"}), 5)["run"]
    good = write_batch(rows(1)).to_pybytes()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows(0).schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_batch(rows(0, 100_000))

    def send(sequence, data, metadata=0):
        header = {"run": run, "producer": "raw", "sequence": sequence, "metadata": metadata}
        return connection.call("send", pack(header, data), 5)

    oversized = [write_batch(rows(0, 5000)), sink.getvalue(), write_batch(pa.record_batch({"n": pa.nulls(10**6)}))]
    for sequence, data in enumerate([b"", b"junk" * 9, good[:-20], good[:-8] + good, *oversized]):
        assert send(sequence, data)["status"] == "refused"
    assert send(20, good, metadata=10**6)["status"] == "refused"
    future = json.dumps({"version": 2}).encode()
    for body in (b"", b"\x02\0\0\0[]", pack({"run": run}), len(future).to_bytes(4, "little") + future):
        with pytest.raises(UserError, match=r"StreamProducer|version 2"):
            connection.call("send", body, 5)
    assert send(21, good)["status"] == "queued" and endpoint.queued == 1
    connection.call("leave", pack({"producer": "raw", "failed": False}), 5)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "trainer.invalid"])
def test_any_address_but_loopback_needs_a_token(stack, monkeypatch, host):
    monkeypatch.setattr("jagline.batches.stream.server._Actions", lambda *_, **__: pytest.fail("it bound"))
    with pytest.raises(UserError, match=r"needs a token.*MY_SECRET"):
        StreamEndpoint(f"flight://{host}:0", StreamConfig(token_variable="MY_SECRET"))


def test_bad_addresses_and_options_are_refused(start):
    for address in ("127.0.0.1:1", "flight://127.0.0.1", "flight://127.0.0.1:99999", "flight://127.0.0.1:1/x"):
        with pytest.raises(UserError, match="not a stream address"):
            StreamEndpoint(address)
    with pytest.raises(UserError, match="port is free"):
        StreamEndpoint(start()[0].address)
    with pytest.raises(UserError, match="Give all three"):
        StreamEndpoint("flight+tls://127.0.0.1:0")
    with pytest.raises(UserError, match="JAGLINE_STREAM"):
        StreamProducer()


@pytest.mark.slow
def test_every_rank_checks_the_token(start, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "sésame\n")
    endpoints = start(2, token_variable="MY_SECRET")
    for endpoint, token in zip(endpoints * 2, [None, None, "sesame", "sesame"], strict=True):
        with pytest.raises(UserError, match="refused the token"), StreamProducer(endpoint.address, token) as producer:
            producer.send(rows(9))
    monkeypatch.setenv("JAGLINE_STREAM_TOKEN", "sésame\n")
    with StreamProducer(endpoints[0].address) as producer:
        producer.send(rows(0))
        producer.send(rows(1))
    assert numbers(endpoints) == [0, 1]


@pytest.mark.slow
def test_a_sender_with_a_wrong_token_costs_no_memory(stack):
    script = (
        "import sys\n"
        "from jagline.batches.stream.endpoint import StreamEndpoint\n"
        f"print(StreamEndpoint('{ANY_PORT}').address, flush=True)\n"
        "for _ in sys.stdin: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"JAGLINE_STREAM_TOKEN": "right"}
    trainer = stack.enter_context(subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes))
    connection = Connection(Address.parse(trainer.stdout.readline().strip()), "wrong", None, "")

    def peak_kib():
        print(file=trainer.stdin, flush=True)
        return int(trainer.stdout.readline())

    before = peak_kib()
    for size in (50 << 20, 200 << 20):  # within the limit on a batch, and past it
        with pytest.raises(UserError, match="refused the token"):
            connection.call("send", bytes(size), 30)
    assert peak_kib() - before < 30 << 10


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(start, tmp_path):
    for name in ("ours", "other"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=trainer "
        command += f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_certificate": str(tmp_path / "ours.pem"), "tls_key": str(tmp_path / "ours.key")}
    endpoints = start(2, "flight+tls://127.0.0.1:0", **files)
    address = endpoints[0].address
    with pytest.raises(UserError, match="tls_roots"), StreamProducer(address, None, tmp_path / "other.pem") as producer:
        producer.send(rows(9))
    with StreamProducer(address, tls_roots=tmp_path / "ours.pem") as producer:
        producer.send(rows(0))
        producer.send(rows(1))
    assert numbers(endpoints) == [0, 1]
