"""Metrics over a whole data set. TorchRec's cover a window only, and its AUC is wrong on ties. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Metrics = dict[str, float | int | None]


def probabilities(logits: np.ndarray) -> np.ndarray:
    """In float64, where different logits stay different scores."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


@dataclass
class Totals:
    rows: float
    positives: float
    scores: float
    logloss: float

    def metrics(self, auc: float | None) -> Metrics:
        rate = self.positives / self.rows if self.rows else 0
        entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)) if 0 < rate < 1 else None
        logloss = self.logloss / self.rows if self.rows else None
        return {
            "rows": int(self.rows),
            "auc": auc,
            "logloss": logloss,
            "normalized_entropy": logloss / entropy if logloss is not None and entropy else None,
            "calibration": self.scores / self.positives if self.positives else None,
            "positive_rate": rate if self.rows else None,
        }


def exact_metrics(labels: np.ndarray, logits: np.ndarray, groups: np.ndarray | None = None) -> Metrics:
    """Rows whose label is NaN are left out. What the rows cannot define, such as the AUC of one class, is None."""
    known = ~np.isnan(labels)
    positive, logits = labels[known] > 0, logits[known].astype(np.float64)
    scores = probabilities(logits)
    logloss = np.logaddexp(0, np.where(positive, -logits, logits)).sum()
    metrics = Totals(len(scores), float(positive.sum()), float(scores.sum()), float(logloss)).metrics(
        auc(positive, scores)
    )
    return metrics if groups is None else metrics | {"gauc": group_auc(positive, scores, groups[known])}


def auc(positive: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a positive row outscores a negative one, with ties counting half."""
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    beaten = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))  # type: ignore[call-overload]
    return beaten / (2 * len(positives) * len(negatives))


def group_auc(positive: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean AUC of the groups that have both classes, weighted by their rows."""
    if not len(scores):
        return None
    order = np.lexsort((scores, groups))
    positive, scores, groups = positive[order], scores[order], groups[order]
    new_group = np.concatenate([[True], groups[1:] != groups[:-1]])
    starts = np.flatnonzero(new_group)
    ties = np.flatnonzero(new_group | np.concatenate([[True], scores[1:] != scores[:-1]]))
    tie_sizes, sizes = np.diff(ties, append=len(scores)), np.diff(starts, append=len(scores))
    ranks = np.repeat(ties + (tie_sizes + 1) / 2, tie_sizes) - np.repeat(starts, sizes)
    positives = np.add.reduceat(positive.astype(np.float64), starts)
    pairs = positives * (sizes - positives)
    if not (mixed := pairs > 0).any():
        return None
    wins = np.add.reduceat(ranks * positive, starts) - positives * (positives + 1) / 2
    return float(np.average(wins[mixed] / pairs[mixed], weights=sizes[mixed]))


def binned_auc(negatives: np.ndarray, positives: np.ndarray) -> tuple[float | None, float | None]:
    """The AUC from counts per bin of rising score, and the most by which it can differ from the exact one."""
    pairs = positives.sum() * negatives.sum()
    if not pairs:
        return None, None
    undecided = float(positives @ negatives / pairs / 2)
    return float(positives @ np.cumsum(negatives) / pairs) - undecided, undecided


def describe(metrics: Mapping[str, Any]) -> str:
    """One line for a person."""
    if "tasks" in metrics:
        return "; ".join(f"{task}: {describe(values)}" for task, values in metrics["tasks"].items())
    names = {"auc": "AUC", "gauc": "group AUC", "logloss": "log loss"}
    figures = [f"{name} {metrics[key]:.4f}" for key, name in names.items() if metrics.get(key) is not None]
    return ", ".join([*figures, f"{metrics['rows']:,} rows"])
