"""The neighbours of the history's neighbours, which reach items that have never met in a sparse log."""

import numpy as np

from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_knn import similarity_matrix
from jagline.trainer.retrieval.candidates.item_to_item import ItemToItem, item_blocks, pruned, stored_matrix
from jagline.trainer.retrieval.candidates.transitions import transition_matrix

_HOP_NEIGHBOURS = 30


class TwoHops(ItemToItem):
    """A hop is a transition or, in a log without order, a step to a similar item."""

    forgetting = 1.5

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        hop = (transition_matrix if events.histories.ages.any() else similarity_matrix)(events, _HOP_NEIGHBOURS)
        blocks = item_blocks(np.diff(hop.indptr) * _HOP_NEIGHBOURS, events.memory)
        return stored_matrix(pruned(blocks, lambda block: hop[block] @ hop, options.neighbours), events)
