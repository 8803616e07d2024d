"""`jagline prepare` with the default keys: how its CPU time and memory grow with ten times the events."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import REPEATS, Result, compared, scaled

_EVENTS_PER_USER = 10
_ITEMS = 100_000
_CHUNK_ROWS = 100_000


def write_log(path: Path, events: int) -> None:
    """Writes an unsorted log that spans a year, with a long tail of items."""
    rng = np.random.default_rng(0)
    schema = pa.schema({"user": pa.int64(), "item": pa.int64(), "time": pa.timestamp("s")})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, events, _CHUNK_ROWS):
            rows = min(_CHUNK_ROWS, events - first)
            users = rng.integers(0, max(events // _EVENTS_PER_USER, 1), rows)
            items = (_ITEMS * rng.random(rows) ** 3).astype(np.int64)
            times = 1_700_000_000 + rng.integers(0, 365 * 86_400, rows)
            writer.write_table(pa.table([users, items, times], schema=schema))


def prepare(log: Path) -> jobs.Finished:
    out = log.with_suffix(".rows")
    process = jobs.jagline("prepare", "--events", log, "--user=user", "--item=item", "--time=time", "--out", out)
    shutil.rmtree(out)
    return process


def measure(folder: Path) -> Iterator[Result]:
    small = scaled(1_000_000)
    large = scaled(10_000_000)
    logs = {events: folder / f"events-{events}.parquet" for events in (small, large)}
    for events, log in logs.items():
        write_log(log, events)
    turns = [{events: prepare(log) for events, log in logs.items()} for _ in range(REPEATS)]

    sizes = f"{large:,} events against {small:,}"
    seconds = ([turn[events].cpu_seconds for turn in turns] for events in (large, small))
    yield compared(f"prepare's CPU time, {sizes}", *seconds, "s", at_most=12)
    mebibytes = ([turn[events].peak_bytes / 2**20 for turn in turns] for events in (large, small))
    yield compared(f"prepare's peak memory, {sizes}", *mebibytes, "MiB", at_most=1.5)
