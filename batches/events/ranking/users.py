"""The events of some whole users, in memory, by user and then by time."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.batches.events.ranking.search import search_ranges
from jagline.batches.keys.hashing import mix, salted


def runs(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, where its run of equal values starts, and where it stops."""
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(columns[0])]])
    lengths = np.diff(bounds)
    return np.repeat(bounds[:-1], lengths), np.repeat(bounds[1:], lengths)


class UserEvents:
    """What a user had done before some moment is a range of positions: from the user's first event up to a stop."""

    def __init__(self, events: pa.Table) -> None:
        """`events` is from `RankingLog.sorted_events`."""
        self.columns = {name: events[name].combine_chunks() for name in events.schema.names}
        self.hashes, self.item_keys, self.times = (
            self.columns[n].to_numpy() for n in ("user_hash", "item_key", "time")
        )
        self.user_starts, self.user_stops = runs(self.hashes)
        self.moment_starts, self.moment_stops = runs(self.hashes, self.times)

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def _by_item(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each user's positions by item and then in order; their items; and where each run of one item stops."""
        positions = np.lexsort((self.item_keys, self.user_starts))
        keys = self.item_keys[positions]
        return positions, keys, runs(self.hashes, keys)[1]

    def with_item(self, keys: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many events of each range have that range's item, and the position of the last, if there is one.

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
        """Each event's request: its own, or one for its user and time. No other event has a part in the number."""
        requests = mix(self.hashes + salted((self.times + 0).view(np.uint64), 0))  # adding 0 turns -0.0 into 0.0
        if not by_event:
            return requests
        ties = self.columns["tie"].to_numpy()
        repeats = np.arange(len(self)) - runs(requests, ties)[0]
        return mix(mix(requests + ties) + repeats.astype(np.uint64))
