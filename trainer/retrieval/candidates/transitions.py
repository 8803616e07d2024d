"""Proposes the items that came shortly after those of the history, in other users' histories."""

import numpy as np
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.split import starts_run
from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_to_item import ItemToItem, item_blocks, pruned_matrix, stored_matrix
from jagline.trainer.retrieval.lists import ItemLists

_REACH = 7  # how many baskets before and after an event count as near it
_BACKWARDS = 0.5  # the weight of an earlier basket, relative to a later one at the same distance
_LARGEST_BASKET = 100  # a basket's further items are ignored
_MOST_OCCURRENCES = 20_000  # this many of an item's events estimate its transitions well enough
_SHRINKAGE = 5  # added to an item's count of events, so that a rare item's transitions count less


class Transitions(ItemToItem):
    """Scores by how often one item came near another, divided by how often it came at all.

    Nearer baskets count more.
    """

    forgetting = 1.5

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        return stored_matrix(transition_matrix(events, options.neighbours), events)


def transition_matrix(events: TrainingEvents, neighbours: int) -> scipy.sparse.csr_array:
    """Returns the [items, items] transition scores, with only each item's best `neighbours` kept."""
    baskets, users = _baskets(events)
    by_item = baskets.T.tocsr()
    sizes = np.diff(baskets.indptr)
    baskets.data /= np.repeat(np.sqrt(sizes), sizes)
    # Baskets are sorted by their users' keys, so an item's first occurrences are a fair sample of them.
    occurrences = np.minimum(np.diff(by_item.indptr), _MOST_OCCURRENCES)
    # Where baskets are large, fewer of them hold enough nearby items.
    reach = int(np.clip(round(2 * _REACH / sizes.mean()), 1, _REACH))
    gaps = np.array([gap for gap in range(-reach, reach + 1) if gap])
    gap_weights = (np.where(gaps < 0, _BACKWARDS, 1) / np.abs(gaps)).astype(np.float32)

    def transitions(block: slice) -> scipy.sparse.csr_array:
        counts = occurrences[block]
        entries = ranges(by_item.indptr[block].astype(np.int64), counts)
        origins = by_item.indices[entries][:, None]
        near = np.clip(origins + gaps, 0, len(users) - 1)
        shares = by_item.data[entries] / np.repeat(counts + _SHRINKAGE, counts)
        weights = shares[:, None] * gap_weights
        weights[(users[near] != users[origins]) | (near != origins + gaps)] = 0  # beyond the user's history
        # This is [items of the block, baskets]: how near each basket is to the item's occurrences.
        reached = ItemLists(offsets_of(counts * len(gaps)), near.ravel()).weighted(weights.ravel(), len(users))
        reached.eliminate_zeros()
        return reached @ baskets

    return pruned_matrix(item_blocks(occurrences * len(gaps) * sizes.mean(), events.memory), transitions, neighbours)


def _baskets(events: TrainingEvents) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Returns a [baskets, items] matrix of the events' weights, and the user of each basket."""
    histories = events.histories
    owners = histories.owners
    starts = np.flatnonzero(starts_run(owners, histories.ages))
    sizes = np.minimum(np.diff(starts, append=len(owners)), _LARGEST_BASKET)
    kept = ranges(starts, sizes)
    baskets = ItemLists(offsets_of(sizes), histories.items[kept])
    return baskets.weighted(histories.weights[kept], len(events.catalogue)), owners[starts]
