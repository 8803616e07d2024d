"""The areas under the ROC and precision-recall curves. A soft label counts as that share of a positive row."""

import numpy as np

from jagline.batches.keys.grouping import run_starts
from jagline.trainer.tasks.metrics.base import Outcomes, RowMetric, SumMetric

_BINS = 1 << 18
_LOGIT_RANGE = 20.0


def _levels(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `[2, distinct scores]`: the weight of the negatives and of the positives at each score, lowest first."""
    if not len(scores):
        return np.zeros((2, 0))
    order = np.argsort(scores)
    positives = (labels * weights)[order]
    negatives = weights[order] - positives
    return np.add.reduceat(np.stack([negatives, positives]), run_starts(scores[order]), axis=1)


def roc_area(levels: np.ndarray) -> float | None:
    """Returns the AUC from the weights of the negatives and the positives at each score, lowest first."""
    negatives, positives = levels
    pairs = positives.sum() * negatives.sum()
    negatives_beaten = np.cumsum(negatives) - negatives / 2  # a tie counts half
    return float(np.sum(positives * negatives_beaten) / pairs) if pairs else None


def average_precision(levels: np.ndarray) -> float | None:
    negatives, positives = levels[:, ::-1]
    if not (positives.any() and negatives.any()):
        return None
    has_positives = positives > 0
    true_positives = np.cumsum(positives)
    predicted_positives = true_positives + np.cumsum(negatives)
    weighted_precisions = positives[has_positives] * true_positives[has_positives] / predicted_positives[has_positives]
    return float(np.sum(weighted_precisions) / true_positives[-1])


def auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns the chance that a positive row outscores a negative one, with ties counting half."""
    return roc_area(_levels(labels, scores, np.ones(len(labels))))


def _shared_levels(rows: Outcomes) -> np.ndarray:
    if "levels" not in rows.shared:
        rows.shared["levels"] = _levels(rows.labels, rows.score, rows.weights)
    return np.asarray(rows.shared["levels"])


class _Binned(SumMetric):
    """Sums the weights of the negatives and the positives in narrow bins of the logit, in constant memory."""

    score_kinds = ("probability",)

    def sums(self, rows: Outcomes) -> np.ndarray:
        bins = np.clip((rows.outputs[:, 0] / _LOGIT_RANGE + 1) * (_BINS / 2), 0, _BINS - 1).astype(np.int64)
        return np.stack([np.bincount(bins, share * rows.weights, _BINS) for share in (1 - rows.labels, rows.labels)])


class BinnedAuc(_Binned):
    def of_sums(self, sums: np.ndarray) -> float | None:
        return roc_area(sums)


class BinnedPrAuc(_Binned):
    def of_sums(self, sums: np.ndarray) -> float | None:
        return average_precision(sums)


class AucErrorBound(_Binned):
    """The most by which the binned AUC can differ from the exact one."""

    higher_is_better = None

    def of_sums(self, sums: np.ndarray) -> float | None:
        pairs = sums[0].sum() * sums[1].sum()
        return float(np.sum(sums[0] * sums[1]) / pairs / 2) if pairs else None


class Auc(RowMetric):
    title = "AUC"
    score_kinds = ("probability",)
    bounded = BinnedAuc

    def of_rows(self, rows: Outcomes) -> float | None:
        return roc_area(_shared_levels(rows))


class PrAuc(RowMetric):
    """The area under the precision-recall curve, as average precision."""

    title = "PR-AUC"
    score_kinds = ("probability",)
    bounded = BinnedPrAuc

    def of_rows(self, rows: Outcomes) -> float | None:
        return average_precision(_shared_levels(rows))
