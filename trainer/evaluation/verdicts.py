"""Warnings that follow from a held-out set's figures."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.registry import Tasks

BASELINES = {"popularity": "popularity", "item_knn": "item-kNN"}
_NO_GAIN = 0.999  # a loss, as a share of the best constant's


def verdicts(tasks: Tasks, split: str, metrics: Mapping[str, Any], scored: Scored | None) -> Iterator[str]:
    """Yields a warning for each task whose rows show nothing, or whose model is no better than a constant.

    `split` is `validation` or `test`. Without `scored`, only binary tasks are held against a constant.
    """
    remedy = " They cannot pick the best model: give --valid rows with every class." if split == "validation" else ""
    for index, task in enumerate(tasks):
        figures = metrics["tasks"][task.name] if "tasks" in metrics else metrics
        labels = None if scored is None else scored.labels[scored.known(index), index]
        if not figures["rows"]:
            yield f"The {split} rows have no labels for {task.name}.{remedy}"
        elif figures.get("positive_rate") in (0, 1) or (labels is not None and labels.min() == labels.max()):
            kind = "one value" if task.score_kind == "amount" else "one class"
            yield f"The {split} rows have only {kind} of {task.name}.{remedy}"
        elif (relative := _relative_loss(task, figures, labels)) is not None and relative >= _NO_GAIN:
            yield (
                f"On the {split} rows, the model predicts {task.name} no better than a constant: its "
                f"{'RMSE' if task.score_kind == 'amount' else 'log loss'} is {relative:.3f} times the constant's."
            )


def retrieval_verdicts(split: str, metrics: Mapping[str, Any], baselines: Mapping[str, Any]) -> Iterator[str]:
    """Yields a warning if no user could be measured, or if a baseline does as well as the model."""
    if not metrics["rows"]:
        yield f"No {split} user has an item that is new to them. To rank repeats, set events.exclude_seen=false."
    elif better := [BASELINES[name] for name, figures in baselines.items() if figures["ndcg@10"] >= metrics["ndcg@10"]]:
        yield f"On the {split} users, the model's NDCG at 10 is no better than that of {' or of '.join(better)}."


def _relative_loss(task: Task, metrics: Mapping[str, Any], labels: np.ndarray | None) -> float | None:
    """Returns the model's loss as a share of the best constant's, if that is known."""
    if task.score_kind == "probability" or labels is None:
        return metrics.get("weighted_normalized_entropy") or metrics.get("normalized_entropy")
    if task.score_kind == "amount":
        return metrics.get("rmse") and metrics["rmse"] / labels.std()
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return metrics.get("logloss") and metrics["logloss"] / -(shares @ np.log(shares))
