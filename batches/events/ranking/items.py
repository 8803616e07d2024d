"""Finds what was known of an item at any moment. Its events are spread over all users, so DuckDB sorts them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.database import chunks
from jagline.batches.events.ranking.log import LABEL_MEAN
from jagline.batches.events.ranking.search import search_ranges

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

RECENT_EVENTS = 10


def write_timeline(database: "DuckDBPyConnection", path: Path, labelled: bool, rank: int = 0, ranks: int = 1) -> None:
    """Writes the events of this rank's items, each with its ordinal within its item and the mean label so far."""
    mean = f", {LABEL_MEAN.format('item_events')} AS label_mean" if labelled else ""
    database.sql(
        f"""
        SELECT item_key, time, row_number() OVER item_events - 1 AS ordinal {mean}
        FROM events WHERE item_key IS NOT NULL AND hash(item_key) % {ranks} = {rank}
        WINDOW item_events AS (PARTITION BY item_key ORDER BY time)
        """
    ).write_parquet(str(path))


@dataclass
class ItemStates:
    """The past of each row's item. A value is meaningless if the item had too few events for it."""

    counts: np.ndarray
    last_times: np.ndarray
    recent_since: np.ndarray  # the time of the `RECENT_EVENTS`-th last event
    label_means: np.ndarray | None


class ItemTimeline:
    """The view `timeline`, sorted by item and time, in memory-mapped files that the system pages in and out."""

    def __init__(self, database: "DuckDBPyConnection", scratch: Path) -> None:
        items = database.sql("SELECT item_key, count(*) FROM timeline GROUP BY 1 ORDER BY 1").to_arrow_table()
        self._keys = items[0].to_numpy()
        self._offsets = offsets_of(items[1].to_numpy())
        empty = database.sql("SELECT * EXCLUDE (item_key, ordinal) FROM timeline LIMIT 0").to_arrow_table()
        self._columns = {
            name: _mapped(scratch / f"timeline-{name}", empty[name].to_numpy().dtype, int(self._offsets[-1]) + 1)
            for name in empty.schema.names
        }
        for chunk in chunks(database, "SELECT * FROM timeline"):
            positions = self.ranges(chunk["item_key"].to_numpy())[0] + chunk["ordinal"].to_numpy()
            for name, column in self._columns.items():
                column[positions] = chunk[name].to_numpy(zero_copy_only=False)

    def ranges(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each item's events start and stop. An unknown item has an empty range."""
        starts = self._offsets[np.searchsorted(self._keys, keys, "left")]
        return starts, self._offsets[np.searchsorted(self._keys, keys, "right")]

    def before(self, starts: np.ndarray, stops: np.ndarray, times: np.ndarray) -> ItemStates:
        """Returns the state of each item strictly before its time. `starts` and `stops` come from `ranges`."""
        event_times = self._columns["time"]
        stops = search_ranges(event_times, starts, stops, times)
        means = self._columns.get("label_mean")
        return ItemStates(
            counts=stops - starts,
            last_times=event_times.take(stops - 1, mode="clip"),
            recent_since=event_times.take(stops - RECENT_EVENTS, mode="clip"),
            label_means=None if means is None else means.take(stops - 1, mode="clip"),
        )


def _mapped(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    with path.open("w+b") as file:
        # Without its blocks reserved, a mapped file on a full disk kills the process instead of raising an error.
        os.posix_fallocate(file.fileno(), 0, length * dtype.itemsize)
        return np.asarray(np.memmap(file, dtype, "r+", shape=length))
