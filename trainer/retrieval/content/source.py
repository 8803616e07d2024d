"""Proposes items whose text and attributes resemble those of a user's items. The proposed items need no events."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.content.views import Vectors, dense, products, transposed
from jagline.trainer.retrieval.lists import (
    NO_ITEM,
    Allowed,
    Candidates,
    EventLists,
    ItemLists,
    Queries,
    find_sorted,
    isin_sorted,
)

# A `Context` describes a user by three weightings of items, called profiles.
PROFILES = 3
WHOLE_HISTORY = 0
_LAST_EVENTS = 1
_KNOWN_LIST = 2

_EVENTS = 30  # how many of a history's newest events are used
_DECAY = 0.3  # in the `_LAST_EVENTS` profile, an event's weight is multiplied by this for each later basket
_RANK_OFFSET = 10  # in the `_KNOWN_LIST` profile, the item at rank r weighs 1 / (r + this)
_HUBNESS_MEASURES = 2  # see `ContentSpace.hubness`
_SCORES_AT_ONCE = 1 << 22
_USERS_AT_ONCE = 32  # few, since all of these users' items are compared with all of their candidates
_FLOOR = 1e-3  # keeps divisors away from 0


class Context(NamedTuple):
    """The items that show what each user likes. Short rows are padded with items of weight 0."""

    items: np.ndarray  # [users, items]
    weights: np.ndarray  # [users, profiles, items]; a profile sums to 1, or to 0 if it is empty

    @classmethod
    def of(cls, histories: EventLists, lists: np.ndarray | None = None) -> "Context":
        """Builds the users' profiles from their histories.

        `lists` are the known items that each user is recommended, which bring in what other users' events say about
        that history.
        """
        histories = histories.last(_EVENTS)
        width = max(int(histories.lengths.max(initial=0)), 1)
        lists = np.zeros((len(histories), 0), np.int64) if lists is None else lists
        items = np.concatenate([np.zeros((len(histories), width), np.int64), np.maximum(lists, 0)], 1)
        weights = np.zeros((len(histories), PROFILES, items.shape[1]), np.float32)
        users, positions = np.nonzero(np.arange(width) < histories.lengths[:, None])
        items[users, positions] = histories.items
        # Ages are counted from the newest event that is here, since the caller may have left out newer ones.
        ages = histories.ages - histories.ages[histories.offsets[1:][users] - 1]
        weights[users, WHOLE_HISTORY, positions] = histories.weights / (1 + ages)
        weights[users, _LAST_EVENTS, positions] = histories.weights * _DECAY**ages
        weights[:, _KNOWN_LIST, width:] = (lists != NO_ITEM) / (np.arange(lists.shape[1]) + _RANK_OFFSET)
        return cls(items, weights / np.maximum(weights.sum(2, keepdims=True), 1e-9))

    def take(self, users: np.ndarray | slice) -> "Context":
        return Context(self.items[users], self.weights[users])


class ContentSource(CandidateSource):
    """Proposes items from `pool`, an ascending array of rows.

    In each view, an item's similarity to the user's items is discounted by its similarity to items in general, and then
    standardised over the pool. The score is the weighted sum of that over the views.
    """

    def __init__(self, space: ContentSpace, pool: np.ndarray) -> None:
        self.space = space
        self.pool = pool
        # Both are caches by view. A hubness of NaN is yet to be computed.
        self._indexes: dict[int, tuple[Vectors, np.ndarray]] = {}
        self._hubness: dict[int, np.ndarray] = {}

    def forget(self, view: int, rows: np.ndarray) -> None:
        """Drops what is cached about these items, whose vectors in this view have changed."""
        self._indexes.pop(view, None)
        if view in self._hubness:
            self._hubness[view][np.searchsorted(self.pool, rows)] = np.nan

    def grown(self, pool: np.ndarray) -> "ContentSource":
        """Returns a source over a larger `pool` that includes this one's. It keeps the cached hubness."""
        source = ContentSource(self.space, pool)
        for view, hubness in self._hubness.items():
            source._hubness[view] = np.full((len(pool), _HUBNESS_MEASURES), np.nan, np.float32)
            source._hubness[view][np.searchsorted(pool, self.pool)] = hubness
        return source

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self.best(Context.of(queries.histories), k, allowed)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self.best(Context.of(EventLists.of_one_each(items)), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        scores = np.full(candidates.shape, -np.inf, np.float32)
        indices, is_in_pool = find_sorted(candidates, self.pool)
        for users, pool_scores in self._scores(Context.of(queries.histories)):
            scores[users] = np.take_along_axis(pool_scores, indices[users], 1)
        return np.where(is_in_pool, scores, -np.inf)

    def best(self, context: Context, k: int, allowed: Allowed) -> Candidates:
        """Returns each user's best `k` items, as `top_k` does, for users who are described by a `context`."""
        candidates = Candidates.empty(len(context.items), k)
        items = self.pool if allowed.items is None else self.pool[isin_sorted(self.pool, allowed.items)]
        if not len(items):
            return candidates
        columns = slice(None) if len(items) == len(self.pool) else np.searchsorted(self.pool, items)
        excluded = Allowed(items, allowed.excluded).excluded_indices()
        count = min(k, len(items))
        for users, scores in self._scores(context):
            # A tiny slope breaks ties by row. `argpartition` would break them differently for each `k`.
            scores = scores[:, columns].astype(np.float64) - np.arange(len(items)) * 1e-12
            if excluded is not None:
                users_excluded = excluded.take(users)
                scores[users_excluded.owners, users_excluded.items] = -np.inf
            top = np.argpartition(-scores, count - 1, axis=1)[:, :count]
            top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1), 1), 1)
            candidates.scores[users, :count] = np.take_along_axis(scores, top, 1)
            candidates.items[users, :count] = np.where(candidates.scores[users, :count] == -np.inf, NO_ITEM, items[top])
        return candidates

    def likeness(self, context: Context, candidates: np.ndarray) -> np.ndarray:
        """Returns [users, candidates, views, 5]: how each candidate resembles its user, in each view.

        The five values are its root mean square similarity to each of the three profiles, and its two measures of
        hubness.
        """
        candidates = np.where(candidates == NO_ITEM, self.pool[0], candidates)
        likeness = np.zeros((*candidates.shape, len(self.space.views), PROFILES + _HUBNESS_MEASURES), np.float32)
        for start in range(0, len(candidates), _USERS_AT_ONCE):
            users = slice(start, start + _USERS_AT_ONCE)
            for view, similarities in enumerate(self.similarities(context.items[users], candidates[users])):
                by_profile = np.sqrt(context.weights[users] @ np.square(similarities))
                likeness[users, :, view, :PROFILES] = by_profile.transpose(0, 2, 1)
        for view in range(len(self.space.views)):
            likeness[:, :, view, PROFILES:] = self._hubness_of(view, np.searchsorted(self.pool, candidates))
        return likeness

    def similarities(self, items: np.ndarray, candidates: np.ndarray) -> Iterator[np.ndarray]:
        """Yields, for each view, the similarities from 0 to 1 as [users, items, candidates]. Pass only a few users."""
        distinct_items, item_inverse = np.unique(items, return_inverse=True)
        distinct_candidates, candidate_inverse = np.unique(candidates, return_inverse=True)
        for view in range(len(self.space.views)):
            item_vectors = self.space.vectors(view, distinct_items)
            candidate_vectors = self.space.vectors(view, distinct_candidates)
            if isinstance(item_vectors, np.ndarray):
                yield np.maximum(
                    item_vectors[item_inverse] @ candidate_vectors[candidate_inverse].transpose(0, 2, 1), 0
                )
            else:
                yield products(item_vectors, candidate_vectors)[item_inverse[:, :, None], candidate_inverse[:, None, :]]

    def _scores(self, context: Context) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the indices of some users at a time, with their scores for the whole pool."""
        users_at_once = max(_SCORES_AT_ONCE // len(self.pool), 1)
        for start in range(0, len(context.items), users_at_once):
            users = np.arange(start, min(start + users_at_once, len(context.items)))
            distinct_items, inverse = np.unique(context.items[users], return_inverse=True)
            lists = ItemLists(np.arange(len(users) + 1) * inverse.shape[1], inverse.ravel())
            item_weights = context.weights[users][:, [WHOLE_HISTORY, _KNOWN_LIST]].sum(1)
            weights = lists.weighted(item_weights.ravel(), len(distinct_items))
            weights.eliminate_zeros()
            scores = np.zeros((len(users), len(self.pool)), np.float32)
            for view in range(len(self.space.views)):
                index, discounts = self._index(view)
                user_vectors = weights @ self.space.vectors(view, distinct_items)
                similarities = dense(user_vectors @ index) * discounts
                similarities -= similarities.mean(1, keepdims=True)
                deviations = np.maximum(similarities.std(1, keepdims=True), _FLOOR)
                scores += self.space.weights[view] * similarities / deviations
            yield users, scores

    def _index(self, view: int) -> tuple[Vectors, np.ndarray]:
        """Returns the pool's transposed vectors, and a factor for each that is smaller the more it is like the mean."""
        if view not in self._indexes:
            vectors = self.space.vectors(view, self.pool)
            to_mean = np.maximum(vectors @ self.space.mean(view), 0)
            discounts = ((to_mean + to_mean.mean() / 4 + _FLOOR) ** -0.5).astype(np.float32)
            self._indexes[view] = transposed(vectors), discounts
        return self._indexes[view]

    def _hubness_of(self, view: int, indices: np.ndarray) -> np.ndarray:
        """Returns the hubness of the items at these indices of the pool, computing it where it is not cached."""
        if view not in self._hubness:
            self._hubness[view] = np.full((len(self.pool), _HUBNESS_MEASURES), np.nan, np.float32)
        cached = self._hubness[view]
        if len(missing := np.unique(indices[np.isnan(cached[indices, 0])])):
            cached[missing] = self.space.hubness(view, self.pool[missing])
        return np.asarray(cached[indices])
