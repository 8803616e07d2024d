"""The server over loopback, beside the bare Predictor on the same rows: one row, and 500 candidates."""

import http.client
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import torch
from common import REPEATS, Result, interleaved, ratios, scaled

from jagline.trainer import train
from jagline.trainer.serving import Predictor, export

Connect = Callable[[], http.client.HTTPConnection]
CANDIDATES = 500
CLIENTS = 16
_CALLS_PER_TURN = 10
ITEM_COLUMNS = ["item_id", *(f"item_{number}" for number in range(7)), "price", "rating"]


class _Case(NamedTuple):
    """A request, and the same rows as the Predictor takes them."""

    path: str
    body: bytes
    rows: list[dict[str, object]] | pa.Table
    at_most: float | None  # the target for the server's time over the Predictor's


def _rows(count: int) -> pa.Table:
    """Returns random rows with 16 IDs, 4 numbers and a history of 20 items."""
    rng = np.random.default_rng(0)
    columns = {
        name: rng.zipf(1.2, count) % 50_000
        for name in ["user_id", *(f"user_{number}" for number in range(7)), *ITEM_COLUMNS[:8]]
    }
    columns |= {name: rng.normal(size=count) for name in ("age", "spend", "price", "rating")}
    history = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 20, rng.zipf(1.2, count * 20) % 50_000)
    return pa.table({**columns, "history": history, "label": rng.integers(0, 2, count)})


def _bundle(folder: Path, rows: pa.Table) -> Path:
    config = {
        "features": {"user_*": {"type": "id"}, "item_*": {"type": "id"}, "history": {"table": "item_id"}},
        "sequences": {"history": {"columns": ["history"], "newest": "first"}},
        "embedding": {"dim": 16},
        "train": {"max_steps": 5, "batch_size": 1024, "tensorboard": False},
    }
    train(config, out=folder / "serving-run", data=rows, label="label")
    export(folder / "serving-run", folder / "serving-bundle")
    return folder / "serving-bundle"


@contextmanager
def server_on(bundle: Path, *options: str) -> Iterator[Connect]:
    """Runs `jagline serve` in a process of its own, and yields a function that opens a connection to it."""
    command = [sys.executable, "-P", "-m", "jagline.trainer", "serve", str(bundle), "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != "JAGLINE_SERVE_TOKEN"}
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        stack.callback(server.terminate)
        assert server.stdout is not None
        port = int(server.stdout.readline().rpartition(b":")[2])
        yield lambda: stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))


def post(connection: http.client.HTTPConnection, path: str, body: bytes) -> bytes:
    connection.request("POST", path, body)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise RuntimeError(content.decode())
    return content


def recommend_latency(title: str, bundle: Path, histories: list[list[int]]) -> tuple[Result, list[list[int]]]:
    """Times `POST /recommend` for each history. Returns the median latency, and the items that the server chose."""
    bodies = [orjson.dumps({"history": history}) for history in histories]
    medians = []
    tails = []
    with server_on(bundle) as connect:
        for _ in range(REPEATS):
            connection = connect()
            answers = []
            milliseconds = []
            for body in bodies:
                began = time.perf_counter()
                answers.append(post(connection, "/recommend", body))
                milliseconds.append(1e3 * (time.perf_counter() - began))
            medians.append(statistics.median(milliseconds))
            tails.append(np.percentile(milliseconds, 99))
    detail = f"p99 {statistics.median(tails):.1f} ms, on one thread"
    result = Result(f"{title}, p50", medians, " ms", at_most=20, detail=detail)
    return result, [orjson.loads(answer)["items"] for answer in answers]


def _timed(call: Callable[[], object], count: int) -> list[float]:
    """Returns the seconds of each of `count` calls, after two that warm up."""
    seconds = []
    for _ in range(count + 2):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[2:]


def _in_turns(calls: list[Callable[[], object]], count: int) -> list[list[float]]:
    """Returns the seconds of about `count` calls of each function.

    They take short turns, since a machine's speed can change within a second.
    """
    turns = [[_timed(call, _CALLS_PER_TURN) for call in calls] for _ in range(max(count // _CALLS_PER_TURN, 1))]
    return [list(chain(*side)) for side in zip(*turns, strict=True)]


def _summary(seconds: list[float]) -> str:
    p50, p99 = 1e3 * np.percentile(seconds, [50, 99])
    return f"p50 {p50:.2f} ms, p99 {p99:.2f} ms, {len(seconds) / sum(seconds):,.0f} requests/s"


def _concurrent_rate(connect: Connect, body: bytes, count: int) -> float:
    """Returns the requests per second when each of many clients sends this body `count` times."""

    def client(_: int) -> None:
        connection = connect()
        for _ in range(count):
            post(connection, "/predict", body)
        connection.close()

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return CLIENTS * count / (time.perf_counter() - start)


def _throughput(connect: Connect, predictor: Predictor, row: dict[str, object]) -> dict[str, list[float]]:
    """Returns single rows per second, from the server under many clients and from the bare Predictor."""
    return interleaved(
        {
            "server": partial(_concurrent_rate, connect, orjson.dumps({"rows": [row]}), scaled(100)),
            "bare": lambda: 1 / statistics.median(_timed(partial(predictor.predict, [row]), scaled(300))),
        }
    )


def _cases(table: pa.Table) -> dict[str, _Case]:
    first, *others = table.drop(["label"])[: CANDIDATES + 1].to_pylist()
    context = {name: value for name, value in first.items() if name not in ITEM_COLUMNS}
    candidates = [{name: row[name] for name in ITEM_COLUMNS} for row in others]
    rows = [context | candidate for candidate in candidates]
    arrow = pa.Table.from_pylist(rows)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, arrow.schema) as writer:
        writer.write_table(arrow)
    one_row = orjson.dumps({"rows": [first]})
    ranking = orjson.dumps({"context": context, "candidates": candidates, "top_k": 10})
    return {
        "1 row as JSON": _Case("/predict", one_row, [first], None),
        "500 candidates to rank": _Case("/rank", ranking, rows, 1.5),
        "500 rows as Arrow": _Case("/predict", sink.getvalue().to_pybytes(), arrow, 1.5),
        "500 rows as JSON": _Case("/predict", orjson.dumps({"rows": rows}), rows, 1.5),
    }


def measure(folder: Path) -> list[Result]:
    table = _rows(20_000)
    bundle = _bundle(folder, table)
    cases = _cases(table)
    predictor = Predictor.load(bundle)
    results = []
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # The server has one thread too.
        connect = stack.enter_context(server_on(bundle))
        for name, case in cases.items():
            calls = [partial(post, connect(), case.path, case.body), partial(predictor.predict, case.rows)]
            repeats = [_in_turns(calls, scaled(500 if len(case.rows) == 1 else 150)) for _ in range(REPEATS)]
            over_http, bare = (list(chain(*side)) for side in zip(*repeats, strict=True))
            detail = f"server {_summary(over_http)}; Predictor {_summary(bare)}"
            values = [statistics.median(served) / statistics.median(direct) for served, direct in repeats]
            results.append(Result(f"Server over Predictor time, {name}", values, at_most=case.at_most, detail=detail))
        rates = _throughput(connect, predictor, cases["1 row as JSON"].rows[0])
    detail = ", ".join(f"{side} {statistics.median(values):,.0f} rows/s" for side, values in rates.items())
    name = f"Server over Predictor throughput, single rows from {CLIENTS} clients"
    return [*results, Result(name, ratios(rates["server"], rates["bare"]), at_least=1.5, detail=detail)]
