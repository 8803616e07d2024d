"""The items with the most training events, for everyone."""

import numpy as np

from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource, SourceOptions, TrainingEvents
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, Queries


class Popularity(CountedSource):
    """An item's score is its share of all training events. The catalogue has those counts, and is in their order."""

    @classmethod
    def fit(cls, events: TrainingEvents, options: SourceOptions) -> Arrays:
        return {}

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self.most_popular(len(queries), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self._shares(candidates)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self.most_popular(len(items), k, allowed)

    def most_popular(self, users: int, k: int, allowed: Allowed) -> Candidates:
        """The first `k` allowed items for each of so many users."""
        choices = len(self.catalogue) if allowed.items is None else len(allowed.items)
        if not choices:
            return Candidates.empty(users, k)
        places = np.tile(np.arange(k), (users, 1))
        if (excluded := allowed.excluded_places()) is not None:
            # An excluded place pushes back every entry from the number of free places before it onwards.
            gaps = excluded.matrix(choices)
            owners = np.repeat(np.arange(users), np.diff(gaps.indptr))
            free_before = gaps.indices - (np.arange(gaps.nnz) - gaps.indptr[owners])
            pushes = np.zeros((users, k + 1), np.int64)
            np.add.at(pushes, (owners, np.minimum(free_before, k)), 1)
            places += pushes.cumsum(1)[:, :k]
        inside = places < choices
        items = places if allowed.items is None else allowed.items[np.where(inside, places, 0)]
        items = np.where(inside, items, NO_ITEM)
        return Candidates(items, self._shares(items))

    def _shares(self, items: np.ndarray) -> np.ndarray:
        shares = self.catalogue.events[items] / max(self.catalogue.total_events, 1)
        return np.where(items == NO_ITEM, -np.inf, shares).astype(np.float32)
