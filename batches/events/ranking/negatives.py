"""Items that a user could have had in place of an event's, but did not."""

from typing import TYPE_CHECKING

import numpy as np

from jagline.batches.events.ranking.users import UserEvents
from jagline.configs.common.hashing import salted

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_ATTEMPTS = 12


class Catalogue:
    """The items in the order of their first events. Those of any moment lead it, whatever happens afterwards."""

    def __init__(self, database: "DuckDBPyConnection") -> None:
        query = "SELECT item_key, min(time) AS since, min(item) AS item FROM events GROUP BY 1 ORDER BY since, item_key"
        table = database.sql(query).to_arrow_table()
        self.keys, self.since = table["item_key"].to_numpy(), table["since"].to_numpy()
        self.items = table["item"].combine_chunks()
        self._by_key = np.argsort(self.keys)

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        return self._by_key[np.searchsorted(self.keys, keys, sorter=self._by_key)]


def with_negatives(events: UserEvents, catalogue: Catalogue, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's event, and its item's number. An event has its own item and up to `count` others, oldest first.

    They are drawn evenly from the items with an earlier event, less those that the user has at that very time. An
    item's first event gets no rows, since nothing but a positive would ever have a count of 0.
    """
    own, available = catalogue.numbers(events.item_keys), np.searchsorted(catalogue.since, events.times)
    positions = np.flatnonzero(own < available)
    seeds = salted(events.requests(by_event=True)[positions], seed)
    chosen = np.zeros((len(positions), count), np.int64)
    open_slots = np.ones(chosen.shape, bool)
    for attempt in range(_ATTEMPTS):
        rows, slots = np.nonzero(open_slots)
        at = positions[rows]
        draws = salted(seeds[rows] + slots.astype(np.uint64), attempt) % available[at].astype(np.uint64)
        hits = events.with_item(catalogue.keys[draws], events.moment_starts[at], events.moment_stops[at])[0]
        chosen[rows, slots] = np.where(hits > 0, -1, draws.astype(np.int64))
        changed = open_slots.any(1)
        ordered = np.sort(chosen[changed], axis=1)
        ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = -1
        chosen[changed] = ordered
        open_slots = chosen < 0
    candidates = np.sort(np.column_stack([chosen, own[positions]]), axis=1)
    rows, slots = np.nonzero((candidates >= 0) & ~open_slots.all(1, keepdims=True))
    return positions[rows], candidates[rows, slots]
