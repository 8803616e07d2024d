"""A server with a million items and a million users in its state: lists by user under a rule, and events taken."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from common import REPEATS, Result, free_port, scaled
from serving import Connect, post, server_on

from jagline.trainer import export, train

ITEMS = scaled(1_000_000)
USERS = scaled(1_000_000)
EVENTS_PER_USER = 3
CATEGORIES = max(ITEMS // 5000, 6)
START = 1_700_000_000
EVENTS_PER_POST = 100
_REQUESTS = 300
_WARM_UP_REQUESTS = 5


def _files(folder: Path) -> tuple[Path, Path]:
    """Writes a log and an item table.

    Every item has an event. A user keeps to one category, and favours its first items.
    """
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(USERS), EVENTS_PER_USER)
    ranks_in_category = (random.random(len(users)) ** 4 * (ITEMS // CATEGORIES)).astype(np.int64)
    items = ranks_in_category * CATEGORIES + users % CATEGORIES
    items[::EVENTS_PER_USER] = np.arange(USERS) % ITEMS
    log = {"user": users, "item": items, "time": START + random.integers(10**7, size=len(users))}
    table = {
        "item": np.arange(ITEMS),
        "category": np.char.add("aisle-", (np.arange(ITEMS) % CATEGORIES).astype(str)),
        "price": np.round(random.lognormal(3, 0.7, ITEMS), 2),
        "in_stock": random.random(ITEMS) < 0.9,
    }
    paths = folder / "shop-log.parquet", folder / "shop-items.parquet"
    for columns, path in zip((log, table), paths, strict=True):
        pq.write_table(pa.table(columns), path)
    return paths


def _first_two_categories(path: Path) -> pa.Table:
    table = pq.read_table(path)
    return table.filter(table["item"].to_numpy() % CATEGORIES < 2)


def _bundle(folder: Path, log: Path, items: Path) -> Path:
    """Exports the default pipeline with all of its sources. Only serving is timed, so it trains as little as will do.

    The rankers are trained on two categories. A warm start then counts the whole log, and keeps those rankers.
    """
    keys = ["train.max_steps=5", "train.tensorboard=false", "data.valid_ratio=0"]
    sample = {"events": _first_two_categories(log), "items": _first_two_categories(items)}
    train(None, keys, **sample, user="user", item="item", time="time", out=folder / "shop-parent")
    keys.append(f"train.warm_start={folder / 'shop-parent'}")
    if not train(None, keys, events=log, items=items, out=folder / "shop-run")["pipeline"]["ranker"]:
        raise RuntimeError("The pipeline has no ranker, and would be served faster than a real one.")
    export(folder / "shop-run", folder / "shop-bundle")
    return folder / "shop-bundle"


@contextmanager
def _valkey(folder: Path, program: str) -> Iterator[str]:
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--appendonly", "yes", "--save", ""]
    with subprocess.Popen([program, *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            next(line for line in server.stdout if "Ready to accept" in line)
            yield f"valkey://127.0.0.1:{port}"
        finally:
            server.kill()


def _list_milliseconds(connect: Connect, random: np.random.Generator, with_max_per: bool) -> np.ndarray:
    """Times requests for lists. Each has another user and another price, so no earlier answer can be reused."""
    connection = connect()
    seconds = []
    for user in random.integers(USERS, size=_WARM_UP_REQUESTS + _REQUESTS).tolist():
        where = {"in_stock": True, "price": {"max": random.uniform(10, 60)}}
        body = orjson.dumps({"user_id": user, "where": where, "max_per": {"category": 2} if with_max_per else None})
        start = time.perf_counter()
        answer = post(connection, "/recommend", body)
        seconds.append(time.perf_counter() - start)
        assert len(orjson.loads(answer)["items"]) == 10
    return 1e3 * np.array(seconds[_WARM_UP_REQUESTS:])


def _events_per_second(connect: Connect, random: np.random.Generator) -> float:
    """Returns the rate at which the server takes events from one client, which waits for each acknowledgement."""
    connection = connect()
    events = random.integers([USERS, ITEMS, 10**6], size=(100, EVENTS_PER_POST, 3)).tolist()
    rows = [
        [{"user": user, "item": item, "time": START + 10**7 + second} for user, item, second in batch]
        for batch in events
    ]
    bodies = [orjson.dumps({"rows": batch}) for batch in rows]
    start = time.perf_counter()
    added = sum(orjson.loads(post(connection, "/events", body))["added"] for body in bodies)
    return float(added / (time.perf_counter() - start))


def _figures(bundle: Path, log: Path, state: str, name: str) -> Iterator[Result]:
    random = np.random.default_rng(1)
    start = time.perf_counter()
    with server_on(bundle, "--events", str(log), "--state", state) as connect:
        loading = (
            f"{USERS * EVENTS_PER_USER:,} events loaded, and the server up, in {time.perf_counter() - start:.0f} s"
        )
        size = f"{ITEMS:,} items, {USERS:,} users"
        for rule, with_max_per in (("`where`", False), ("`where` and `max_per`", True)):
            turns = [_list_milliseconds(connect, random, with_max_per) for _ in range(REPEATS)]
            p50, p99 = np.percentile(turns, [50, 99], axis=1)
            yield Result(f"`/recommend` by user under {rule}, {name}, p50", p50, " ms", at_most=20, detail=size)
            yield Result(f"`/recommend` by user under {rule}, {name}, p99", p99, " ms", at_most=50)
        rates = [_events_per_second(connect, random) / 1e3 for _ in range(REPEATS)]
        yield Result(f"Events taken in batches of {EVENTS_PER_POST}, {name}", rates, "k/s", at_least=5, detail=loading)


def measure(folder: Path) -> list[Result]:
    """Measures the server on SQLite, and also on Valkey if `valkey-server` is on the PATH."""
    log, items = _files(folder)
    bundle = _bundle(folder, log, items)
    results = list(_figures(bundle, log, str(folder / "shop.db"), "SQLite"))
    if (program := shutil.which("valkey-server")) and find_spec("valkey"):
        with _valkey(folder, program) as url:
            results += _figures(bundle, log, url, "Valkey")
    return results
