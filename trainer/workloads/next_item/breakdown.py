"""Breaks a pipeline's metrics down: by source, by the length of the history, and by the kind of held-out item."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_text
from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.evaluation.list_scoring import Answered
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, ItemLists, Queries
from jagline.trainer.retrieval.pipeline import RecommendationPipeline, Rules
from jagline.trainer.retrieval.ranked import RankedSources
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics.lists import ndcg

HEADLINE_RANKS = 10  # the k of the metrics here
PIPELINE = "pipeline"  # the row of the whole pipeline, among those of its sources
# Users are grouped by history length, and each group starts at one of these.
_SHORTEST_HISTORIES = (0, 1, 3, 6, 21, 101)
# The report shows this many example users, each with this many events.
_SHOWN_USERS = 5
_SHOWN_EVENTS = 10
_Z_95 = 1.96


class Breakdown:
    """An observer of the `ListScorer` that measures a pipeline.

    It keeps only sums, so its memory does not grow with the number of users.
    """

    def __init__(self, pipeline: RankedSources, encoder: EventEncoder) -> None:
        self._pipeline = pipeline
        self._catalogue = encoder.catalogue
        self._exclude_seen = bool(encoder.config.events.exclude_seen)
        # For each section, row and metric: the number of users, the sum of their values, and the sum of the squares.
        self._sums: dict[tuple[str, str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))
        self.examples: list[dict[str, Any]] = []

    def __call__(self, answered: Answered) -> None:
        queries = answered.queries
        asked = answered.asked
        lists = answered.lists[asked, :HEADLINE_RANKS]
        targets = answered.targets.take(asked)
        histories = queries.histories.take(asked)
        self._add("recommenders", PIPELINE, targets, lists)
        self._add_sources(queries, asked, targets)
        self._add_by_history(histories, targets, lists)
        is_repeat = histories.holds(targets.owners, targets.items)
        self._add("by_item", "in the history", targets.filtered(is_repeat), lists)
        self._add("by_item", "new to the user", targets.filtered(~is_repeat), lists)
        self._add_new_items(queries, asked, targets, lists)
        self._add_examples(histories, targets, lists)

    def figures(self, world: World) -> dict[str, dict[str, dict[str, float]]]:
        """Returns the results by section and row. All ranks must call it.

        Each has the number of `users`, and each metric with the `margin` of its 95% confidence interval.
        """
        totals: dict[tuple[str, ...], np.ndarray] = defaultdict(lambda: np.zeros(3))
        for part in world.all_gather([[key, sums.tolist()] for key, sums in self._sums.items()]):
            for key, sums in part:
                totals[tuple(key)] += sums
        sections: dict[str, dict[str, dict[str, float]]] = {}
        for (section, row, metric), (users, total, squares) in totals.items():
            if users:
                variance = max(squares - total**2 / users, 0) / max(users - 1, 1)
                figures = {
                    "users": int(users),
                    metric: total / users,
                    f"{metric} margin": _Z_95 * (variance / users) ** 0.5,
                }
                sections.setdefault(section, {}).setdefault(row, {}).update(figures)
        return sections

    def _add_sources(self, queries: Queries, asked: np.ndarray, targets: ItemLists) -> None:
        """Measures each source alone, and the recall of the candidates that the ranker is given."""
        for name, source in self._pipeline.sources.items():
            alone = RecommendationPipeline(source, self._catalogue, self._exclude_seen, self._pipeline.popularity)
            self._add("recommenders", name, targets, alone.recommend(queries, HEADLINE_RANKS).items[asked])
        if self._pipeline.ranker:
            candidates = self._pipeline.default_proposals(queries).candidates[asked]
            self._add("candidates", f"best {CANDIDATES}", targets, candidates)

    def _add_by_history(self, histories: ItemLists, targets: ItemLists, lists: np.ndarray) -> None:
        groups = np.searchsorted(_SHORTEST_HISTORIES, histories.lengths, "right") - 1
        for group in range(len(_SHORTEST_HISTORIES)):
            users = np.flatnonzero(groups == group)
            self._add("by_history", _history_name(group), targets.take(users), lists[users])

    def _add_new_items(self, queries: Queries, asked: np.ndarray, targets: ItemLists, lists: np.ndarray) -> None:
        """Measures known and new held-out items apart, and the new ones also in lists of nothing but new items."""
        new_items = np.arange(self._pipeline.new_items.first_row, len(self._catalogue))
        if not len(new_items):
            return
        is_new = targets.items >= new_items[0]
        self._add("new_items", "items with training events", targets.filtered(~is_new & (targets.items >= 0)), lists)
        self._add("new_items", "new items, among all", targets.filtered(is_new), lists)
        if is_new.any():
            pipeline = RecommendationPipeline(self._pipeline, self._catalogue, self._exclude_seen)
            only_new = pipeline.recommend(queries, HEADLINE_RANKS, Rules(allowed=new_items)).items[asked]
            self._add("new_items", "new items, among the new", targets.filtered(is_new), only_new)

    def _add_examples(self, histories: ItemLists, targets: ItemLists, lists: np.ndarray) -> None:
        for user in np.flatnonzero(histories.lengths)[: _SHOWN_USERS - len(self.examples)]:
            just_user = np.array([user])
            example = {
                "history": self._labels(histories.take(just_user).last(_SHOWN_EVENTS).items),
                "held_out": self._labels(targets.take(just_user).items[:_SHOWN_EVENTS]),
                "list": self._labels(lists[user]),
                "hits": targets.holds(just_user, lists[user]).tolist(),
            }
            self.examples.append(example)

    def _add(self, section: str, row: str, targets: ItemLists, lists: np.ndarray) -> None:
        """Adds the metrics of `lists` to one row, over the users who have any of these `targets`."""
        users = np.flatnonzero(targets.lengths)
        hits = targets.holds(users[:, None], lists[users])
        counts = targets.lengths[users]
        figures = {"recall": hits.sum(1) / counts}
        if section != "candidates":
            figures = {f"recall@{HEADLINE_RANKS}": figures["recall"], f"ndcg@{HEADLINE_RANKS}": ndcg(hits, counts)}
        for metric, values in figures.items():
            self._sums[section, row, metric] += [len(values), values.sum(), np.square(values).sum()]

    def _labels(self, items: np.ndarray) -> list[str]:
        """Returns each item's ID with the longest of its text attributes, which is likely to be its title."""
        table = self._catalogue.table
        texts = [column.name for column in list(table.schema)[1:] if is_text(column.type)]
        rows = table.select([table.column_names[0], *texts]).take(pa.array(items, mask=items == NO_ITEM)).to_pylist()
        labels = []
        for row in rows:
            item, *attributes = row.values()
            title = max((str(value) for value in attributes if value), key=len, default="")
            labels.append("(an unknown item)" if item is None else f"{item} {title:.80}".strip())
        return labels


def _history_name(group: int) -> str:
    shortest = _SHORTEST_HISTORIES[group]
    if group == len(_SHORTEST_HISTORIES) - 1:
        return f"{shortest} or more"
    return f"{shortest} to {_SHORTEST_HISTORIES[group + 1] - 1}" if shortest else "none"
