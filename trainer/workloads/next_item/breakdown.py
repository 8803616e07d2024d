"""Where a pipeline's figures come from: each source alone, the candidates, and kinds of users and items."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_text
from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.evaluation.list_scoring import Answered
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, ItemLists
from jagline.trainer.retrieval.pipeline import RecommendationPipeline, Rules
from jagline.trainer.retrieval.ranked import RankedSources
from jagline.trainer.runtime.distributed import World

HEADLINE_RANKS = 10
PIPELINE = "pipeline"
_SHORTEST_HISTORIES = (0, 1, 3, 6, 21, 101)  # of each group of users
_SHOWN_USERS = 5
_SHOWN_EVENTS = 10
_Z = 1.96


def ndcg(hits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each user, from the marks [users, ranks] and the number of held-out items."""
    gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return np.asarray(hits @ gains / np.cumsum(gains)[np.minimum(targets, len(gains)) - 1])


class Breakdown:
    """Observes a `ListScorer` of this pipeline. It keeps sums, so its memory does not grow with the users."""

    def __init__(self, pipeline: RankedSources, encoder: EventEncoder) -> None:
        self._pipeline = pipeline
        self._encoder = encoder
        # By section, row and metric: the users, and the sums of their figures and of the squares.
        self._sums: dict[tuple[str, str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))
        self.examples: list[dict[str, Any]] = []

    def __call__(self, answered: Answered) -> None:
        queries, asked, targets, lists = answered
        lists = lists[asked, :HEADLINE_RANKS]
        targets = targets.take(asked)
        histories = queries.histories.take(asked)
        self._add("recommenders", PIPELINE, targets, lists)
        excludes = bool(self._encoder.config.events.exclude_seen)
        for name, source in self._pipeline.sources.items():
            alone = RecommendationPipeline(source, self._encoder.catalogue, excludes, self._pipeline.popularity)
            self._add("recommenders", name, targets, alone.recommend(queries, HEADLINE_RANKS).items[asked])
        if self._pipeline.ranker:
            self._add("candidates", f"best {CANDIDATES}", targets, self._pipeline.usual(queries).candidates[asked])
        groups = np.searchsorted(_SHORTEST_HISTORIES, histories.lengths, "right") - 1
        for group in range(len(_SHORTEST_HISTORIES)):
            users = np.flatnonzero(groups == group)
            self._add("by_history", _history_name(group), targets.take(users), lists[users])
        is_repeat = histories.holds(targets.owners, targets.items)
        for name, kept in (("in the history", is_repeat), ("new to the user", ~is_repeat)):
            self._add("by_item", name, targets.filtered(kept), lists)
        new_items = np.arange(self._pipeline.new_items.first, len(self._encoder.catalogue))
        if len(new_items):
            is_new = targets.items >= new_items[0]
            among_new = RecommendationPipeline(self._pipeline, self._encoder.catalogue, excludes)
            self._add(
                "new_items", "items with training events", targets.filtered(~is_new & (targets.items >= 0)), lists
            )
            self._add("new_items", "new items, among all", targets.filtered(is_new), lists)
            if is_new.any():
                only_new = among_new.recommend(queries, HEADLINE_RANKS, Rules(allowed=new_items)).items[asked]
                self._add("new_items", "new items, among the new", targets.filtered(is_new), only_new)
        for user in np.flatnonzero(histories.lengths)[: _SHOWN_USERS - len(self.examples)]:
            shown = {"history": histories.take(user[None]).last(_SHOWN_EVENTS), "held_out": targets.take(user[None])}
            example = {name: self._labels(items.items[:_SHOWN_EVENTS]) for name, items in shown.items()}
            hits = targets.holds(user[None], lists[user]).tolist()
            self.examples.append(example | {"list": self._labels(lists[user]), "hits": hits})

    def figures(self, world: World) -> dict[str, dict[str, dict[str, float]]]:
        """By section and row: the `users`, and each metric with the `margin` of its 95% interval. All ranks call it."""
        totals: dict[tuple[str, ...], np.ndarray] = defaultdict(lambda: np.zeros(3))
        for part in world.all_gather([[key, sums.tolist()] for key, sums in self._sums.items()]):
            for key, sums in part:
                totals[tuple(key)] += sums
        found: dict[str, dict[str, dict[str, float]]] = {}
        for (section, row, metric), (users, total, squares) in totals.items():
            if users:
                variance = max(squares - total**2 / users, 0) / max(users - 1, 1)
                figures = {
                    "users": int(users),
                    metric: total / users,
                    f"{metric} margin": _Z * (variance / users) ** 0.5,
                }
                found.setdefault(section, {}).setdefault(row, {}).update(figures)
        return found

    def _add(self, section: str, row: str, targets: ItemLists, lists: np.ndarray) -> None:
        users = np.flatnonzero(targets.lengths)
        hits = targets.holds(users[:, None], lists[users])
        counts = targets.lengths[users]
        figures = {"recall": hits.sum(1) / counts}
        if section != "candidates":
            figures = {f"recall@{HEADLINE_RANKS}": figures["recall"], f"ndcg@{HEADLINE_RANKS}": ndcg(hits, counts)}
        for metric, values in figures.items():
            self._sums[section, row, metric] += [len(values), values.sum(), np.square(values).sum()]

    def _labels(self, items: np.ndarray) -> list[str]:
        """Each item's ID, with the longest of its text attributes, which is likely its title."""
        table = self._encoder.catalogue.table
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
