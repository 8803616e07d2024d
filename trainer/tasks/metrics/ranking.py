"""Metrics within each group of `data.group`. Tied scores count as the mean over their orders."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.keys.grouping import run_starts
from jagline.trainer.tasks.base import ScoreKind
from jagline.trainer.tasks.metrics.base import Outcomes, RowMetric
from jagline.trainer.tasks.metrics.lists import ListMrr, ListNdcg, ListRecall


@dataclass
class Ranked:
    """Rows by group, and within it by falling score. A tie is a run of equal scores."""

    labels: np.ndarray
    weights: np.ndarray
    starts: np.ndarray  # of each group
    sizes: np.ndarray
    tie_starts: np.ndarray
    tie_sizes: np.ndarray
    tie_groups: np.ndarray

    @staticmethod
    def of(rows: Outcomes) -> "Ranked":
        if "ranked" not in rows.shared:
            assert rows.groups is not None
            order = np.lexsort((-rows.score, rows.groups))
            order = order[rows.groups[order] != NO_GROUP]
            starts = run_starts(rows.groups[order])
            ties = np.union1d(starts, run_starts(rows.score[order]))
            sizes, tie_sizes = (np.diff(runs, append=len(order)) for runs in (starts, ties))
            groups = np.searchsorted(starts, ties, "right") - 1
            rows.shared["ranked"] = Ranked(
                rows.labels[order], rows.weights[order], starts, sizes, ties, tie_sizes, groups
            )
        ranked: Ranked = rows.shared["ranked"]
        return ranked

    @property
    def ranks(self) -> np.ndarray:
        """Each row's place in its group, from 0."""
        return np.arange(len(self.labels)) - np.repeat(self.starts, self.sizes)

    def per_group(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def per_tie(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.tie_starts)

    def tie_averaged(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(self.per_tie(values) / self.tie_sizes, self.tie_sizes)


class GroupMetric(RowMetric):
    """The weighted mean of a figure per group, over the groups that define it."""

    needs_groups = True
    score_kinds: ClassVar[tuple[ScoreKind, ...]] = ("probability",)

    @abstractmethod
    def per_group(self, ranked: Ranked) -> np.ndarray:
        """NaN for a group to leave out."""

    def group_weights(self, ranked: Ranked) -> np.ndarray:
        """The mean weight of each group's rows."""
        return np.asarray(ranked.per_group(ranked.weights) / ranked.sizes)

    def of_rows(self, rows: Outcomes) -> float | None:
        if not len((ranked := Ranked.of(rows)).labels):
            return None
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.per_group(ranked)
        known = ~np.isnan(values)
        weights = self.group_weights(ranked)[known]
        return float(np.average(values[known], weights=weights)) if weights.any() else None


class GroupAuc(GroupMetric):
    """Over the groups that have both classes, weighted by their rows."""

    title = "group AUC"

    def per_group(self, ranked: Ranked) -> np.ndarray:
        positives, negatives = (ranked.per_tie(share * ranked.weights) for share in (ranked.labels, 1 - ranked.labels))
        above = np.cumsum(positives) - positives
        first_ties = run_starts(ranked.tie_groups)
        wins = negatives * (above - above[first_ties][ranked.tie_groups] + positives / 2)
        wins, positives, negatives = (np.add.reduceat(part, first_ties) for part in (wins, positives, negatives))
        return np.where(positives * negatives > 0, wins / (positives * negatives), np.nan)

    def group_weights(self, ranked: Ranked) -> np.ndarray:
        return ranked.per_group(ranked.weights)


class Ndcg(GroupMetric):
    """A row's gain is its label. Undefined if any is negative."""

    title = "NDCG"
    default_k = 10
    score_kinds = ("probability", "amount")
    for_lists = ListNdcg

    def per_group(self, ranked: Ranked) -> np.ndarray:
        if ranked.labels.min() < 0:
            return np.full(len(ranked.starts), np.nan)
        discounts = ((ranks := ranked.ranks) < self.k) / np.log2(ranks + 2)
        ideal = ranked.labels[np.lexsort((-ranked.labels, np.repeat(ranked.starts, ranked.sizes)))]
        return np.asarray(
            ranked.per_group(ranked.tie_averaged(ranked.labels) * discounts) / ranked.per_group(ideal * discounts)
        )


class Recall(GroupMetric):
    """The share of a group's positives that are among its first k."""

    title = "recall"
    default_k = 10
    for_lists = ListRecall

    def per_group(self, ranked: Ranked) -> np.ndarray:
        found = ranked.per_group(ranked.tie_averaged(ranked.labels) * (ranked.ranks < self.k))
        return np.asarray(found / ranked.per_group(ranked.labels))


class Mrr(GroupMetric):
    """One over the rank of a group's first positive, or 0 past k. A soft label counts as positive above one half."""

    title = "MRR"
    default_k = 10
    for_lists = ListMrr

    def per_group(self, ranked: Ranked) -> np.ndarray:
        positives = ranked.per_tie((ranked.labels > 0.5).astype(np.int64))
        ties = np.flatnonzero(positives)
        ties = ties[run_starts(ranked.tie_groups[ties])]  # each group's first that holds a positive
        groups = ranked.tie_groups[ties]
        sizes = ranked.tie_sizes[ties]
        positives = positives[ties]
        first_rank = ranked.tie_starts[ties] - ranked.starts[groups] + 1
        expected = np.zeros(len(ties))
        none_yet = np.ones(len(ties))
        for place in range(min(self.k, sizes.max(initial=0))):
            here = none_yet * np.minimum(positives / np.maximum(sizes - place, 1), 1)
            expected += here * (first_rank + place <= self.k) / (first_rank + place)
            none_yet -= here
        values = np.full(len(ranked.starts), np.nan)
        values[groups] = expected
        return values
