"""The base of sources that keep each item's best neighbours, and sum them over a history."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np
import scipy.sparse
from pydantic import Field

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.database import DEFAULT_MEMORY
from jagline.trainer.retrieval.candidates.base import (
    Arrays,
    SourceOptions,
    SparseSource,
    TrainingEvents,
    blocks_of,
    share_of_best,
)
from jagline.trainer.retrieval.lists import EventLists, ItemLists, Queries, among
from jagline.trainer.retrieval.top_k import is_wide, largest_per_list, values_at

# A user's newest events that count. Pairs grow with the square of a history, so one crawler could take all the time.
_MOST_EVENTS = 500
_MOST_ORDERED_EVENTS = 200  # that a list reads, where older ones would count little anyway
_DECAYS = (1.0, 0.9, 0.55, 0.01)  # what a basket keeps of its weight with each later one
_FADING = 0.95  # with each warm start
_WHOLE_ITEMS = 50_000
_SMALLEST_WEIGHT = 1e-3  # lighter events are left out
_SMALLEST_SCORE = 1e-3
_BYTES_PER_PAIR = 48  # while a block of pairs is computed and pruned
_MOST_PAIRS = 1 << 22  # a larger block is no faster


class ItemToItem(SparseSource):
    """Subclasses write `fit`, which returns `stored_matrix`."""

    forgetting: ClassVar[float]  # an event that has `age` later baskets counts `(1 + age) ** -forgetting`

    class Options(SourceOptions):
        neighbours: int = Field(200, ge=1, le=10_000, description="The best neighbours that each item keeps.")

    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        histories = counted_events(histories)
        return self._spread(histories, [self.event_weights(histories)])

    def event_weights(self, histories: EventLists) -> np.ndarray:
        """How much each event counts in a score."""
        return np.asarray(histories.weights * (1 + histories.ages) ** -self.forgetting)

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        histories = counted_events(queries.histories)
        found = np.zeros((len(_DECAYS) + (histories.types.shape[1] > 1), *candidates.shape), np.float32)
        for users, block in blocks_of(histories):
            # In a log without order, all rates of decay give the same weights.
            decays = _DECAYS if block.ages.any() else _DECAYS[:1]
            readings = [block.weights * decay**block.ages for decay in decays]
            if block.types.shape[1] > 1:
                readings.append(block.weights * block.types[:, 0])
            values = self._values(block, readings, candidates[users])
            found[: len(_DECAYS), users] = values[: len(decays)]
            found[len(_DECAYS) :, users] = values[len(decays) :]
        return [
            feature for scores in found for feature in (np.arcsinh(scores / _SMALLEST_SCORE), share_of_best(scores))
        ]

    def carried_into(self, arrays: Arrays, rows: np.ndarray) -> Arrays:
        """An item that had more events in earlier logs keeps its old neighbours too, which slowly fade."""
        size = len(arrays["events"])
        had = np.flatnonzero(rows >= 0)
        events = arrays["events"].copy()
        richer = had[_FADING * self.arrays["events"][had] > events[rows[had]]]
        events[rows[richer]] = _FADING * self.arrays["events"][richer]
        from_old = scipy.sparse.csr_array(
            (np.full(len(richer), _FADING, "f"), (rows[richer], richer)), (size, len(rows))
        )
        to_new = scipy.sparse.csr_array((np.ones(len(had), "f"), (had, rows[had])), (len(rows), size))
        fitted = matrix_of(arrays)
        blocks = item_blocks(np.full(size, 2 * self.options.neighbours), DEFAULT_MEMORY)
        merged = pruned(
            blocks, lambda block: fitted[block].maximum(from_old[block] @ self.matrix @ to_new), self.options.neighbours
        )
        return _as_arrays(merged) | {"events": events}

    def _values(self, histories: EventLists, readings: list[np.ndarray], candidates: np.ndarray) -> np.ndarray:
        """[readings, histories, candidates]: what `_spread` has for each user's candidates."""
        starts, counts = self._neighbours_of(histories.items)
        if not is_wide(len(self.catalogue), int(counts.sum())):
            values = values_at(self._spread(histories, readings), np.tile(candidates, (len(readings), 1)))
            return values.reshape(len(readings), *candidates.shape)
        entries = ranges(starts, counts)
        events = np.repeat(np.arange(len(counts)), counts)
        wanted, places = np.unique(np.arange(len(candidates))[:, None] << 32 | candidates, return_inverse=True)
        keys = histories.owners[events] << 32 | self.matrix.indices[entries]
        matches = np.flatnonzero(among(keys, wanted))
        slots = np.searchsorted(wanted, keys[matches])
        weights = np.stack(readings)[:, events[matches]]
        terms = np.where(weights >= _SMALLEST_WEIGHT, weights, 0) * self.matrix.data[entries[matches]]
        return np.stack([np.bincount(slots, reading, len(wanted))[places] for reading in terms])

    def _neighbours_of(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each item's entries begin in the matrix, and how many they are."""
        starts = self.matrix.indptr[items].astype(np.int64)
        return starts, self.matrix.indptr[items + 1] - starts

    def _spread(self, histories: EventLists, readings: list[np.ndarray]) -> scipy.sparse.csr_array:
        """[readings x histories, items]: the sum of the events' neighbours, under each of these sets of weights."""
        weights = np.concatenate(readings)
        counted = weights >= _SMALLEST_WEIGHT
        lengths = np.tile(histories.lengths, len(readings))
        events = ItemLists(offsets_of(lengths), np.tile(histories.items, len(readings))).filtered(counted)
        matrix = self.matrix
        starts, counts = self._neighbours_of(events.items)
        if not is_wide(len(self.catalogue), int(counts.sum())):
            return events.weighted(weights[counted], len(self.catalogue)) @ matrix
        entries = ranges(starts, counts)
        neighbours = ItemLists(offsets_of(counts)[events.offsets], matrix.indices[entries])
        scores = neighbours.weighted(matrix.data[entries] * np.repeat(weights[counted], counts), len(self.catalogue))
        scores.sum_duplicates()
        return scores

    def _summed_scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        return self.scores(histories)  # a product has no entry twice

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        """[items, items], with each item's neighbours in its row."""
        return matrix_of(self.arrays)


def counted_events(histories: EventLists) -> EventLists:
    """Those whose neighbours make a list."""
    return histories.last(_MOST_ORDERED_EVENTS if histories.ages.any() else _MOST_EVENTS)


def user_item_matrix(events: TrainingEvents) -> scipy.sparse.csr_array:
    """[users, items], with the mean weight of a user's newest events of each item."""
    histories = events.histories.last(_MOST_EVENTS)
    matrix = histories.weighted(histories.weights + 1e-6, len(events.catalogue))
    counts = histories.weighted(np.ones(len(histories.items)), len(events.catalogue))
    matrix.sum_duplicates()
    counts.sum_duplicates()
    matrix.data /= counts.data
    return matrix


def item_blocks(pairs: np.ndarray, memory: int) -> Iterator[slice]:
    """Runs of items whose `pairs`, which are counts by item, fit into `memory` together."""
    blocks = np.cumsum(pairs, dtype=np.float64) // min(memory // _BYTES_PER_PAIR, _MOST_PAIRS)
    starts = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist()]
    return map(slice, starts, [*starts[1:], len(pairs)])


