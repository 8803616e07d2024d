"""Proposes the neighbours of the history's neighbours. In a sparse log, they reach items that share no user."""

import numpy as np

from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_knn import similarity_matrix
from jagline.trainer.retrieval.candidates.item_to_item import ItemToItem, item_blocks, pruned_matrix, stored_matrix
from jagline.trainer.retrieval.candidates.transitions import transition_matrix

_HOP_NEIGHBOURS = 30  # how many neighbours each of the two hops follows


class TwoHops(ItemToItem):
    """A hop is a transition or, in a log without order, a step to a similar item."""

    forgetting = 1.5

    @classmethod
    def fit(cls, events: TrainingEvents, options: ItemToItem.Options) -> Arrays:
        has_order = events.histories.ages.any()
        hop = transition_matrix(events, _HOP_NEIGHBOURS) if has_order else similarity_matrix(events, _HOP_NEIGHBOURS)
        blocks = item_blocks(np.diff(hop.indptr) * _HOP_NEIGHBOURS, events.memory)
        return stored_matrix(pruned_matrix(blocks, lambda block: hop[block] @ hop, options.neighbours), events)
