"""A pipeline on 1 and 10 million events: its CPU time and memory, and `POST /recommend` on a million items."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from common import REPEATS, Result, scaled
from jobs import finish, start
from serving import post, server_on

_EVENTS_PER_USER = 20
_EVENTS_PER_ITEM = 10
_AISLE = 50  # items
_REQUESTS = 300
_MOST_GIGABYTES = 6  # for the whole process at 10 million events, as docs/retrieval.md states


def write_log(path: Path, events: int) -> np.ndarray:
    """Over a year, users walk along aisles and pick from a long tail. Returns some of their histories."""
    random = np.random.default_rng(0)
    shape = events // _EVENTS_PER_USER, _EVENTS_PER_USER
    items = events // _EVENTS_PER_ITEM
    aisles = (items // _AISLE * random.random((shape[0], 1)) ** 2).astype(np.int64) * _AISLE
    walks = aisles + random.integers(0, 3, shape).cumsum(1) % _AISLE
    histories = np.where(random.random(shape) < 0.5, walks, (items * random.random(shape) ** 1.5).astype(np.int64))
    times = 1_700_000_000 + np.sort(random.integers(0, 365 * 86_400, shape), 1)
    users = np.repeat(np.arange(shape[0]), shape[1])
    pq.write_table(pa.table({"user": users, "item": histories.ravel(), "time": times.ravel()}), path)
    return histories[:_REQUESTS]


def jagline(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak gigabytes."""
    _, usage = finish(start(["-P", "-m", "jagline.trainer", *arguments]))
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def latency(bundle: Path, histories: np.ndarray, items: int) -> Result:
    bodies = [orjson.dumps({"history": history}) for history in histories.tolist()]
    medians = []
    slowest = []
    with server_on(bundle) as connect:
        for _ in range(REPEATS):
            connection = connect()
            seconds = []
            for body in bodies:
                began = time.perf_counter()
                post(connection, "/recommend", body)
                seconds.append(time.perf_counter() - began)
            medians.append(1e3 * median(seconds))
            slowest.append(1e3 * np.percentile(seconds, 99))
    title = f"`/recommend` through a whole pipeline on {items:,} items, p50"
    return Result(title, medians, " ms", at_most=20, detail=f"p99 {median(slowest):.1f} ms")


def measure(folder: Path) -> Iterator[Result]:
    """Both jobs train for one epoch, where the default would give the small log more and so flatter the ratio.

    Nothing validates, so that no source is dropped and the server runs them all.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    sizes = scaled(1_000_000), scaled(10_000_000)
    costs = []
    for events in sizes:
        log = folder / f"walks-{events}.parquet"
        run = log.with_suffix("")
        histories = write_log(log, events)
        keys = ["train.epochs=1", "train.device=cpu", "data.valid_ratio=0"]
        costs.append(
            jagline("train", *keys, "--events", log, "--user=user", "--item=item", "--time=time", "--out", run)
        )
    (small_seconds, small_peak), (seconds, peak) = costs
    title = f"A pipeline's CPU time, {sizes[1]:,} events against {sizes[0]:,}"
    yield Result(title, [seconds / small_seconds], at_most=12, detail=f"{seconds:,.0f} against {small_seconds:,.0f} s")
    yield Result("Its peak memory", [peak], " GB", at_most=_MOST_GIGABYTES, detail=f"against {small_peak:.1f} GB")
    jagline("export", run, "--out", folder / "walks-bundle")
    yield latency(folder / "walks-bundle", histories, sizes[1] // _EVENTS_PER_ITEM)
