"""Each user's events in order, a few whole users at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.log import EVENT_ORDER, chunks
from jagline.configs.common.grouping import run_starts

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
        """Per user, the marked events."""
        return np.add.reduceat(marked.astype(np.int64), self.starts)

    def items(self, starts: np.ndarray, lengths: np.ndarray) -> pa.LargeListArray:
        """These runs of events, as lists of item keys."""
        keys = self.events["item_key"].view(pa.int64()).take(ranges(starts, lengths))
        return pa.LargeListArray.from_arrays(offsets_of(lengths), keys)


def histories(
    connection: "DuckDBPyConnection", columns: Sequence[str], buckets: int = 1, rank: int = 0, ranks: int = 1
) -> Iterator[Histories]:
    """Users fall into `buckets` by their keys, and a rank takes every `ranks`-th bucket. A chunk lies in one bucket."""
    query = f"""
        SELECT user_key % {buckets} AS bucket, {", ".join(["user_key", "item_key", *columns])} FROM events
        WHERE bucket % {ranks} = {rank} ORDER BY bucket, user_key, part, {EVENT_ORDER}
    """
    waiting: list[pa.RecordBatch] = []  # the last user so far, who may have more events
    for chunk in chunks(connection, query):
        users = chunk["user_key"].to_numpy()
        last = int(run_starts(users)[-1])
        if last or (waiting and waiting[0]["user_key"][0].as_py() != users[0]):
            yield from _by_bucket(pa.concat_batches([*waiting, chunk.slice(0, last)]))
            waiting = []
        waiting.append(chunk.slice(last))
    if waiting:
        yield from _by_bucket(pa.concat_batches(waiting))


def _by_bucket(events: pa.RecordBatch) -> Iterator[Histories]:
    buckets = events["bucket"].cast(pa.int64()).to_numpy()
    bounds = [*run_starts(buckets).tolist(), len(events)]
    for start, stop in pairwise(bounds):
        own = events.slice(start, stop - start)
        starts = run_starts(own["user_key"].to_numpy())
        yield Histories(int(buckets[start]), own, starts, np.diff(starts, append=len(own)))