def pruned(
    blocks: Iterable[slice], rows_of: Callable[[slice], scipy.sparse.csr_array], neighbours: int
) -> scipy.sparse.csr_array:
    """A square matrix, computed a block of rows at a time. Each row keeps its largest entries off the diagonal."""
    items = []
    values = []
    lengths = []
    for block in blocks:
        rows = rows_of(block)
        others = ItemLists(rows.indptr.astype(np.int64), rows.indices)
        scores = np.where((others.items == others.owners + block.start) | (rows.data <= 0), -np.inf, rows.data)
        chosen, counts = largest_per_list(others, scores, neighbours)
        quotas = _quotas(np.arange(block.start, block.stop), rows.shape[1], neighbours)
        chosen = chosen[ranges(offsets_of(counts)[:-1], np.minimum(counts, quotas))]
        items.append(others.items[chosen].astype(np.int32))
        values.append(scores[chosen].astype(np.float32))
        lengths.append(np.minimum(counts, quotas))
    offsets = offsets_of(np.concatenate(lengths))
    return matrix_of({"offsets": offsets, "neighbours": np.concatenate(items), "similarities": np.concatenate(values)})


def _quotas(items: np.ndarray, catalogue_size: int, neighbours: int) -> np.ndarray:
    """The most popular items keep all their neighbours. In a large catalogue, the rest share as many among them."""
    rare_items = max(catalogue_size - _WHOLE_ITEMS, _WHOLE_ITEMS)
    return np.where(items < _WHOLE_ITEMS, neighbours, -(-neighbours * _WHOLE_ITEMS // rare_items))


def stored_matrix(matrix: scipy.sparse.csr_array, events: TrainingEvents) -> Arrays:
    counts = np.bincount(events.histories.items, minlength=len(events.catalogue))
    return _as_arrays(matrix) | {"events": counts.astype(np.float32)}


def _as_arrays(matrix: scipy.sparse.csr_array) -> dict[str, np.ndarray]:
    return {"offsets": matrix.indptr, "neighbours": matrix.indices, "similarities": matrix.data}


def matrix_of(arrays: Arrays) -> scipy.sparse.csr_array:
    offsets = arrays["offsets"]
    # With 64-bit offsets, SciPy would convert all indices in every product.
    offsets = offsets.astype(np.int32) if offsets[-1] < 1 << 31 else offsets
    size = len(offsets) - 1
    matrix = scipy.sparse.csr_array((arrays["similarities"], arrays["neighbours"], offsets), (size, size))
    matrix.check_format()  # SciPy's product would read past the end of arrays that do not fit
    return matrix
