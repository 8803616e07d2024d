"""Item-based nearest neighbours (Deshpande and Karypis 2004): items that share users with those of the history."""

import numpy as np
import scipy.sparse

from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_to_item import (
    ItemToItem,
    item_blocks,
    pruned_matrix,
    stored_matrix,
    user_item_matrix,
)

_SHRINKAGE = 5  # added to each item's count of users, so that two rare items with one common user do not seem identical


class ItemKnn(ItemToItem):
    """Scores by cosine similarity, in which a user counts less the more items they have."""

    forgetting = 0.7

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        return stored_matrix(similarity_matrix(events, options.neighbours), events)


def similarity_matrix(events: TrainingEvents, neighbours: int) -> scipy.sparse.csr_array:
    """Returns the [items, items] cosine similarities, with only each item's best `neighbours` kept."""
    by_user = user_item_matrix(events)
    by_item = by_user.T.tocsr()
    lengths = np.diff(by_user.indptr)
    inverse_norms = ((by_item.power(2).sum(1) + _SHRINKAGE) ** -0.5).astype(np.float32)
    # This bounds the entries of each item's row: all items of all its users, and no more than there are items.
    pairs = np.minimum(by_item.sign() @ lengths.astype(np.float64), len(inverse_norms))
    by_item.data *= np.repeat(inverse_norms, np.diff(by_item.indptr))
    by_user.data *= inverse_norms[by_user.indices] * np.repeat(np.maximum(lengths, 1) ** -0.5, lengths)
    return pruned_matrix(item_blocks(pairs, events.memory), lambda block: by_item[block] @ by_user, neighbours)
