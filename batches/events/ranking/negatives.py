"""Samples negatives: items that a user could have had in place of an event's item, but did not."""

import numpy as np
import pyarrow as pa

from jagline.batches.events.ranking.users import UserEvents
from jagline.batches.keys.hashing import salted

_ATTEMPTS = 12


class ItemsByAge:
    """The items, numbered in the order of their first events. Those that existed at any moment are thus a prefix."""

    def __init__(self, items: pa.Table) -> None:
        """Takes the result of `Interactions.items`."""
        table = items.sort_by([("since", "ascending"), ("item_key", "ascending")])
        self.keys = table["item_key"].to_numpy()
        self.since = table["since"].to_numpy()
        self.items = table["item"].combine_chunks()
        self._by_key = np.argsort(self.keys)
        self._sorted_keys = self.keys[self._by_key]

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        """Returns the number of each item key."""
        return self._by_key[np.searchsorted(self._sorted_keys, keys)]


def with_negatives(events: UserEvents, catalogue: ItemsByAge, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's event and item number. An event gets its own item and up to `count` others, oldest first.

    Negatives are drawn evenly from the items with an earlier event, except those that the user has at that very time.
    An item's first event gets no rows, since only a positive could ever have a count of 0.
    """
    event_items = catalogue.numbers(events.item_keys)
    available = np.searchsorted(catalogue.since, events.times)
    positions = np.flatnonzero(event_items < available)
    seeds = salted(events.requests(by_event=True)[positions], seed)
    chosen = np.full((len(positions), count), -1)
    unfinished = np.arange(len(positions))
    for attempt in range(_ATTEMPTS):
        pending = positions[unfinished]
        draws = salted(seeds[unfinished, None] + np.arange(count, dtype=np.uint64), attempt)
        draws = (draws % available[pending, None].astype(np.uint64)).view(np.int64)
        refused = draws == event_items[pending, None]
        # Where the user has several events at this time, none of their items may be a negative.
        shared = np.flatnonzero(events.moment_stops[pending] - events.moment_starts[pending] > 1)
        starts = events.moment_starts[pending[shared]].repeat(count)
        stops = events.moment_stops[pending[shared]].repeat(count)
        matches, _ = events.with_item(catalogue.keys[draws[shared].ravel()], starts, stops)
        refused[shared] = matches.reshape(-1, count) > 0
        draws[refused] = -1
        slots = chosen[unfinished]
        slots = np.sort(np.where(slots < 0, draws, slots), axis=1)
        slots[:, 1:][slots[:, 1:] == slots[:, :-1]] = -1  # An item that was drawn twice is drawn again.
        chosen[unfinished] = slots
        unfinished = unfinished[(slots < 0).any(1)]
        if not len(unfinished):
            break
    candidates = np.sort(np.column_stack([chosen, event_items[positions]]), axis=1)
    kept = (candidates >= 0) & (candidates[:, -2:-1] >= 0)  # An event without any negative gets no rows.
    return positions.repeat(np.count_nonzero(kept, axis=1)), candidates[kept]
