"""Items that resemble a user's, in their text and attributes. It needs no event of the items that it proposes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.content.views import Vectors, dense, products, transposed
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, EventLists, ItemLists, Queries, among

_EVENTS = 30  # the newest of a history
_DECAY = 0.3  # with each later basket, in the reading that looks at the last few events
_RANK_OFFSET = 10
_SCORES_AT_ONCE = 1 << 22
_USERS_AT_ONCE = 32  # whose items are all compared with all of their candidates
_FLOOR = 1e-3


class Context(NamedTuple):
    """The items that say what users like. Rows are padded with items of no weight."""

    items: np.ndarray  # [users, items]
    weights: np.ndarray  # [users, 3, items]: the history, its last few events, and the user's list. Each sums to 1 or 0

    @classmethod
    def of(cls, histories: EventLists, lists: np.ndarray | None = None) -> "Context":
        """`lists` are what the user gets among the known items. They tell what goes with the history, by events."""
        histories = histories.last(_EVENTS)
        width = max(int(histories.lengths.max(initial=0)), 1)
        lists = np.zeros((len(histories), 0), np.int64) if lists is None else lists
        items = np.concatenate([np.zeros((len(histories), width), np.int64), np.maximum(lists, 0)], 1)
        weights = np.zeros((len(histories), 3, items.shape[1]), np.float32)
        users, places = np.nonzero(np.arange(width) < histories.lengths[:, None])
        items[users, places] = histories.items
        ages = histories.ages - histories.ages[histories.offsets[1:][users] - 1]  # the newest may have been left out
        weights[users, 0, places] = histories.weights / (1 + ages)
        weights[users, 1, places] = histories.weights * _DECAY**ages
        weights[:, 2, width:] = (lists != NO_ITEM) / (np.arange(lists.shape[1]) + _RANK_OFFSET)
        return cls(items, weights / np.maximum(weights.sum(2, keepdims=True), 1e-9))

    def take(self, users: np.ndarray | slice) -> "Context":
        return Context(self.items[users], self.weights[users])


class ContentSource(CandidateSource):
    """It proposes among the `pool`, which are rows in ascending order.

    In each view, an item's similarity to the user's items is set against its similarity to any item, and standardised
    over the pool. The score is the sum of those, under the views' weights.
    """

    def __init__(self, space: ContentSpace, pool: np.ndarray) -> None:
        self.space = space
        self.pool = pool
        self._indexes: dict[int, tuple[Vectors, np.ndarray]] = {}  # by view, as is the next
        self._crowding: dict[int, np.ndarray] = {}

    def forget(self, view: int, rows: np.ndarray) -> None:
        """For when these items' vectors in this view have changed."""
        self._indexes.pop(view, None)
        if view in self._crowding:
            self._crowding[view][np.searchsorted(self.pool, rows)] = np.nan

    def grown(self, pool: np.ndarray) -> "ContentSource":
        """Over a `pool` that includes this one's, with what has been worked out for that."""
        source = ContentSource(self.space, pool)
        for view, crowding in self._crowding.items():
            source._crowding[view] = np.full((len(pool), 2), np.nan, np.float32)
            source._crowding[view][np.searchsorted(pool, self.pool)] = crowding
        return source

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self.best(Context.of(queries.histories), k, allowed)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self.best(Context.of(EventLists.of_one_each(items)), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        found = np.full(candidates.shape, -np.inf, np.float32)
        places = np.minimum(np.searchsorted(self.pool, candidates), len(self.pool) - 1)
        for users, scores in self._scores(Context.of(queries.histories)):
            found[users] = np.take_along_axis(scores, places[users], 1)
        return np.where(among(candidates, self.pool), found, -np.inf)

    def best(self, context: Context, k: int, allowed: Allowed) -> Candidates:
        """As `top_k`, for users who are given by their `context`."""
        found = Candidates.empty(len(context.items), k)
        items = self.pool if allowed.items is None else self.pool[among(self.pool, allowed.items)]
        if not len(items):
            return found
        columns = slice(None) if len(items) == len(self.pool) else np.searchsorted(self.pool, items)
        excluded = Allowed(items, allowed.excluded).excluded_places()
        count = min(k, len(items))
        for users, scores in self._scores(context):
            # The slope settles ties, so that which items come does not depend on how they are selected.
            scores = scores[:, columns].astype(np.float64) - np.arange(len(items)) * 1e-12
            if excluded is not None:
                left_out = excluded.take(users)
                scores[left_out.owners, left_out.items] = -np.inf
            places = np.argpartition(-scores, count - 1, axis=1)[:, :count]
            places = np.take_along_axis(places, np.argsort(-np.take_along_axis(scores, places, 1), 1), 1)
            found.scores[users, :count] = np.take_along_axis(scores, places, 1)
            found.items[users, :count] = np.where(found.scores[users, :count] == -np.inf, NO_ITEM, items[places])
        return found

    def likeness(self, context: Context, candidates: np.ndarray) -> np.ndarray:
        """[users, candidates, views, 5]: the root mean square similarity to each reading, and the crowding."""
        candidates = np.where(candidates == NO_ITEM, self.pool[0], candidates)
        found = np.zeros((*candidates.shape, len(self.space.views), 5), np.float32)
        for start in range(0, len(candidates), _USERS_AT_ONCE):
            users = slice(start, start + _USERS_AT_ONCE)
            for view, similarities in enumerate(self.similarities(context.items[users], candidates[users])):
                found[users, :, view, :3] = np.sqrt(context.weights[users] @ np.square(similarities)).transpose(0, 2, 1)
        for view in range(len(self.space.views)):
            found[:, :, view, 3:] = self._crowding_of(view, np.searchsorted(self.pool, candidates))
        return found

    def similarities(self, items: np.ndarray, candidates: np.ndarray) -> Iterator[np.ndarray]:
        """For a few users, in each view: [users, items, candidates], from 0 to 1."""
        rows, row_places = np.unique(items, return_inverse=True)
        columns, column_places = np.unique(candidates, return_inverse=True)
        for view in range(len(self.space.views)):
            first = self.space.vectors(view, rows)
            second = self.space.vectors(view, columns)
            if isinstance(first, np.ndarray):
                yield np.maximum(first[row_places] @ second[column_places].transpose(0, 2, 1), 0)
            else:
                yield products(first, second)[row_places[:, :, None], column_places[:, None, :]]

    def _scores(self, context: Context) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some users at a time, and their scores [users, pool]."""
        step = max(_SCORES_AT_ONCE // len(self.pool), 1)
        for start in range(0, len(context.items), step):
            users = np.arange(start, min(start + step, len(context.items)))
            rows, places = np.unique(context.items[users], return_inverse=True)
            lists = ItemLists(np.arange(len(users) + 1) * places.shape[1], places.ravel())
            weights: scipy.sparse.csr_array = lists.weighted(
                context.weights[users][:, [0, 2]].sum(1).ravel(), len(rows)
            )
            weights.eliminate_zeros()
            scores = np.zeros((len(users), len(self.pool)), np.float32)
            for view in range(len(self.space.views)):
                index, scales = self._index(view)
                similarities = dense((weights @ self.space.vectors(view, rows)) @ index) * scales
                similarities -= similarities.mean(1, keepdims=True)
                scores += (
                    self.space.weights[view] * similarities / np.maximum(similarities.std(1, keepdims=True), _FLOOR)
                )
            yield users, scores

    def _index(self, view: int) -> tuple[Vectors, np.ndarray]:
        """The pool's vectors, and for each a factor that is smaller the more it resembles any item."""
        if view not in self._indexes:
            vectors = self.space.vectors(view, self.pool)
            usual = np.maximum(vectors @ self.space.mean(view), 0)
            self._indexes[view] = transposed(vectors), ((usual + usual.mean() / 4 + _FLOOR) ** -0.5).astype(np.float32)
        return self._indexes[view]

    def _crowding_of(self, view: int, places: np.ndarray) -> np.ndarray:
        if view not in self._crowding:
            self._crowding[view] = np.full((len(self.pool), 2), np.nan, np.float32)
        known = self._crowding[view]
        if len(lacking := np.unique(places[np.isnan(known[places, 0])])):
            known[lacking] = self.space.crowding(view, self.pool[lacking])
        return np.asarray(known[places])
