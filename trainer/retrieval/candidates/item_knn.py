"""Items that share users with those of the history (Deshpande and Karypis 2004)."""

import numpy as np
import scipy.sparse

from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_to_item import (
    ItemToItem,
    item_blocks,
    pruned,
    stored_matrix,
    user_item_matrix,
)

_SHRINKAGE = 5  # users, who keep two rare items that met once from seeming identical


class ItemKnn(ItemToItem):
    """Cosine similarity, in which a user counts less the more items they have."""

    forgetting = 0.7

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        return stored_matrix(similarity_matrix(events, options.neighbours), events)


def similarity_matrix(events: TrainingEvents, neighbours: int) -> scipy.sparse.csr_array:
    by_user = user_item_matrix(events)
    by_item = by_user.T.tocsr()
    lengths = np.diff(by_user.indptr)
    damping = ((by_item.power(2).sum(1) + _SHRINKAGE) ** -0.5).astype(np.float32)
    # An item is paired with at most every other item of its users.
    pairs = np.minimum(by_item.sign() @ lengths.astype(np.float64), len(damping))
    by_item.data *= np.repeat(damping, np.diff(by_item.indptr))
    by_user.data *= damping[by_user.indices] * np.repeat(np.maximum(lengths, 1) ** -0.5, lengths)
    return pruned(item_blocks(pairs, events.memory), lambda block: by_item[block] @ by_user, neighbours)
