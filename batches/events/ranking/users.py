"""The events of some whole users, in memory, by user and then by time."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.events.ranking.search import search_ranges
from jagline.batches.keys.hashing import mix, salted


def runs(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each position where its run of equal values starts, and where it stops."""
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(columns[0])]])
    lengths = np.diff(bounds)
    return np.repeat(bounds[:-1], lengths), np.repeat(bounds[1:], lengths)


class _ByItem(NamedTuple):
    """Each user's events, sorted by item and then by time."""

    positions: np.ndarray
    item_keys: np.ndarray
    run_stops: np.ndarray  # where the user's events with this item stop


class UserEvents:
    """The events of some whole users, from `RankingLog.sorted_events`.

    What a user had done before some moment is a range of positions, starting at that user's first event.
    """

    def __init__(self, events: pa.Table) -> None:
        self.columns = {name: events[name].combine_chunks() for name in events.schema.names}
        self.hashes = self.columns["user_hash"].to_numpy()
        self.item_keys = self.columns["item_key"].to_numpy()
        self.times = self.columns["time"].to_numpy()
        self.user_starts, self.user_stops = runs(self.hashes)
        self.moment_starts, self.moment_stops = runs(self.hashes, self.times)

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def _by_item(self) -> _ByItem:
        positions = np.lexsort((self.item_keys, self.user_starts))
        keys = self.item_keys[positions]
        _, run_stops = runs(self.hashes, keys)
        return _ByItem(positions, keys, run_stops)

    def with_item(self, keys: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many events in each range have that range's item, and the position of the last, if any.

        A range lies within one user's events.
        """
        counts = np.zeros_like(starts)
        last = np.zeros_like(starts)
        if not len(self) or not len(keys):
            return counts, last
        positions, sorted_keys, item_stops = self._by_item
        user_starts = self.user_starts.take(starts, mode="clip")
        user_stops = self.user_stops.take(starts, mode="clip")
        firsts = search_ranges(sorted_keys, user_starts, user_stops, keys)
        rows = np.flatnonzero((sorted_keys.take(firsts, mode="clip") == keys) & (firsts < user_stops))
        pair_events = firsts[rows], item_stops[firsts[rows]]
        stop = search_ranges(positions, *pair_events, stops[rows])
        counts[rows] = stop - search_ranges(positions, *pair_events, starts[rows])
        last[rows] = positions[stop - 1]
        return counts, last

    def requests(self, by_event: bool) -> np.ndarray:
        """Returns a request number for each event, or for each user and time. It depends on no other event."""
        requests = mix(self.hashes + salted((self.times + 0).view(np.uint64), 0))  # Adding 0 turns -0.0 into 0.0.
        if not by_event:
            return requests
        ties = self.columns["tie"].to_numpy()
        repeats = np.arange(len(self)) - runs(requests, ties)[0]
        return mix(mix(requests + ties) + repeats.astype(np.uint64))
