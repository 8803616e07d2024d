"""Metrics of recommended lists. A row is a user: `labels` counts the held-out items, `outputs` has the list's items
(-1 past its end), and `scores` is 1 for each that is a hit."""

import numpy as np

from jagline.trainer.tasks.metrics.base import Outcomes, SumMetric
from jagline.trainer.tasks.metrics.pointwise import MeanMetric


class _ListMetric(MeanMetric):
    default_k = 10
    score_kinds = ("list",)


class ListNdcg(_ListMetric):
    title = "NDCG"

    def per_row(self, rows: Outcomes) -> np.ndarray:
        discounts = 1 / np.log2(np.arange(self.k) + 2)
        hits = rows.scores[:, : self.k]
        ideal = discounts.cumsum()[np.minimum(rows.labels, self.k).astype(np.int64) - 1]
        return np.asarray((hits * discounts[: hits.shape[1]]).sum(1) / ideal)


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
