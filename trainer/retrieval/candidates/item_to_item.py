"""The base of sources that store each item's best neighbours, and sum them over a history."""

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
    history_blocks,
    share_of_best,
)
from jagline.trainer.retrieval.lists import EventLists, ItemLists, Queries, isin_sorted, pair_keys
from jagline.trainer.retrieval.top_k import is_very_sparse, largest_per_list, values_at

# Only this many of a user's newest events are used. The pairs of items grow with the square of a history's length, so
# one crawler could otherwise take all the time.
_MOST_EVENTS = 500
_MOST_ORDERED_EVENTS = 200  # the limit for scoring in a log with order, where older events would count little anyway
# An event's weight is multiplied by such a rate for each later basket. Each rate gives the ranker its own features.
_DECAYS = (1.0, 0.9, 0.55, 0.01)
_FADING = 0.95  # each warm start multiplies what it carries over by this
_WHOLE_ITEMS = 50_000  # this many of the most popular items keep all their neighbours
_SMALLEST_WEIGHT = 1e-3  # events that weigh less are left out of a score
_SMALLEST_SCORE = 1e-3  # the ranker sees scores above this on a logarithmic scale
_BYTES_PER_PAIR = 48  # the memory for each entry of a block while it is computed and pruned
_MOST_PAIRS = 1 << 22  # a block with more entries is no faster


class ItemToItem(SparseSource):
    """A source that stores a sparse [items, items] matrix. A subclass's `fit` returns `stored_matrix(...)`."""

    forgetting: ClassVar[float]  # an event that has `age` later baskets counts `(1 + age) ** -forgetting`

    class Options(SourceOptions):
        neighbours: int = Field(200, ge=1, le=10_000, description="The best neighbours that each item keeps.")

    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        histories = newest_events(histories)
        return self._neighbour_sums(histories, [self.event_weights(histories)])

    def event_weights(self, histories: EventLists) -> np.ndarray:
        """Returns how much each event counts in a score."""
        return np.asarray(histories.weights * (1 + histories.ages) ** -self.forgetting)

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        histories = newest_events(queries.histories)
        has_types = histories.types.shape[1] > 1
        # There is a score for each rate of decay and, if events have types, one for the target events alone.
        score_count = len(_DECAYS) + 1 if has_types else len(_DECAYS)
        all_scores = np.zeros((score_count, *candidates.shape), np.float32)
        for users, block in history_blocks(histories):
            # In a log without order, all rates of decay give the same weights.
            decays = _DECAYS if block.ages.any() else _DECAYS[:1]
            weightings = [block.weights * decay**block.ages for decay in decays]
            if has_types:
                weightings.append(block.weights * block.types[:, 0])
            values = self._candidate_sums(block, weightings, candidates[users])
            all_scores[: len(_DECAYS), users] = values[: len(decays)]
            all_scores[len(_DECAYS) :, users] = values[len(decays) :]
        return [
            feature
            for scores in all_scores
            for feature in (np.arcsinh(scores / _SMALLEST_SCORE), share_of_best(scores))
        ]

    def carried_into(self, arrays: Arrays, rows: np.ndarray) -> Arrays:
        """Lets an item that had more events in earlier logs keep its old neighbours too, with faded similarities."""
        new_size = len(arrays["events"])
        old_size = len(rows)
        kept = np.flatnonzero(rows >= 0)  # the old rows of the items that the new catalogue has
        events = arrays["events"].copy()
        carried = kept[_FADING * self.arrays["events"][kept] > events[rows[kept]]]
        events[rows[carried]] = _FADING * self.arrays["events"][carried]
        # Multiplying by these two moves the old matrix's rows and columns to the items' new rows.
        move_rows = scipy.sparse.csr_array(
            (np.full(len(carried), _FADING, np.float32), (rows[carried], carried)), (new_size, old_size)
        )
        move_columns = scipy.sparse.csr_array(
            (np.ones(len(kept), np.float32), (kept, rows[kept])), (old_size, new_size)
        )
        fitted = matrix_of(arrays)

        def old_and_new(block: slice) -> scipy.sparse.csr_array:
            return fitted[block].maximum(move_rows[block] @ self.matrix @ move_columns)

        blocks = item_blocks(np.full(new_size, 2 * self.options.neighbours), DEFAULT_MEMORY)
        return _as_arrays(pruned_matrix(blocks, old_and_new, self.options.neighbours)) | {"events": events}

    def _candidate_sums(
        self, histories: EventLists, weightings: list[np.ndarray], candidates: np.ndarray
    ) -> np.ndarray:
        """Returns `_neighbour_sums` at each user's candidates only, as [weightings, histories, candidates]."""
        starts, counts = self._neighbours_of(histories.items)
        if not is_very_sparse(len(self.catalogue), int(counts.sum())):
            values = values_at(self._neighbour_sums(histories, weightings), np.tile(candidates, (len(weightings), 1)))
            return values.reshape(len(weightings), *candidates.shape)
        entries = ranges(starts, counts)
        # With so few neighbours, it is faster to match each of them against the candidates than to build a matrix.
        event_of_entry = np.repeat(np.arange(len(counts)), counts)
        users = np.arange(len(candidates))[:, None]
        candidate_keys, inverse = np.unique(pair_keys(users, candidates), return_inverse=True)
        neighbour_keys = pair_keys(histories.owners[event_of_entry], self.matrix.indices[entries])
        matches = np.flatnonzero(isin_sorted(neighbour_keys, candidate_keys))
        slots = np.searchsorted(candidate_keys, neighbour_keys[matches])
        weights = np.stack(weightings)[:, event_of_entry[matches]]
        terms = np.where(weights >= _SMALLEST_WEIGHT, weights, 0) * self.matrix.data[entries[matches]]
        return np.stack([np.bincount(slots, row, len(candidate_keys))[inverse] for row in terms])

    def _neighbours_of(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each item's entries begin in the matrix, and how many it has."""
        starts = self.matrix.indptr[items].astype(np.int64)
        return starts, self.matrix.indptr[items + 1] - starts

    def _neighbour_sums(self, histories: EventLists, weightings: list[np.ndarray]) -> scipy.sparse.csr_array:
        """Returns the weighted sum of each history's neighbours, once for each of the `weightings` of its events.

        The result is [weightings * histories, items].
        """
        weights = np.concatenate(weightings)
        counted = weights >= _SMALLEST_WEIGHT
        lengths = np.tile(histories.lengths, len(weightings))
        events = ItemLists(offsets_of(lengths), np.tile(histories.items, len(weightings))).filtered(counted)
        matrix = self.matrix
        starts, counts = self._neighbours_of(events.items)
        if not is_very_sparse(len(self.catalogue), int(counts.sum())):
            return events.weighted(weights[counted], len(self.catalogue)) @ matrix
        entries = ranges(starts, counts)
        neighbours = ItemLists(offsets_of(counts)[events.offsets], matrix.indices[entries])
        scores = neighbours.weighted(matrix.data[entries] * np.repeat(weights[counted], counts), len(self.catalogue))
        scores.sum_duplicates()
        return scores

    def _summed_scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        return self.scores(histories)  # these have no duplicate entries to sum

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        """The [items, items] matrix, with each item's neighbours in its row."""
        return matrix_of(self.arrays)


def newest_events(histories: EventLists) -> EventLists:
    """Returns the events of each history that are used for scoring."""
    return histories.last(_MOST_ORDERED_EVENTS if histories.ages.any() else _MOST_EVENTS)


def user_item_matrix(events: TrainingEvents) -> scipy.sparse.csr_array:
    """Returns a [users, items] matrix, with the mean weight of each user's events of each item."""
    histories = events.histories.last(_MOST_EVENTS)
    matrix = histories.weighted(histories.weights + 1e-6, len(events.catalogue))
    counts = histories.weighted(np.ones(len(histories.items)), len(events.catalogue))
    matrix.sum_duplicates()
    counts.sum_duplicates()
    matrix.data /= counts.data
    return matrix


def item_blocks(pairs: np.ndarray, memory: int) -> Iterator[slice]:
    """Cuts the items into consecutive blocks that can each be computed in `memory` bytes.

    `pairs` estimates the number of entries in each item's row.
    """
    blocks = np.cumsum(pairs, dtype=np.float64) // min(memory // _BYTES_PER_PAIR, _MOST_PAIRS)
    starts = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist()]
    return map(slice, starts, [*starts[1:], len(pairs)])


