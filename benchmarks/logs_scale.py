"""A pipeline on 1 and 10 million events: its CPU time and memory, and `POST /recommend` on a million items."""

import os
from collections.abc import Iterator
from pathlib import Path

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import Result, compared, scaled
from serving import recommend_latency

_EVENTS_PER_USER = 20
_EVENTS_PER_ITEM = 10
_ITEMS_PER_AISLE = 50
_REQUESTS = 300
_MOST_GIGABYTES = 6  # for the whole process at 10 million events, as docs/retrieval.md states


def write_log(path: Path, events: int) -> np.ndarray:
    """Writes a year's log, and returns some of its users' histories.

    Half of a user's events walk along one aisle of items, and the others are drawn from a long tail.
    """
    random = np.random.default_rng(0)
    user_count = events // _EVENTS_PER_USER
    shape = (user_count, _EVENTS_PER_USER)
    items = events // _EVENTS_PER_ITEM
    aisles = (items // _ITEMS_PER_AISLE * random.random((user_count, 1)) ** 2).astype(np.int64) * _ITEMS_PER_AISLE
    walks = aisles + random.integers(0, 3, shape).cumsum(1) % _ITEMS_PER_AISLE
    histories = np.where(random.random(shape) < 0.5, walks, (items * random.random(shape) ** 1.5).astype(np.int64))
    times = 1_700_000_000 + np.sort(random.integers(0, 365 * 86_400, shape), 1)
    users = np.repeat(np.arange(user_count), _EVENTS_PER_USER)
    pq.write_table(pa.table({"user": users, "item": histories.ravel(), "time": times.ravel()}), path)
    return histories[:_REQUESTS].copy()


def train_pipeline(log: Path, run: Path) -> jobs.Finished:
    """Trains for one epoch and without validation.

    The default would give the small log more epochs, which would flatter the ratio. Without validation, no source is
    dropped, so the server has to run them all.
    """
    keys = ["train.epochs=1", "train.device=cpu", "data.valid_ratio=0"]
    return jobs.jagline("train", *keys, "--events", log, "--user=user", "--item=item", "--time=time", "--out", run)


def measure(folder: Path) -> Iterator[Result]:
    os.environ["OMP_NUM_THREADS"] = "1"
    small_events = scaled(1_000_000)
    large_events = scaled(10_000_000)
    write_log(folder / "small-walks.parquet", small_events)
    histories = write_log(folder / "large-walks.parquet", large_events)
    small = train_pipeline(folder / "small-walks.parquet", folder / "small-walks")
    large = train_pipeline(folder / "large-walks.parquet", folder / "large-walks")

    title = f"A pipeline's CPU time, {large_events:,} events against {small_events:,}"
    yield compared(title, [large.cpu_seconds], [small.cpu_seconds], "s", at_most=12)
    detail = f"against {small.peak_bytes / 1e9:.1f} GB"
    yield Result("Its peak memory", [large.peak_bytes / 1e9], " GB", at_most=_MOST_GIGABYTES, detail=detail)

    jobs.jagline("export", folder / "large-walks", "--out", folder / "walks-bundle")
    title = f"`/recommend` through a whole pipeline on {large_events // _EVENTS_PER_ITEM:,} items"
    latency, _ = recommend_latency(title, folder / "walks-bundle", histories.tolist())
    yield latency
