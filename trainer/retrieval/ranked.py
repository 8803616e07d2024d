"""The default recommender: several candidate sources propose items, and a ranker orders them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.fit import ALWAYS_FITTED
from jagline.trainer.retrieval.attribute_features import AttributeFeatures
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.item_to_item import ItemToItem
from jagline.trainer.retrieval.candidates.neural import NeuralSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.content.new_items import NewItems, Placement
from jagline.trainer.retrieval.lists import (
    CANDIDATES,
    NO_ITEM,
    Allowed,
    Candidates,
    EventLists,
    Queries,
    find_sorted,
    pair_keys,
)
from jagline.trainer.retrieval.ranker import Ranker

_SPARE_CANDIDATES = 20  # a rule must leave this many candidates beyond the list's length, or the sources search again
_RANK_OFFSET = 10  # an item at rank r gets the vote 1 / (r + this) from its source


@dataclass(frozen=True)
class Blend:
    """How a pipeline combines its sources, as training has chosen it. The field names are stored in bundles."""

    votes: dict[str, float]  # each source's weight in the vote on which items become candidates
    served: list[str]  # the sources that are used; the others added nothing in validation
    ranks: bool = True  # False if the one served source does as well without the ranker
    widths: dict[str, int] = field(default_factory=dict)  # each source's number of features, in the ranker's order
    means: list[float] = field(default_factory=list)  # each feature's mean, which stands in if its source is not served
    ranker: Mapping[str, np.ndarray] = field(default_factory=dict)  # the files of the ranker's bundle
    placement: Placement = field(default_factory=Placement)  # where new items go in a list

    def columns(self, source: str) -> slice:
        """Returns the columns of the feature matrix that come from this source. The first is its vote."""
        names = list(self.widths)
        start = sum(self.widths[name] for name in names[: names.index(source)])
        return slice(start, start + self.widths[source])


class Proposals(NamedTuple):
    """What each served source proposes, and the candidates that their votes select for the ranker."""

    by_source: dict[str, Candidates]
    candidates: np.ndarray  # [users, count]: the items with the most votes, padded with `NO_ITEM`


class RankedSources(CandidateSource):
    """A candidate source made of several others, whose proposals a ranker orders.

    Some features compare an item with the user's best candidates. They always use the `default_proposals`, so an item's
    score is the same whatever rules a request sets.

    `known_items` is given while the ranker's training rows are made. It limits the default proposals to the items that
    the sources have seen by then.
    """

    def __init__(
        self,
        sources: Mapping[str, CandidateSource],
        blend: Blend,
        encoder: EventEncoder,
        device: torch.device,
        known_items: np.ndarray | None = None,
    ) -> None:
        self.sources = sources
        self.blend = blend
        self.popularity = cast(Popularity, sources[ALWAYS_FITTED])
        self._encoder = encoder
        self._known_items = known_items
        self._head = sources[encoder.config.model.name]
        self.ranker = Ranker(blend.ranker, device) if blend.ranks and blend.ranker else None
        # New items need a source whose neighbours show which attributes matter to users. An item-to-item source is
        # preferred: the head reads the attributes, so its neighbours share them whether or not users care.
        by_events = next((sources[name] for name in blend.served if isinstance(sources[name], ItemToItem)), self._head)
        self.new_items = NewItems(encoder, encoder.catalogue.trained, by_events, blend.placement, device)
        if isinstance(self._head, NeuralSource):
            self._head.index.searched = self.new_items.first_row  # the content source proposes the others
            self._head.index.feeds_ranker = self.ranker is not None

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        if self.ranker is None:
            return self.sources[self.blend.served[0]].top_k(queries, k, allowed)
        if not len(queries):
            return Candidates.empty(0, k)
        candidates = self.default_proposals(queries).candidates
        is_default = _allow_the_same(allowed, self.default_allowed(queries))
        if not is_default:
            candidates = np.where(allowed.permits(candidates), candidates, NO_ITEM)
        # The sources search again, under the rules, only for users who have too few of the default candidates left.
        is_short = ((candidates != NO_ITEM).sum(1) < k + _SPARE_CANDIDATES) & (k > CANDIDATES or not is_default)
        if is_short.any():
            widened = self._proposals(queries, max(k, CANDIDATES), allowed).candidates
            widened[~is_short] = NO_ITEM
            widened[~is_short, :CANDIDATES] = candidates[~is_short]
            candidates = widened
            scores = self.score(queries, candidates)
        else:
            scores = np.where(candidates == NO_ITEM, -np.inf, self.ranker(self.feature_matrix(queries)))
        best = np.lexsort((candidates, -scores), axis=1)[:, :k]
        return Candidates(np.take_along_axis(candidates, best, 1), np.take_along_axis(scores, best, 1))

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        if self.ranker is None:
            return self.sources[self.blend.served[0]].score(queries, candidates)
        return np.where(candidates == NO_ITEM, -np.inf, self.ranker(self.feature_matrix(queries, candidates)))

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        """Returns the nearest items by the head's vectors.

        If the head is not served, the best item-to-item source answers instead, wherever its list is as long.
        """
        served = [self.sources[name] for name in sorted(self.blend.served, key=lambda name: -self.blend.votes[name])]
        item_to_item = [source for source in served if isinstance(source, ItemToItem)]
        candidates = self._head.similar(items, k, allowed)
        if self._head not in served and item_to_item:
            neighbours = item_to_item[0].similar(items, k, allowed)
            is_as_long = neighbours.lengths >= candidates.lengths
            candidates.items[is_as_long] = neighbours.items[is_as_long]
            candidates.scores[is_as_long] = neighbours.scores[is_as_long]
        return candidates

    def user_vectors(self, queries: Queries) -> Tensor:
        return self._head.user_vectors(queries)

    def item_vectors(self) -> Tensor:
        return self._head.item_vectors()

    def default_allowed(self, queries: Queries) -> Allowed:
        """Returns what is allowed when a request sets no rule, which is how the model was validated."""
        excluded = queries.histories.targets if self._encoder.config.events.exclude_seen else None
        return Allowed(self._known_items, excluded)

    def default_proposals(self, queries: Queries) -> Proposals:
        """Returns what the served sources propose under `default_allowed`. It is computed once for each batch."""
        if self not in queries.computed:
            queries.computed[self] = self._proposals(queries, CANDIDATES, self.default_allowed(queries))
        return cast(Proposals, queries.computed[self])

    def feature_matrix(self, queries: Queries, candidates: np.ndarray | None = None) -> np.ndarray:
        """Returns the ranker's input, [users, candidates, features], for `candidates` or else the default ones."""
        groups = self.feature_groups(queries, candidates)
        shape = groups[None][0].shape
        columns: list[np.ndarray | float] = []
        for name in self.blend.votes:
            columns += groups[name] if name in groups else self.blend.means[self.blend.columns(name)]
        columns += groups[None]
        matrix = np.empty((len(columns), *shape), np.float32)
        for row, column in zip(matrix, columns, strict=True):
            row[:] = column
        return np.ascontiguousarray(matrix.transpose(1, 2, 0))

    def feature_groups(self, queries: Queries, candidates: np.ndarray | None) -> dict[str | None, list[np.ndarray]]:
        """Returns the features of each served source, and under None those of the user and the items' attributes.

        Each feature is an array of [users, candidates].
        """
        defaults = self.default_proposals(queries)
        # The default candidates always come first, since sources measure each item against the best of those.
        items = defaults.candidates if candidates is None else np.concatenate([defaults.candidates, candidates], 1)
        # Padding repeats the user's first candidate, so that it cannot change which is the best.
        items = np.where(items == NO_ITEM, np.maximum(items[:, :1], 0), items)
        groups: dict[str | None, list[np.ndarray]] = {}
        for name, proposed in defaults.by_source.items():
            vote = np.sqrt(_votes_for(proposed, items))
            groups[name] = [vote, *self.sources[name].features(queries, items)]
        groups[None] = [*self._user_features(queries.histories, items), *self._attributes(queries.histories, items)]
        skipped = 0 if candidates is None else CANDIDATES
        return {name: [feature[:, skipped:] for feature in features] for name, features in groups.items()}

    @cached_property
    def _attributes(self) -> AttributeFeatures:
        return AttributeFeatures(self._encoder)

    def _user_features(self, histories: EventLists, items: np.ndarray) -> list[np.ndarray]:
        """Returns features that describe each user's history, repeated for each of their `items`."""
        event_counts = np.maximum(histories.lengths, 1)
        distinct_items = np.diff(histories.matrix(len(self._encoder.catalogue)).indptr)
        mean_weights = np.bincount(histories.owners, histories.weights, len(histories)) / event_counts
        log_popularity = np.log(self.popularity.shares[histories.items] * len(self._encoder.catalogue) + 0.1)
        mean_log_popularity = np.bincount(histories.owners, log_popularity, len(histories)) / event_counts
        features = [
            np.log(event_counts),
            distinct_items / event_counts,
            np.log1p(histories.targets.lengths),
            mean_weights,
            mean_log_popularity,
        ]
        return [np.broadcast_to(feature[:, None], items.shape) for feature in features]

    def _proposals(self, queries: Queries, count: int, allowed: Allowed) -> Proposals:
        by_source = {name: self.sources[name].top_k(queries, count, allowed) for name in self.blend.served}
        return Proposals(by_source, _most_voted(by_source, self.blend.votes, count))