def pruned_matrix(
    blocks: Iterable[slice], rows_of: Callable[[slice], scipy.sparse.csr_array], neighbours: int
) -> scipy.sparse.csr_array:
    """Builds an [items, items] matrix from `rows_of`, one block of rows at a time.

    Each row keeps only its largest positive entries off the diagonal, at most `neighbours` of them.
    """
    items = []
    values = []
    lengths = []
    for block in blocks:
        rows = rows_of(block)
        entries = ItemLists(rows.indptr.astype(np.int64), rows.indices)
        scores = np.where((entries.items == entries.owners + block.start) | (rows.data <= 0), -np.inf, rows.data)
        chosen, counts = largest_per_list(entries, scores, neighbours)
        limits = _neighbour_limits(np.arange(block.start, block.stop), rows.shape[1], neighbours)
        chosen = chosen[ranges(offsets_of(counts)[:-1], np.minimum(counts, limits))]
        items.append(entries.items[chosen].astype(np.int32))
        values.append(scores[chosen].astype(np.float32))
        lengths.append(np.minimum(counts, limits))
    offsets = offsets_of(np.concatenate(lengths))
    return matrix_of({"offsets": offsets, "neighbours": np.concatenate(items), "similarities": np.concatenate(values)})


def _neighbour_limits(items: np.ndarray, catalogue_size: int, neighbours: int) -> np.ndarray:
    """Returns how many neighbours each of `items` may keep.

    The `_WHOLE_ITEMS` most popular keep `neighbours` each. The rest share an equal total, which bounds the model's
    size.
    """
    rare_items = max(catalogue_size - _WHOLE_ITEMS, _WHOLE_ITEMS)
    return np.where(items < _WHOLE_ITEMS, neighbours, -(-neighbours * _WHOLE_ITEMS // rare_items))


def stored_matrix(matrix: scipy.sparse.csr_array, events: TrainingEvents) -> Arrays:
    """Returns the arrays that an `ItemToItem` source stores: the matrix, and each item's count of events."""
    counts = np.bincount(events.histories.items, minlength=len(events.catalogue))
    return _as_arrays(matrix) | {"events": counts.astype(np.float32)}


def _as_arrays(matrix: scipy.sparse.csr_array) -> dict[str, np.ndarray]:
    return {"offsets": matrix.indptr, "neighbours": matrix.indices, "similarities": matrix.data}


def matrix_of(arrays: Arrays) -> scipy.sparse.csr_array:
    """Rebuilds the matrix from its stored arrays."""
    offsets = arrays["offsets"]
    # With 64-bit offsets, SciPy would convert all indices in every product.
    offsets = offsets.astype(np.int32) if offsets[-1] < 1 << 31 else offsets
    size = len(offsets) - 1
    matrix = scipy.sparse.csr_array((arrays["similarities"], arrays["neighbours"], offsets), (size, size))
    matrix.check_format()  # with inconsistent arrays, SciPy's product would read out of bounds
    return matrix
