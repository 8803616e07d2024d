"""Holds every item's content as vectors, one for each of a few views of the item table."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.views import Vectors, View, dense, products, stacked, transposed, views_of
from jagline.trainer.retrieval.lists import Allowed, ItemLists, find_sorted

_MOST_VIEWS = 8
_HELD_ITEMS = 100_000  # the vectors of this many of the most popular known items are cached
_REFERENCE_ITEMS = 1 << 14  # hubness is measured against a sample of at most this many known items
# The views' weights are found from a sample of this many popular items, with this many neighbours each.
_WEIGHING_ITEMS = 200
_NEIGHBOURS = 5
_SMALLEST_WEIGHT = 0.05
_ITEMS_AT_ONCE = 256
_VECTORS_AT_ONCE = 1 << 15


class ContentSpace:
    """Gives the vectors of known and new items in each view, and a weight for each view.

    The rows before `first_new` are known items. The most popular of them are cached, and the others are computed on
    demand. New items' vectors come from `values_of(column, rows)`, when `refresh` is called.

    A view's weight is how alike it finds items that `by_events` calls neighbours. So a column that says nothing about
    users' taste counts little.
    """

    def __init__(
        self,
        encoder: EventEncoder,
        first_new: int,
        by_events: CandidateSource,
        values_of: Callable[[str, np.ndarray], pa.Array] | None = None,
    ) -> None:
        self.catalogue = encoder.catalogue
        self.first_new = first_new
        self.cached_items = min(first_new, _HELD_ITEMS)
        self.views: list[View] = list(islice(views_of(encoder), _MOST_VIEWS))
        self._values_of = values_of or self._stored_values
        self._known = [view.fit(self._stored_values(view.column, np.arange(self.cached_items))) for view in self.views]
        self._new = [known[:0] for known in self._known]
        self.weights = self._weights(by_events) if len(self.views) > 1 else np.ones(len(self.views))

    def refresh(self, view: int, rows: np.ndarray) -> None:
        """Computes the vectors of these new items from their current values.

        `rows` must ascend, and any beyond the items that it has already must follow them without a gap.
        """
        old = self._new[view]
        chunks = np.split(rows, range(_VECTORS_AT_ONCE, len(rows), _VECTORS_AT_ONCE))
        fresh = [self.views[view](self._values_of(self.views[view].column, chunk)) for chunk in chunks]
        order = np.arange(max(old.shape[0], rows[-1] + 1 - self.first_new))
        order[rows - self.first_new] = old.shape[0] + np.arange(len(rows))
        self._new[view] = stacked([old, *fresh])[order]

    def vectors(self, view: int, rows: np.ndarray) -> Vectors:
        """Returns the vectors of these rows, which must ascend."""
        cached, uncached, new = np.split(rows, np.searchsorted(rows, [self.cached_items, self.first_new]))
        parts = [self._known[view][cached]] if len(cached) or not len(rows) else []
        if len(uncached):
            parts.append(self.views[view](self._stored_values(self.views[view].column, uncached)))
        if len(new):
            parts.append(self._new[view][new - self.first_new])
        return parts[0] if len(parts) == 1 else stacked(parts)

    def mean(self, view: int) -> np.ndarray:
        """Returns the mean vector of the cached known items."""
        return np.asarray(self._known[view].mean(0))

    def hubness(self, view: int, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, 2]: each item's root mean square similarity to other known items, plain and by popularity.

        A hub, an item that resembles every other, resembles every history too. The ranker uses these to discount it.
        """
        reference = self._reference_rows
        reference_vectors = self._reference_vectors[view]
        events = self.catalogue.events[reference]
        weights = np.stack([np.full(len(reference), 1 / len(reference)), events / max(events.sum(), 1)], 1)
        parts = []
        for chunk in np.split(rows, range(_ITEMS_AT_ONCE, len(rows), _ITEMS_AT_ONCE)):
            similarities = dense(self.vectors(view, chunk) @ reference_vectors)
            indices, is_reference = find_sorted(chunk, reference)
            similarities[np.flatnonzero(is_reference), indices[is_reference]] = 0  # an item's similarity to itself
            parts.append(np.sqrt(np.square(np.maximum(similarities, 0)) @ weights.astype(np.float32)))
        return np.concatenate(parts)

    def _weights(self, by_events: CandidateSource) -> np.ndarray:
        """Returns each view's weight, relative to the best view's.

        It is by how many standard deviations the view finds neighbours more alike than other pairs of items.
        """
        popular = min(self.cached_items, max(self.catalogue.trained // 2, 1))
        items = np.arange(0, popular, -(-popular // _WEIGHING_ITEMS))
        lists = by_events.similar(items, _NEIGHBOURS, Allowed(None, ItemLists.of_one_each(items))).lists()
        lists = lists.filtered(lists.items < self.first_new)
        neighbours, inverse = np.unique(lists.items, return_inverse=True)
        if not len(neighbours):
            return np.ones(len(self.views))

        excess = np.zeros(len(self.views))
        for view in range(len(self.views)):
            similarities = products(self.vectors(view, items), self.vectors(view, neighbours))
            all_pairs = similarities[items[:, None] != neighbours]
            excess[view] = (similarities[lists.owners, inverse].mean() - all_pairs.mean()) / max(all_pairs.std(), 1e-6)
        return np.maximum(excess / excess.max(), _SMALLEST_WEIGHT) if excess.max() > 0 else np.ones(len(self.views))

    @cached_property
    def _reference_rows(self) -> np.ndarray:
        return np.arange(0, self.cached_items, -(-self.cached_items // _REFERENCE_ITEMS))

    @cached_property
    def _reference_vectors(self) -> list[Vectors]:
        return [transposed(known[self._reference_rows]) for known in self._known]

    def _stored_values(self, column: str, rows: np.ndarray) -> pa.Array:
        return self.catalogue.table[column].take(rows).combine_chunks()
