"""`jagline prepare` with the default keys: its CPU time against the latest release's, and how its costs grow."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import RELEASES, REPEATS, Result, ratios, scaled
from jobs import finish, release, start

_EVENTS_PER_USER = 10
_ITEMS = 100_000
_CHUNK_ROWS = 100_000


def write_log(path: Path, events: int) -> None:
    """Unsorted, over a year, with a long tail of items."""
    rng = np.random.default_rng(0)
    schema = pa.schema({"user": pa.int64(), "item": pa.int64(), "time": pa.timestamp("s")})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, events, _CHUNK_ROWS):
            rows = min(_CHUNK_ROWS, events - first)
            users = rng.integers(0, max(events // _EVENTS_PER_USER, 1), rows)
            items = (_ITEMS * rng.random(rows) ** 3).astype(np.int64)
            writer.write_table(
                pa.table([users, items, 1_700_000_000 + rng.integers(0, 365 * 86_400, rows)], schema=schema)
            )


def cost(log: Path, earlier: Path | None = None) -> tuple[float, float]:
    """CPU seconds and peak MiB, of a process of its own that runs this checkout or an `earlier` release."""
    out = log.with_suffix(".rows")
    flags = ["--events", str(log), "--user", "user", "--item", "item", "--time", "time", "--out", str(out)]
    _, usage = finish(start(["-P", "-m", "jagline.trainer", "prepare", *flags], release=earlier))
    shutil.rmtree(out)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(folder: Path) -> Iterator[Result]:
    sizes = scaled(1_000_000), scaled(10_000_000)
    logs = [folder / f"events-{size}.parquet" for size in sizes]
    for log, size in zip(logs, sizes, strict=True):
        write_log(log, size)
    turns = [[cost(log) for log in logs]]
    # The release takes minutes, so it has one turn, between those of this checkout.
    released_seconds, _ = cost(logs[1], release(folder, RELEASES[-1]))
    turns += [[cost(log) for log in logs] for _ in range(REPEATS - 1)]
    costs = np.array(turns)
    seconds = costs[:, 1, 0]
    yield Result(
        f"prepare's CPU time for {sizes[1]:,} events, against {RELEASES[-1]}'s",
        (seconds / released_seconds).tolist(),
        at_most=1 / 3,
        detail=f"{np.median(seconds):,.0f} against {released_seconds:,.0f} s",
    )
    for (small, large), name, unit, bound in zip(
        costs.T, ("CPU time", "peak memory"), ("s", "MiB"), (12, 1.5), strict=True
    ):
        detail = f"{np.median(large):,.0f} against {np.median(small):,.0f} {unit}"
        title = f"prepare's {name}, {sizes[1]:,} events against {sizes[0]:,}"
        yield Result(title, ratios(large.tolist(), small.tolist()), at_most=bound, detail=detail)
