"""Items that came shortly after those of the history, in other users' histories."""

import numpy as np
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.split import starts_run
from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_to_item import ItemToItem, item_blocks, pruned, stored_matrix
from jagline.trainer.retrieval.lists import ItemLists

_REACH = 7  # baskets
_BACKWARDS = 0.5  # what an earlier basket counts beside a later one
_LARGEST_BASKET = 100
_MOST_OCCURRENCES = 20_000  # of one item, which estimate its transitions well enough
_SHRINKAGE = 5


class Transitions(ItemToItem):
    """How often one item was near another, over how often it came at all. Nearer baskets count more."""

    forgetting = 1.5

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        return stored_matrix(transition_matrix(events, options.neighbours), events)


def transition_matrix(events: TrainingEvents, neighbours: int) -> scipy.sparse.csr_array:
    baskets, users = _baskets(events)
    by_item = baskets.T.tocsr()
    sizes = np.diff(baskets.indptr)
    baskets.data /= np.repeat(np.sqrt(sizes), sizes)
    # Baskets lie in the order of their users' keys, so an item's first are a fair sample.
    occurrences = np.minimum(np.diff(by_item.indptr), _MOST_OCCURRENCES)
    # In a log of large baskets, a few of them already hold all that is near.
    reach = int(np.clip(round(2 * _REACH / sizes.mean()), 1, _REACH))
    gaps = np.array([gap for gap in range(-reach, reach + 1) if gap])
    gap_weights = (np.where(gaps < 0, _BACKWARDS, 1) / np.abs(gaps)).astype(np.float32)

    def transitions(block: slice) -> scipy.sparse.csr_array:
        counts = occurrences[block]
        entries = ranges(by_item.indptr[block].astype(np.int64), counts)
        origins = by_item.indices[entries][:, None]
        near = np.clip(origins + gaps, 0, len(users) - 1)
        shares = by_item.data[entries] / np.repeat(counts + _SHRINKAGE, counts)
        weights = shares[:, None] * gap_weights * ((users[near] == users[origins]) & (near == origins + gaps))
        reached = ItemLists(offsets_of(counts * len(gaps)), near.ravel()).weighted(weights.ravel(), len(users))
        reached.eliminate_zeros()
        return reached @ baskets

    return pruned(item_blocks(occurrences * len(gaps) * sizes.mean(), events.memory), transitions, neighbours)


def _baskets(events: TrainingEvents) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """[baskets, items] with the events' weights, and each basket's user."""
    histories = events.histories
    owners = histories.owners
    starts = np.flatnonzero(starts_run(owners, histories.ages))
    sizes = np.minimum(np.diff(starts, append=len(owners)), _LARGEST_BASKET)
    kept = ranges(starts, sizes)
    baskets = ItemLists(offsets_of(sizes), histories.items[kept])
    return baskets.weighted(histories.weights[kept], len(events.catalogue)), owners[starts]
