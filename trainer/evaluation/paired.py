"""How two sets of scores for the same rows differ, by a metric that suits the task, with an interval."""

import numpy as np

from jagline.trainer.evaluation.delong import Difference, auc_difference
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.pointwise import MeanMetric
from jagline.trainer.tasks.metrics.registry import MetricSpec


def compared_by(task: Task) -> tuple[MetricSpec, MetricSpec]:
    """Returns the metric that gets an interval, and a second to show beside it."""
    by_kind = {"probability": ("auc", "logloss"), "amount": ("rmse", "mae"), "classes": ("logloss", "accuracy")}
    if task.score_kind == "list":
        return MetricSpec.parse("ndcg@10").for_task(task), MetricSpec.parse("hit_rate@10").for_task(task)
    # DeLong's interval on the AUC needs hard labels.
    first, second = ("logloss", "auc") if task.config.soft else by_kind[task.score_kind]
    return MetricSpec.parse(first), MetricSpec.parse(second)


def difference(task: Task, first: Outcomes, second: Outcomes, spec: MetricSpec | None = None) -> Difference | None:
    """Returns the second's metric less the first's, or None with too few rows. By default that is `compared_by`'s."""
    spec = spec or compared_by(task)[0]
    metric = spec.build(task)
    if not isinstance(metric, MeanMetric):
        return auc_difference(first.labels > 0, first.score, second.score)
    if len(first.labels) < 2 or not first.weights.any():
        return None
    gains = (metric.per_row(second) - metric.per_row(first)) * first.weights / first.weights.mean()
    change = (spec.measure(task, second) or 0) - (spec.measure(task, first) or 0)
    # The delta method gives the error of a metric that is a function of a mean, such as RMSE.
    slope = change / gains.mean() if gains.mean() else 1.0
    return Difference.of(change, float(abs(slope) * gains.std(ddof=1) / np.sqrt(len(gains))))
