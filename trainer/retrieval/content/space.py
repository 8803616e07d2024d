"""Every item's content, as the vectors of a few views."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.views import Vectors, View, dense, products, stacked, transposed, views_of
from jagline.trainer.retrieval.lists import Allowed, ItemLists

_MOST_VIEWS = 8
_HELD_ITEMS = 100_000
_REFERENCE_ITEMS = 1 << 14
_WEIGHING_ITEMS = 200
_NEIGHBOURS = 5
_SMALLEST_WEIGHT = 0.05
_ITEMS_AT_ONCE = 256
_VECTORS_AT_ONCE = 1 << 15


class ContentSpace:
    """Rows before `first_new` are known items. Of those, it holds the most popular, and works the others out if asked.

    The new items' vectors follow their values, which `values_of` gives by column and rows. A view is weighted by
    how alike it finds the neighbours of `by_events`, so a column that says nothing of taste counts little.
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
        self.held = min(first_new, _HELD_ITEMS)
        self.views: list[View] = list(islice(views_of(encoder), _MOST_VIEWS))
        self._values_of = values_of or self._stored_values
        self._known = [view.fit(self._stored_values(view.column, np.arange(self.held))) for view in self.views]
        self._new = [known[:0] for known in self._known]
        self.weights = self._weights(by_events) if len(self.views) > 1 else np.ones(len(self.views))

    def refresh(self, view: int, rows: np.ndarray) -> None:
        """Takes the present values of these new items. They ascend, and leave no gap after those that it has."""
        old = self._new[view]
        chunks = np.split(rows, range(_VECTORS_AT_ONCE, len(rows), _VECTORS_AT_ONCE))
        fresh = [self.views[view](self._values_of(self.views[view].column, chunk)) for chunk in chunks]
        order = np.arange(max(old.shape[0], rows[-1] + 1 - self.first_new))
        order[rows - self.first_new] = old.shape[0] + np.arange(len(rows))
        self._new[view] = stacked([old, *fresh])[order]

    def vectors(self, view: int, rows: np.ndarray) -> Vectors:
        """For rows in ascending order."""
        held, other, new = np.split(rows, np.searchsorted(rows, [self.held, self.first_new]))
        parts = [self._known[view][held]] if len(held) or not len(rows) else []
        if len(other):
            parts.append(self.views[view](self._stored_values(self.views[view].column, other)))
        if len(new):
            parts.append(self._new[view][new - self.first_new])
        return parts[0] if len(parts) == 1 else stacked(parts)

    def mean(self, view: int) -> np.ndarray:
        """The known items' mean vector."""
        return np.asarray(self._known[view].mean(0))

    def crowding(self, view: int, rows: np.ndarray) -> np.ndarray:
        """[rows, 2]: an item's root mean square similarity to the other known items, and that by their events.

        An item that resembles everything resembles every history too, and the ranker discounts it by the first.
        """
        reference = self._reference_rows
        vectors = self._reference_vectors[view]
        events = self.catalogue.events[reference]
        weights = np.stack([np.full(len(reference), 1 / len(reference)), events / max(events.sum(), 1)], 1)
        found = []
        for chunk in np.split(rows, range(_ITEMS_AT_ONCE, len(rows), _ITEMS_AT_ONCE)):
            similarities = dense(self.vectors(view, chunk) @ vectors)
            places = np.minimum(np.searchsorted(reference, chunk), len(reference) - 1)
            similarities[np.flatnonzero(reference[places] == chunk), places[reference[places] == chunk]] = 0
            found.append(np.sqrt(np.square(np.maximum(similarities, 0)) @ weights.astype(np.float32)))
        return np.concatenate(found)

    def _weights(self, by_events: CandidateSource) -> np.ndarray:
        """How many deviations more alike neighbours are than any two items, as a share of the best view's."""
        popular = min(self.held, max(self.catalogue.trained // 2, 1))
        items = np.arange(0, popular, -(-popular // _WEIGHING_ITEMS))
        lists = by_events.similar(items, _NEIGHBOURS, Allowed(None, ItemLists.of_one_each(items))).lists()
        lists = lists.filtered(lists.items < self.first_new)
        neighbours, places = np.unique(lists.items, return_inverse=True)
        excess = np.zeros(len(self.views))
        for view in range(len(self.views) if len(neighbours) else 0):
            similarities = products(self.vectors(view, items), self.vectors(view, neighbours))
            others = similarities[items[:, None] != neighbours]
            excess[view] = (similarities[lists.owners, places].mean() - others.mean()) / max(others.std(), 1e-6)
        return np.maximum(excess / excess.max(), _SMALLEST_WEIGHT) if excess.max() > 0 else np.ones(len(self.views))

    @cached_property
    def _reference_rows(self) -> np.ndarray:
        return np.arange(0, self.held, -(-self.held // _REFERENCE_ITEMS))

    @cached_property
    def _reference_vectors(self) -> list[Vectors]:
        return [transposed(known[self._reference_rows]) for known in self._known]

    def _stored_values(self, column: str, rows: np.ndarray) -> pa.Array:
        return self.catalogue.table[column].take(rows).combine_chunks()
