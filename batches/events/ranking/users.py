"""The events of some whole users, in memory, by user and then by time."""

import numpy as np
import pyarrow as pa

from jagline.configs.common.hashing import mix, salted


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
        self._items, codes = np.unique(self.item_keys, return_inverse=True)
        self._stride = len(self) + 1
        self._by_item = np.sort(codes * self._stride + np.arange(len(self)))

    def __len__(self) -> int:
        return len(self.hashes)

    def with_item(self, keys: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many events of each range have that range's item, and the position of the last, if there is one."""
        if not len(self):
            return np.zeros_like(starts), np.zeros_like(starts)
        codes = np.minimum(np.searchsorted(self._items, keys), len(self._items) - 1)
        first, stop = (np.searchsorted(self._by_item, codes * self._stride + bound) for bound in (starts, stops))
        return (stop - first) * (self._items[codes] == keys), self._by_item[stop - 1] % self._stride

    def requests(self, by_event: bool) -> np.ndarray:
        """Each event's request: its own, or one for its user and time. No other event has a part in the number."""
        requests = mix(self.hashes + salted((self.times + 0).view(np.uint64), 0))  # adding 0 turns -0.0 into 0.0
        if not by_event:
            return requests
        ties = self.columns["tie"].to_numpy()
        repeats = np.arange(len(self)) - runs(requests, ties)[0]
        return mix(mix(requests + ties) + repeats.astype(np.uint64))
