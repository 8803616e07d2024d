"""Items that a user could have had in place of an event's, but did not."""

import numpy as np
import pyarrow as pa

from jagline.batches.events.ranking.users import UserEvents
from jagline.batches.keys.hashing import salted

_ATTEMPTS = 12


class ItemsByAge:
    """The items in the order of their first events. Those of any moment lead it, whatever happens afterwards."""

    def __init__(self, items: pa.Table) -> None:
        """`items` is what `Interactions.items` gives."""
        table = items.sort_by([("since", "ascending"), ("item_key", "ascending")])
        self.keys = table["item_key"].to_numpy()
        self.since = table["since"].to_numpy()
        self.items = table["item"].combine_chunks()
        self._by_key = np.argsort(self.keys)
        self._sorted_keys = self.keys[self._by_key]

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        return self._by_key[np.searchsorted(self._sorted_keys, keys)]


def with_negatives(events: UserEvents, catalogue: ItemsByAge, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's event, and its item's number. An event has its own item and up to `count` others, oldest first.

    They are drawn evenly from the items with an earlier event, less those that the user has at that very time. An
    item's first event gets no rows, since nothing but a positive would ever have a count of 0.
    """
    event_items = catalogue.numbers(events.item_keys)
    available = np.searchsorted(catalogue.since, events.times)
    positions = np.flatnonzero(event_items < available)
    seeds = salted(events.requests(by_event=True)[positions], seed)
    chosen = np.full((len(positions), count), -1)
    unfinished = np.arange(len(positions))
    for attempt in range(_ATTEMPTS):
        at = positions[unfinished]
        draws = salted(seeds[unfinished, None] + np.arange(count, dtype=np.uint64), attempt)
        draws = (draws % available[at, None].astype(np.uint64)).view(np.int64)
        refused = draws == event_items[at, None]
        shared = np.flatnonzero(events.moment_stops[at] - events.moment_starts[at] > 1)  # other events have that time
        moments = events.moment_starts[at[shared]].repeat(count), events.moment_stops[at[shared]].repeat(count)
        refused[shared] = events.with_item(catalogue.keys[draws[shared].ravel()], *moments)[0].reshape(-1, count) > 0
        draws[refused] = -1
        slots = chosen[unfinished]
        slots = np.sort(np.where(slots < 0, draws, slots), axis=1)
        slots[:, 1:][slots[:, 1:] == slots[:, :-1]] = -1
        chosen[unfinished] = slots
        unfinished = unfinished[(slots < 0).any(1)]
        if not len(unfinished):
            break
    candidates = np.sort(np.column_stack([chosen, event_items[positions]]), axis=1)
    kept = (candidates >= 0) & (candidates[:, -2:-1] >= 0)  # an event without any negative gets no rows
    return positions.repeat(np.count_nonzero(kept, axis=1)), candidates[kept]
