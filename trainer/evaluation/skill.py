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
    """Returns the skill and its standard error.

    The skill is 2 AUC - 1 for a binary task, the NDCG at 10 for lists, or else the correlation of score and label.
    """
    count = len(rows.labels)
    if task.score_kind == "list":
        return _from_ndcg(MetricSpec.parse("ndcg@10").for_task(task).measure(task, rows) or 0.0, count)
    if task.score_kind == "probability" and not task.config.soft:
        ranked = replace(rows, outputs=rows.scores, shared={})
        return _from_auc(MetricSpec.parse("auc").measure(task, ranked), float(rows.labels.mean()), count)
    truth = rows.labels[:, None] == np.arange(task.width) if task.score_kind == "classes" else rows.labels[:, None]
    return [_correlation(truth.astype(np.float64), rows.scores), count**-0.5]


def _correlation(labels: np.ndarray, scores: np.ndarray) -> float:
    """Returns the correlation of two [rows, columns] arrays, each centred by column, or 0 if one is constant."""
    labels = (labels - labels.mean(0)).ravel()
    scores = (scores - scores.mean(0)).ravel()
    return float(labels @ scores / (np.linalg.norm(labels) * np.linalg.norm(scores) or 1.0))


def skills_of(tasks: Tasks, metrics: Mapping[str, Any], scored: Scored | None = None) -> Skills:
    """Returns the skills that an evaluation shows. Without its rows, only those of binary tasks and lists are known."""
    skills: Skills = {}
    for index, task in enumerate(tasks):
        figures = metrics.get("tasks", {}).get(task.name, metrics)
        if not figures["rows"]:
            continue
        if task.score_kind == "list":
            skills[task.name] = _from_ndcg(figures["ndcg@10"], figures["rows"])
        elif figures.get("positive_rate") is not None and not task.config.soft:
            skills[task.name] = _from_auc(figures.get("auc"), figures["positive_rate"], figures["rows"])
        elif scored is not None:
            skills[task.name] = skill(task, scored.task(index))
    return skills


def lost_task(earlier: Skills, now: Skills, kept_share: float = 0.5) -> str | None:
    """Returns a task that clearly had skill, and clearly has less than `kept_share` of it now, if there is one."""
    for task, (earlier_skill, earlier_error) in earlier.items():
        if task not in now:
            continue
        skill_now, error_now = now[task]
        least_earlier = earlier_skill - _ERRORS * earlier_error
        most_now = skill_now + _ERRORS * error_now
        if least_earlier > 0 and most_now < kept_share * least_earlier:
            return task
    return None


def broken_task(earlier: Skills, now: Skills) -> str | None:
    """Returns a task that has clearly lost half of its skill, or has clearly fallen to where chance explains it."""
    fallen = (task for task in earlier if task in now and change(earlier[task], now[task]) < -_ERRORS)
    return lost_task(earlier, now) or next((task for task in fallen if not has_skill(now[task])), None)


def has_skill(measured: list[float]) -> bool:
    """Returns whether a skill is more than two standard errors above chance."""
    value, error = measured
    return value > 2 * error


def change(earlier: list[float], now: list[float]) -> float:
    """Returns the gain from one measured skill to another, in standard errors."""
    return (now[0] - earlier[0]) / max(math.hypot(earlier[1], now[1]), 1e-9)


def _from_auc(auc: float | None, rate: float, rows: int) -> list[float]:
    """Returns the skill with the error of a model that has none (Mann and Whitney), which is about the largest."""
    return [0.0, rows**-0.5] if auc is None else [2 * auc - 1, (3 * rows * rate * (1 - rate)) ** -0.5]


def _from_ndcg(ndcg: float, users: int) -> list[float]:
    """Returns the skill with the largest error that a mean of values between 0 and 1 can have."""
    return [ndcg, (ndcg * (1 - ndcg) / users) ** 0.5]
