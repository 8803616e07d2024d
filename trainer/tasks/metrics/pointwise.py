"""Metrics that are means over the rows."""

import math
from abc import abstractmethod

import numpy as np

from jagline.trainer.tasks.metrics.base import Outcomes, SumMetric


class MeanMetric(SumMetric):
    """The weighted mean of a figure per row. `report` and `compare` can put an interval on these."""

    @abstractmethod
    def per_row(self, rows: Outcomes) -> np.ndarray: ...

    def sums(self, rows: Outcomes) -> list[float]:
        return [np.sum(self.per_row(rows) * rows.weights), rows.weights.sum()]


def log_losses(rows: Outcomes) -> np.ndarray:
    """Returns each row's log loss. It is computed from the logits, since scores can round to 0 or 1."""
    if "log_losses" not in rows.shared:
        logits = rows.outputs
        if logits.shape[1] == 1:
            logit = logits[:, 0]
            losses = np.maximum(logit, 0) - logit * rows.labels + np.log1p(np.exp(-np.abs(logit)))
        else:
            losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), rows.labels.astype(np.int64)]
        rows.shared["log_losses"] = losses
    return np.asarray(rows.shared["log_losses"])


class LogLoss(MeanMetric):
    title = "log loss"
    higher_is_better = False
    score_kinds = ("probability", "classes")

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return log_losses(rows)


class Accuracy(MeanMetric):
    score_kinds = ("probability", "classes")

    def per_row(self, rows: Outcomes) -> np.ndarray:
        if self.task.score_kind == "classes":
            return np.asarray(rows.scores.argmax(1) == rows.labels, np.float64)
        return np.where(rows.score > 0.5, rows.labels, 1 - rows.labels)


class Mae(MeanMetric):
    title = "MAE"
    higher_is_better = False
    score_kinds = ("probability", "amount")

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return np.asarray(np.abs(rows.score - rows.labels))


class Rmse(MeanMetric):
    title = "RMSE"
    higher_is_better = False
    score_kinds = ("probability", "amount")

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return np.asarray(np.square(rows.score - rows.labels))

    def of_sums(self, sums: np.ndarray) -> float | None:
        return math.sqrt(max(sums[0] / sums[1], 0)) if sums[1] else None


class TrainingLoss(MeanMetric):
    """The task's own loss, which is the one figure that tasks of any kinds can add up."""

    higher_is_better = False

    def per_row(self, rows: Outcomes) -> np.ndarray:
        import torch

        return self.task.loss(torch.from_numpy(rows.outputs), torch.from_numpy(rows.labels)).numpy()


class PositiveRate(MeanMetric):
    title = "positive rate"
    higher_is_better = None
    score_kinds = ("probability",)

    def per_row(self, rows: Outcomes) -> np.ndarray:
        return rows.labels


class Calibration(SumMetric):
    title = "predicted / actual"
    score_kinds = ("probability", "amount")

    @classmethod
    def goodness(cls, value: float) -> float:
        return -abs(value - 1)

    def sums(self, rows: Outcomes) -> list[float]:
        return [np.sum(rows.score * rows.weights), np.sum(rows.labels * rows.weights)]


class NormalizedEntropy(SumMetric):
    """The log loss, divided by that of always predicting the positive rate."""

    title = "normalized entropy"
    higher_is_better = False
    score_kinds = ("probability",)

    def sums(self, rows: Outcomes) -> list[float]:
        return [np.sum(log_losses(rows) * rows.weights), np.sum(rows.labels * rows.weights), rows.weights.sum()]

    def of_sums(self, sums: np.ndarray) -> float | None:
        loss, positives, total = sums
        if not 0 < positives < total:
            return None
        rate = positives / total
        entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
        return float(loss / total / entropy)
