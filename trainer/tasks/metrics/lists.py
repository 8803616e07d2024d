"""Metrics of recommended lists.

In their `Outcomes`, a row is a user. `labels` counts the user's held-out items, `outputs` has the list's items (-1 past
its end), and `scores` is 1 for each item that is a hit.
"""

import numpy as np

from jagline.trainer.tasks.metrics.base import Outcomes, SumMetric
from jagline.trainer.tasks.metrics.pointwise import MeanMetric


def ndcg(hits: np.ndarray, targets: np.ndarray, k: int | None = None) -> np.ndarray:
    """Returns each user's NDCG, from `hits` of [users, ranks] and each user's number of held-out items.

    By default, the cut-off `k` is the number of ranks.
    """
    k = k or hits.shape[1]
    discounts = 1 / np.log2(np.arange(k) + 2)
    hits = hits[:, :k]
    ideal = discounts.cumsum()[np.minimum(targets, k).astype(np.int64) - 1]
    return np.asarray((hits * discounts[: hits.shape[1]]).sum(1) / ideal)


class _ListMetric(MeanMetric):
    default_k = 10
    score_kinds = ("list",)


class ListNdcg(_ListMetric):
    title = "NDCG"

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return ndcg(rows.scores, rows.labels, self.k)


class ListRecall(_ListMetric):
    title = "recall"

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return np.asarray(rows.scores[:, : self.k].sum(1) / rows.labels)


class HitRate(_ListMetric):
    title = "hit rate"

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return np.asarray(rows.scores[:, : self.k].max(1))


class ListMrr(_ListMetric):
    title = "MRR"

    def per_row(self, rows: Outcomes) -> np.ndarray:
        hits = rows.scores[:, : self.k]
        return np.asarray((hits / np.arange(1, hits.shape[1] + 1)).max(1))


class Coverage(SumMetric):
    """The share of the catalogue that some user is recommended."""

    default_k = 10
    score_kinds = ("list",)

    def sums(self, rows: Outcomes) -> np.ndarray:
        items = rows.outputs[:, : self.k].astype(np.int64)
        return np.bincount(items[items >= 0], minlength=rows.shared["catalogue"])

    def of_sums(self, sums: np.ndarray) -> float | None:
        return float(np.count_nonzero(sums) / len(sums))
