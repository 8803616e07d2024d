"""Proposes the same items to everyone: those with the most training events, overall or recently."""

from functools import cached_property

import numpy as np
import scipy.sparse

from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource, SourceOptions, TrainingEvents
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, Queries, isin_sorted

# An event's weight halves each time this share of the log has come after it. The first gives the score, and the others
# further features for the ranker.
_HALF_LIVES = (0.03, 0.005, 0.2)
_DECAY = 0.55  # an event's weight is multiplied by this for each later basket of the same user
_LOOKAHEAD = 8  # allowed items are first looked for among this many times as many top items as are needed
_FLOOR = 0.1  # added to a share, in units of an even share, before its logarithm is taken for the ranker


class Popularity(CountedSource):
    """Scores an item by its share of all training events. The catalogue has those counts, so nothing is fitted."""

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
        """Returns the `k` most popular allowed items for each of `users` users."""
        excluded = allowed.excluded
        most_excluded = 0 if excluded is None else int(excluded.lengths.max(initial=0))
        ranks = self._best_ranks(k + most_excluded, allowed.items)
        shortlist = self._order[ranks]
        if not len(shortlist):
            return Candidates.empty(users, k)
        positions = np.tile(np.arange(k), (users, 1))  # in the shortlist
        if excluded is not None:
            skipped = Allowed(ranks, ItemLists(excluded.offsets, self._ranks[excluded.items])).excluded_indices()
            assert skipped is not None
            positions += _shifts_past(skipped.matrix(len(shortlist)), k)
        is_item = positions < len(shortlist)
        items = np.where(is_item, shortlist[np.where(is_item, positions, 0)], NO_ITEM)
        return Candidates(items, self._scores(items))

    def _best_ranks(self, count: int, items: np.ndarray | None) -> np.ndarray:
        """Returns the popularity ranks of the `count` most popular of `items`, or of all items."""
        size = len(self.catalogue)
        if items is None:
            return np.arange(min(count, size))
        # If most items are allowed, enough of them are near the top, and the ranks of the rest need not be sorted.
        top_ranks = np.flatnonzero(isin_sorted(self._order[: _LOOKAHEAD * count], items))
        return top_ranks[:count] if len(top_ranks) >= count else np.sort(self._ranks[items])[:count]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(-self.shares, kind="stable")

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(self._order)

    def _scores(self, items: np.ndarray) -> np.ndarray:
        return np.where(items == NO_ITEM, -np.inf, self.shares[items]).astype(np.float32)


def _shifts_past(skipped: scipy.sparse.csr_array, k: int) -> np.ndarray:
    """Returns how far each of a user's first `k` entries must move along a list to pass the `skipped` positions.

    A skipped position that has n usable positions before it moves the entries from n onwards by one.
    """
    users = skipped.shape[0]
    owners = np.repeat(np.arange(users), np.diff(skipped.indptr))
    usable_before = skipped.indices - (np.arange(skipped.nnz) - skipped.indptr[owners])
    steps = np.zeros((users, k + 1), np.int64)
    np.add.at(steps, (owners, np.minimum(usable_before, k)), 1)
    return steps.cumsum(1)[:, :k]


class RecentPopularity(Popularity):
    """Scores an item by its share of the recent target events.

    Recency goes by the log's clock or, without one, by the position in each user's history.
    """

    @classmethod
    def fit(cls, events: TrainingEvents, options: SourceOptions) -> Arrays:
        histories = events.histories
        target_weights = histories.types[:, 0] * np.minimum(histories.weights, 1)

        def shares(weights: np.ndarray) -> np.ndarray:
            counts = np.bincount(histories.items, weights, len(events.catalogue))
            return np.asarray(counts / max(counts.sum(), 1e-9), np.float32)

        # The first column is the score. The others are features for the ranker.
        columns = []
        if events.lateness is not None:
            columns += [shares(target_weights * 0.5 ** (events.lateness / half_life)) for half_life in _HALF_LIVES]
        columns += [shares(target_weights * _DECAY**histories.ages), shares(target_weights)]
        if histories.types.shape[1] > 1:  # events of other types, such as views, show what is in demand too
            columns += [shares(np.ones(len(target_weights))), shares(~histories.types[:, 0] * _DECAY**histories.ages)]
            if events.lateness is not None:
                columns.append(shares(0.5 ** (events.lateness / _HALF_LIVES[1])))
        return {"shares": np.stack(columns, 1)}

    @cached_property
    def shares(self) -> np.ndarray:
        return np.ascontiguousarray(self.arrays["shares"][:, 0])

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        logs = np.log(self.arrays["shares"][candidates] * len(self.catalogue) + _FLOOR)
        # The ranker gets differences, which are trends. It would be slow to learn them from such similar columns.
        return [logs[..., 0], *(logs[..., column] - logs[..., 0] for column in range(1, logs.shape[2]))]
