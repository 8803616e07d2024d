"""How much scores say about labels, on a scale that holds from one day to the next: 0 is chance, and 1 is perfect.

On rows whose labels are broken, every model is as bad as any other. Only the fall from an earlier skill shows that.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.registry import MetricSpec
from jagline.trainer.tasks.registry import Tasks

Skills = dict[str, list[float]]  # by task, the skill and its standard error

_ERRORS = 2.5


def skill(task: Task, labels: np.ndarray, scores: np.ndarray) -> list[float]:
    """2 AUC - 1 for a binary task, and otherwise the correlation. `scores` is [rows, width], of labelled rows."""
    rows = len(labels)
    if task.score_kind == "probability" and not task.config.soft:
        auc = MetricSpec.parse("auc").measure(task, Outcomes(labels, scores, scores, np.ones(rows), None))
        return _from_auc(auc, float(labels.mean()), rows)
    truth = labels[:, None] == np.arange(task.width) if task.score_kind == "classes" else labels[:, None]
    first, second = ((values - values.mean(0)).ravel() for values in (truth.astype(np.float64), scores))
    return [float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1.0)), rows**-0.5]


def list_skill(ndcg: float, users: int) -> list[float]:
    """For retrieval it is the NDCG at 10. The error is the largest that values between 0 and 1 can have."""
    return [ndcg, (ndcg * (1 - ndcg) / users) ** 0.5]


def skills_of(tasks: Tasks, metrics: Mapping[str, Any], scores: pa.Table | None = None) -> Skills:
    """Of an evaluation. Without its `scores`, only those of binary tasks and retrieval are known."""
    found: Skills = {}
    for task, span in zip(tasks, tasks.spans, strict=True):
        own = metrics.get("tasks", {}).get(task.name, metrics)
        if task.score_kind == "list":
            found |= {task.name: list_skill(own["ndcg@10"], own["rows"])} if own["rows"] else {}
        elif own.get("positive_rate") is not None and not task.config.soft:
            found[task.name] = _from_auc(own.get("auc"), own["positive_rate"], own["rows"])
        elif scores is not None and own["rows"]:
            labels = scores[tasks.column_name("label", task)].to_numpy()
            values = np.stack([scores[name].to_numpy() for name in tasks.score_names()[span]], 1)
            found[task.name] = skill(task, labels[~np.isnan(labels)], values[~np.isnan(labels)])
    return found


def lost_task(earlier: Skills, now: Skills, kept_share: float = 0.5) -> str | None:
    """A task that clearly had skill, and clearly has less than this share of it now."""
    for task in filter(now.__contains__, earlier):
        least, most = earlier[task][0] - _ERRORS * earlier[task][1], now[task][0] + _ERRORS * now[task][1]
        if least > 0 and most < kept_share * least:
            return task
    return None


def _from_auc(auc: float | None, rate: float, rows: int) -> list[float]:
    """The error is that of a model with no skill (Mann and Whitney), which is about the largest."""
    return [0.0, rows**-0.5] if auc is None else [2 * auc - 1, (3 * rows * rate * (1 - rate)) ** -0.5]
