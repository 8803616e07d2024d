"""Proposes the items that the user has had before, by how often and how recently they had them."""

import numpy as np
import scipy.sparse

from jagline.trainer.retrieval.candidates.base import Arrays, SourceOptions, SparseSource, TrainingEvents, share_of_best
from jagline.trainer.retrieval.lists import Allowed, Candidates, EventLists, Queries
from jagline.trainer.retrieval.top_k import values_at

_FORGETTING = 0.5  # an event with `age` later baskets counts `(1 + age) ** -_FORGETTING`
_DECAYS = (0.95, 0.8, 0.55, 0.01)  # rates of decay per later basket, each of which gives the ranker a feature
_PRIOR_USERS = 10  # an item's return rate is smoothed with this many imaginary users, who have the overall rate


class OwnItems(SparseSource):
    """Scores an item by the sum of its events' decayed weights, times the square root of its return rate.

    That rate is the share of the item's users who came back to it: who bought it again or, with event types, after a
    view.
    """

    @classmethod
    def fit(cls, events: TrainingEvents, options: SourceOptions) -> Arrays:
        histories = events.histories
        size = len(events.catalogue)
        counts = histories.weighted(np.ones(len(histories.items)), size)
        counts.sum_duplicates()
        users = np.bincount(counts.indices, minlength=size)
        returned = (counts > 1).multiply(histories.targets.matrix(size)).sum(0)
        overall_rate = (returned.sum() + 1) / (users.sum() + 2)
        return {"return_rates": ((returned + _PRIOR_USERS * overall_rate) / (users + _PRIOR_USERS)).astype(np.float32)}

    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        weights = histories.weights * (1 + histories.ages) ** -_FORGETTING
        weights *= np.sqrt(self.arrays["return_rates"][histories.items])
        return histories.weighted(weights, len(self.catalogue))

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return Candidates.empty(len(items), k)

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        histories = queries.histories

        def summed(values: np.ndarray) -> np.ndarray:
            return values_at(histories.weighted(values, len(self.catalogue)), candidates)

        counts = summed(np.ones(len(histories.items)))
        is_in_history = counts > 0
        features = [
            is_in_history,
            np.log1p(counts),
            share_of_best(counts),
            summed(histories.weights) / np.maximum(counts, 1),
        ]
        scores = values_at(self.scores(histories), candidates)
        features += [np.log1p(scores), share_of_best(scores)]
        features += [np.sqrt(summed(decay**histories.ages)) for decay in _DECAYS]
        if histories.types.shape[1] > 1:
            features += [np.log1p(summed(is_of_type)) for is_of_type in histories.types.T]
        log_rates = np.log(self.arrays["return_rates"][candidates])
        return [*features, log_rates, is_in_history * log_rates]
