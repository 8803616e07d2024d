"""How much scores say about labels, on a scale that holds from one day to the next: 0 is chance, and 1 is perfect.

On rows whose labels are broken, every model is as bad as any other. Only the fall from an earlier skill shows that.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.registry import MetricSpec
from jagline.trainer.tasks.registry import Tasks

Skills = dict[str, list[float]]  # by task, the skill and its standard error

_ERRORS = 2.5


def skill(task: Task, rows: Outcomes) -> list[float]:
    """2 AUC - 1 for a binary task, the NDCG at 10 for lists, and otherwise the correlation of score and label."""
    count = len(rows.labels)
    if task.score_kind == "list":
        return _from_ndcg(MetricSpec.parse("ndcg@10").for_task(task).measure(task, rows) or 0.0, count)
    if task.score_kind == "probability" and not task.config.soft:
        ranked = replace(rows, outputs=rows.scores, shared={})
        return _from_auc(MetricSpec.parse("auc").measure(task, ranked), float(rows.labels.mean()), count)
    truth = rows.labels[:, None] == np.arange(task.width) if task.score_kind == "classes" else rows.labels[:, None]
    first, second = ((values - values.mean(0)).ravel() for values in (truth.astype(np.float64), rows.scores))
    return [float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1.0)), count**-0.5]


def skills_of(tasks: Tasks, metrics: Mapping[str, Any], scored: Scored | None = None) -> Skills:
    """The skills that an evaluation shows. Without its rows, only those of binary tasks and lists are known."""
    found: Skills = {}
    for index, task in enumerate(tasks):
        figures = metrics.get("tasks", {}).get(task.name, metrics)
        if not figures["rows"]:
            continue
        if task.score_kind == "list":
            found[task.name] = _from_ndcg(figures["ndcg@10"], figures["rows"])
        elif figures.get("positive_rate") is not None and not task.config.soft:
            found[task.name] = _from_auc(figures.get("auc"), figures["positive_rate"], figures["rows"])
        elif scored is not None:
            found[task.name] = skill(task, scored.task(index))
    return found


def lost_task(earlier: Skills, now: Skills, kept_share: float = 0.5) -> str | None:
    """A task that clearly had skill, and clearly has less than this share of it now."""
    for task in filter(now.__contains__, earlier):
        least = earlier[task][0] - _ERRORS * earlier[task][1]
        most = now[task][0] + _ERRORS * now[task][1]
        if least > 0 and most < kept_share * least:
            return task
    return None


def broken_task(earlier: Skills, now: Skills) -> str | None:
    """A task that has clearly lost half of its skill, or that has clearly fallen to where chance explains the rest."""
    fallen = (task for task in earlier if task in now and change(earlier[task], now[task]) < -_ERRORS)
    return lost_task(earlier, now) or next((task for task in fallen if not has_skill(now[task])), None)


def has_skill(measured: list[float]) -> bool:
    return measured[0] > 2 * measured[1]


def change(earlier: list[float], now: list[float]) -> float:
    """The gain from one measured skill to another, in standard errors."""
    return (now[0] - earlier[0]) / max(math.hypot(earlier[1], now[1]), 1e-9)


def _from_auc(auc: float | None, rate: float, rows: int) -> list[float]:
    """The error is that of a model with no skill (Mann and Whitney), which is about the largest."""
    return [0.0, rows**-0.5] if auc is None else [2 * auc - 1, (3 * rows * rate * (1 - rate)) ** -0.5]


def _from_ndcg(ndcg: float, users: int) -> list[float]:
    """The error is the largest that values between 0 and 1 can have."""
    return [ndcg, (ndcg * (1 - ndcg) / users) ** 0.5]
