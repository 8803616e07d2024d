"""Metrics within each group of `data.group`. With tied scores, a metric is its mean over all orders of the tie."""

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
    """Rows sorted by group, and within a group from the highest score down. A tie is a run of equal scores.

    Attributes:
        labels: Each row's label.
        weights: Each row's weight.
        starts: Each group's first row.
        sizes: Each group's number of rows.
        tie_starts: Each tie's first row. A row whose score is unique is a tie of its own.
        tie_sizes: Each tie's number of rows.
        tie_groups: The group that each tie lies in.
    """

    labels: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    tie_starts: np.ndarray
    tie_sizes: np.ndarray
    tie_groups: np.ndarray

    @staticmethod
    def of(rows: Outcomes) -> "Ranked":
        """Sorts the rows that have a group. All metrics of these rows share the result."""
        if "ranked" not in rows.shared:
            assert rows.groups is not None
            order = np.lexsort((-rows.score, rows.groups))
            order = order[rows.groups[order] != NO_GROUP]
            starts = run_starts(rows.groups[order])
            tie_starts = np.union1d(starts, run_starts(rows.score[order]))
            rows.shared["ranked"] = Ranked(
                labels=rows.labels[order],
                weights=rows.weights[order],
                starts=starts,
                sizes=np.diff(starts, append=len(order)),
                tie_starts=tie_starts,
                tie_sizes=np.diff(tie_starts, append=len(order)),
                tie_groups=np.searchsorted(starts, tie_starts, "right") - 1,
            )
        ranked: Ranked = rows.shared["ranked"]
        return ranked

    @property
    def ranks(self) -> np.ndarray:
        """Each row's rank in its group, from 0."""
        return np.arange(len(self.labels)) - np.repeat(self.starts, self.sizes)

    def per_group(self, values: np.ndarray) -> np.ndarray:
        """Sums a value per row over each group."""
        return np.add.reduceat(values, self.starts)

    def per_tie(self, values: np.ndarray) -> np.ndarray:
        """Sums a value per row over each tie."""
        return np.add.reduceat(values, self.tie_starts)

    def tie_averaged(self, values: np.ndarray) -> np.ndarray:
        """Replaces each row's value by the mean of its tie."""
        return np.repeat(self.per_tie(values) / self.tie_sizes, self.tie_sizes)


class GroupMetric(RowMetric):
    """The weighted mean of a figure per group, over the groups that define it."""

    needs_groups = True
    score_kinds: ClassVar[tuple[ScoreKind, ...]] = ("probability",)

    @abstractmethod
    def per_group(self, ranked: Ranked) -> np.ndarray:
        """Returns each group's figure, or NaN for a group to leave out."""

    def group_weights(self, ranked: Ranked) -> np.ndarray:
        """Returns each group's weight, which by default is the mean weight of its rows."""
        return np.asarray(ranked.per_group(ranked.weights) / ranked.sizes)

    def of_rows(self, rows: Outcomes) -> float | None:
        ranked = Ranked.of(rows)
        if not len(ranked.labels):
            return None
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.per_group(ranked)
        known = ~np.isnan(values)
        weights = self.group_weights(ranked)[known]
        return float(np.average(values[known], weights=weights)) if weights.any() else None


class GroupAuc(GroupMetric):
    """The mean AUC of the groups that have both classes, each weighted by its rows."""

    title = "group AUC"

    def per_group(self, ranked: Ranked) -> np.ndarray:
        positives = ranked.per_tie(ranked.labels * ranked.weights)
        negatives = ranked.per_tie((1 - ranked.labels) * ranked.weights)
        first_ties = run_starts(ranked.tie_groups)
        positives_before = np.cumsum(positives) - positives
        positives_above = positives_before - positives_before[first_ties][ranked.tie_groups]  # within the tie's group
        right_pairs = np.add.reduceat(negatives * (positives_above + positives / 2), first_ties)
        pairs = np.add.reduceat(positives, first_ties) * np.add.reduceat(negatives, first_ties)
        return np.where(pairs > 0, right_pairs / pairs, np.nan)

    def group_weights(self, ranked: Ranked) -> np.ndarray:
        return ranked.per_group(ranked.weights)


class Ndcg(GroupMetric):
    """The NDCG with each row's label as its gain. It is undefined if any label is negative."""

    title = "NDCG"
    default_k = 10
    score_kinds = ("probability", "amount")
    for_lists = ListNdcg

    def per_group(self, ranked: Ranked) -> np.ndarray:
        if ranked.labels.min() < 0:
            return np.full(len(ranked.starts), np.nan)
        ranks = ranked.ranks
        discounts = np.where(ranks < self.k, 1 / np.log2(ranks + 2), 0)
        ideal = ranked.labels[np.lexsort((-ranked.labels, np.repeat(ranked.starts, ranked.sizes)))]
        dcg = ranked.per_group(ranked.tie_averaged(ranked.labels) * discounts)
        return np.asarray(dcg / ranked.per_group(ideal * discounts))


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
        ties = ties[run_starts(ranked.tie_groups[ties])]  # each group's first tie that holds a positive
        groups = ranked.tie_groups[ties]
        sizes = ranked.tie_sizes[ties]
        positives = positives[ties]
        first_rank = ranked.tie_starts[ties] - ranked.starts[groups] + 1
        expected = np.zeros(len(ties))
        # Over all orders of the tie, this sums the chance that its first positive lies at each offset.
        chance_none_yet = np.ones(len(ties))
        for offset in range(min(self.k, sizes.max(initial=0))):
            chance_here = chance_none_yet * np.minimum(positives / np.maximum(sizes - offset, 1), 1)
            rank = first_rank + offset
            expected += np.where(rank <= self.k, chance_here / rank, 0)
            chance_none_yet -= chance_here
        values = np.full(len(ranked.starts), np.nan)
        values[groups] = expected
        return values
