"""The same items for everyone: those with the most training events, or with the most of late."""

from functools import cached_property

import numpy as np

from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource, SourceOptions, TrainingEvents
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, Queries, among

# An event's weight halves with each such share of the log that comes after it.
_HALF_LIVES = (0.03, 0.005, 0.2)
_DECAY = 0.55  # with each later basket of the same user
_HEAD = 8
_FLOOR = 0.1  # of an even share. Below it, shares are all alike to the ranker


class Popularity(CountedSource):
    """An item's score is its share of all training events. The catalogue has those counts."""

    @classmethod
    def fit(cls, events: TrainingEvents, options: SourceOptions) -> Arrays:
        return {}

    @cached_property
    def shares(self) -> np.ndarray:
        return (self.catalogue.events / max(self.catalogue.total_events, 1)).astype(np.float32)

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self.most_popular(len(queries), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self._scores(candidates)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self.most_popular(len(items), k, allowed)

    def most_popular(self, users: int, k: int, allowed: Allowed) -> Candidates:
        """The best `k` allowed items for each of so many users."""
        excluded = allowed.excluded
        ranks = self._best_ranks(k + (0 if excluded is None else int(excluded.lengths.max(initial=0))), allowed.items)
        order = self._order[ranks]
        if not len(order):
            return Candidates.empty(users, k)
        places = np.tile(np.arange(k), (users, 1))
        if excluded is not None:
            left_out = Allowed(ranks, ItemLists(excluded.offsets, self._ranks[excluded.items])).excluded_places()
            assert left_out is not None
            # An excluded place pushes back every entry from the number of free places before it onwards.
            gaps = left_out.matrix(len(order))
            owners = np.repeat(np.arange(users), np.diff(gaps.indptr))
            free_before = gaps.indices - (np.arange(gaps.nnz) - gaps.indptr[owners])
            pushes = np.zeros((users, k + 1), np.int64)
            np.add.at(pushes, (owners, np.minimum(free_before, k)), 1)
            places += pushes.cumsum(1)[:, :k]
        inside = places < len(order)
        items = np.where(inside, order[np.where(inside, places, 0)], NO_ITEM)
        return Candidates(items, self._scores(items))

    def _best_ranks(self, count: int, items: np.ndarray | None) -> np.ndarray:
        """The places in the whole order of the best `count` of these items, or of all items."""
        size = len(self.catalogue)
        if items is None:
            return np.arange(min(count, size))
        # Where most items are allowed, the head of the order holds enough of them, and the rest need not be read.
        head = np.flatnonzero(among(self._order[: _HEAD * count], items))
        return head[:count] if len(head) >= count else np.sort(self._ranks[items])[:count]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(-self.shares, kind="stable")

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(self._order)

    def _scores(self, items: np.ndarray) -> np.ndarray:
        return np.where(items == NO_ITEM, -np.inf, self.shares[items]).astype(np.float32)


class RecentPopularity(Popularity):
    """An item's score is its share of the latest target events: by the log's clock, or else in each user's history."""

    @classmethod
    def fit(cls, events: TrainingEvents, options: SourceOptions) -> Arrays:
        histories = events.histories
        targets = histories.types[:, 0] * np.minimum(histories.weights, 1)

        def shares(weights: np.ndarray) -> np.ndarray:
            counts = np.bincount(histories.items, weights, len(events.catalogue))
            return np.asarray(counts / max(counts.sum(), 1e-9), np.float32)

        late_for_user = shares(targets * _DECAY**histories.ages)
        lateness = events.lateness
        found = [] if lateness is None else [shares(targets * 0.5 ** (lateness / life)) for life in _HALF_LIVES]
        found += [late_for_user, shares(targets)]
        if histories.types.shape[1] > 1:
            found += [shares(np.ones(len(targets))), shares(~histories.types[:, 0] * _DECAY**histories.ages)]
            found += [] if lateness is None else [shares(0.5 ** (lateness / _HALF_LIVES[1]))]
        return {"shares": np.stack(found, 1)}

    @cached_property
    def shares(self) -> np.ndarray:
        return np.ascontiguousarray(self.arrays["shares"][:, 0])

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        logs = np.log(self.arrays["shares"][candidates] * len(self.catalogue) + _FLOOR)
        # The differences are the trends, which the ranker would be slow to find among such similar columns.
        return [logs[..., 0], *(logs[..., column] - logs[..., 0] for column in range(1, logs.shape[2]))]
