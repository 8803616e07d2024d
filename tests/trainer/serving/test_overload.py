"""Clients that stall or send too much, against servers that the tests start on loopback."""

import json
import resource
import socket
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from jagline.trainer.serving import Predictor
from jagline.trainer.serving.http.limits import Limits, Refusal
from jagline.trainer.serving.http.requests import PredictRequest

from support import FIXTURES, finish, jagline_command, start
from support.serving import client_for, serving

BUNDLE = FIXTURES / "bundle_format_1"
ROWS = json.loads((BUNDLE / "expected.json").read_text())["rows"]


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=10)


def test_idle_connections_and_huge_bodies_leave_the_server_well():
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (384, 384))

    process = start(jagline_command("serve", BUNDLE, "--port", 0), preexec_fn=few_files)
    try:
        url = process.stdout.readline().split()[-1]
        with ExitStack() as stack, client_for(url) as client:
            for _ in range(600):
                stack.enter_context(connect(url))
            for _ in range(100):
                stack.enter_context(connect(url)).sendall(b"\x00 not HTTP\r\n\r\n")
            assert client.get("/health", timeout=5).status_code == 200
            before = psutil.Process(process.pid).memory_info().rss
            body = b'{"rows":[' + b"{}," * 5_500_000 + b"{}]}"
            with ThreadPoolExecutor(8) as pool:
                assert set(pool.map(lambda _: client.post("/predict", content=body).status_code, range(8))) == {413}
            with suppress(FileNotFoundError), open(f"/proc/{process.pid}/status") as status:
                peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
                assert peak - before < 500e6
            assert client.post("/predict", json={"rows": ROWS}).status_code == 200
    finally:
        process.terminate()
    errors = finish(process).stderr
    assert "Traceback" not in errors and len(errors.splitlines()) <= 20


def test_a_connection_that_sends_no_whole_request_is_closed_but_a_slow_body_is_not():
    body = json.dumps({"rows": ROWS}).encode()
    with serving(BUNDLE, idle_seconds=0.3) as (client, server):
        client.get("/health")
        with connect(server.url) as silent, connect(server.url) as partial, connect(server.url) as slow:
            partial.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\n")
            slow.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body))
            for connection in (silent, partial):
                with suppress(ConnectionResetError):
                    assert connection.recv(1) == b""
            time.sleep(0.4)
            slow.sendall(body)
            assert slow.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
def test_a_connection_stays_open_between_requests_for_longer_than_a_new_one_may_idle():
    request = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    assert Limits().keep_alive_seconds > 60
    with serving(BUNDLE, idle_seconds=0.2, keep_alive_seconds=1.5) as (client, server):
        client.get("/health")
        with connect(server.url) as connection:
            for _ in range(2):
                connection.sendall(request)
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
                time.sleep(0.4)
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_json_is_measured_before_it_is_parsed():
    predictor = Predictor.load(BUNDLE)
    for start_, item, end in ((b"", b"{},", b"{}"), (b"", b"0,", b"0"), (b'{"tags":[', b"[],", b"[]]}")):
        body = b'{"rows":[' + start_ + item * 5_000_000 + end + b"]}"
        tracemalloc.start()
        with pytest.raises(Refusal, match="Split it"):
            PredictRequest.parse(body, Limits())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 50e6
    rows = [ROWS[0] | {"note": '\\"]},{' * 100 + "\\"}] * 10_000  # punctuation in text does not count
    assert len(predictor.predict(PredictRequest.parse(json.dumps({"rows": rows}).encode(), Limits()).rows)) == 10_000
