"""Reads each user's events in order, a few whole users at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.database import chunks
from jagline.batches.events.log import EVENT_ORDER
from jagline.batches.keys.grouping import run_starts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@dataclass
class Histories:
    """User `i` owns the rows `starts[i]:starts[i] + lengths[i]` of `events`, oldest first."""

    bucket: int
    events: pa.RecordBatch
    starts: np.ndarray
    lengths: np.ndarray

    def count(self, marked: np.ndarray) -> np.ndarray:
        """Returns how many of each user's events are marked."""
        return np.add.reduceat(marked.astype(np.int64), self.starts)

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.events[name].to_numpy(zero_copy_only=False))

    def filtered(self, kept: np.ndarray) -> "Histories":
        """Returns the histories with only the `kept` events, and without the users who have none of those."""
        lengths = self.count(kept)
        lengths = lengths[lengths > 0]
        return Histories(self.bucket, self.events.filter(kept), offsets_of(lengths)[:-1], lengths)

    def items(self, starts: np.ndarray, lengths: np.ndarray) -> pa.LargeListArray:
        """Returns these runs of events as lists of item keys."""
        return lists_of(self.events["item_key"].view(pa.int64()), starts, lengths)


def lists_of(values: pa.Array, starts: np.ndarray, lengths: np.ndarray) -> pa.LargeListArray:
    """Returns a list for each of these runs of `values`."""
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values.take(ranges(starts, lengths)))


def histories(
    connection: "DuckDBPyConnection", columns: Sequence[str], bucket: str, condition: str
) -> Iterator[Histories]:
    """Yields the users who meet the SQL `condition`, ordered by the SQL expression `bucket` and then by key.

    Each chunk lies in one bucket. It has the keys, times, ties and parts of the log's copy, and the other `columns`.
    """
    selected = ", ".join(["user_key", "item_key", "time", "tie", "part", *columns])
    query = f"""
        SELECT {bucket} AS bucket, {selected} FROM events
        WHERE {condition} ORDER BY bucket, user_key, part, {EVENT_ORDER}
    """
    waiting: list[pa.RecordBatch] = []  # the events of the last user so far, who may have more in the next chunk
    for chunk in chunks(connection, query):
        users = chunk["user_key"].to_numpy()
        last_user_start = int(run_starts(users)[-1])
        if last_user_start or (waiting and waiting[0]["user_key"][0].as_py() != users[0]):
            yield from _by_bucket(pa.concat_batches([*waiting, chunk.slice(0, last_user_start)]))
            waiting = []
        waiting.append(chunk.slice(last_user_start))
    if waiting:
        yield from _by_bucket(pa.concat_batches(waiting))


def _by_bucket(events: pa.RecordBatch) -> Iterator[Histories]:
    buckets = events["bucket"].cast(pa.int64()).to_numpy()
    bounds = [*run_starts(buckets).tolist(), len(events)]
    for start, stop in pairwise(bounds):
        in_bucket = events.slice(start, stop - start)
        starts = run_starts(in_bucket["user_key"].to_numpy())
        yield Histories(int(buckets[start]), in_bucket, starts, np.diff(starts, append=len(in_bucket)))