def _most_voted(by_source: Mapping[str, Candidates], source_weights: Mapping[str, float], count: int) -> np.ndarray:
    """Returns each user's `count` items with the most votes, by reciprocal rank fusion (Cormack et al. 2009)."""
    items = np.concatenate([proposed.items for proposed in by_source.values()], 1)
    votes = np.concatenate([source_weights[name] / (np.arange(count) + _RANK_OFFSET) for name in by_source])
    # Sorting puts an item's proposals side by side. Their votes are summed into the first, and the others stay 0.
    order = np.argsort(items, 1, kind="stable")
    items = np.take_along_axis(items, order, 1)
    run_starts = np.flatnonzero(np.diff(items, axis=1, prepend=NO_ITEM - 1))
    totals = np.zeros(items.shape, np.float32)
    totals.ravel()[run_starts] = np.add.reduceat(votes[order].ravel(), run_starts)
    totals[items == NO_ITEM] = 0
    best = np.argsort(-totals, 1, kind="stable")[:, :count]
    return np.where(np.take_along_axis(totals, best, 1) > 0, np.take_along_axis(items, best, 1), NO_ITEM)


def _votes_for(proposed: Candidates, items: np.ndarray) -> np.ndarray:
    """Returns one source's unweighted vote for each of a user's `items`, or 0 where it did not propose the item."""
    users = np.arange(len(items))[:, None]
    ranks = np.argsort(proposed.items, 1)
    proposed_keys = pair_keys(users, np.take_along_axis(proposed.items, ranks, 1)).ravel()
    indices, is_proposed = find_sorted(pair_keys(users, items), proposed_keys)
    return np.where(is_proposed, 1 / (ranks.ravel()[indices] + _RANK_OFFSET), 0)


def _allow_the_same(first: Allowed, second: Allowed) -> bool:
    if first.items is not second.items:
        return False
    if first.excluded is None or second.excluded is None:
        return first.excluded is second.excluded
    same_lengths = np.array_equal(first.excluded.offsets, second.excluded.offsets)
    return same_lengths and np.array_equal(first.excluded.items, second.excluded.items)
