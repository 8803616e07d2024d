"""Several sources propose items, and a ranker orders them."""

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
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, Candidates, EventLists, ItemLists, Queries
from jagline.trainer.retrieval.ranker import Ranker

_SPARE_CANDIDATES = 20
_RANK_OFFSET = 10  # an item at rank r gets the vote 1 / (r + this) from its source


@dataclass(frozen=True)
class Blend:
    """How a pipeline combines its sources, as training found it."""

    votes: dict[str, float]  # by source: its say in which items become candidates
    served: list[str]  # the sources that add something
    ranks: bool = True  # False if the one served source does as well without the ranker
    widths: dict[str, int] = field(default_factory=dict)  # by source, in the features' order: how many it gives
    means: list[float] = field(default_factory=list)  # of each feature. They stand in for those of a dropped source
    ranker: Mapping[str, np.ndarray] = field(default_factory=dict)  # the files of its bundle
    placement: Placement = field(default_factory=Placement)  # of the items that have no event

    def columns(self, source: str) -> slice:
        """Where the features of this source lie. The first of them is the source's vote."""
        names = list(self.widths)
        start = sum(self.widths[name] for name in names[: names.index(source)])
        return slice(start, start + self.widths[source])


class Proposals(NamedTuple):
    by_source: dict[str, Candidates]
    candidates: np.ndarray  # [users, count]: the items with the most votes, padded with `NO_ITEM`


class RankedSources(CandidateSource):
    """An item's score is the same under any rule, as features are measured against the list under none.

    `known_items` limits that list, while sources that have not seen the other items propose a ranker's training rows.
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
        # The head's neighbours share attributes whether or not users care, as it reads them.
        by_events = next((sources[name] for name in blend.served if isinstance(sources[name], ItemToItem)), self._head)
        self.new_items = NewItems(encoder, encoder.catalogue.trained, by_events, blend.placement, device)
        if isinstance(self._head, NeuralSource):
            self._head.index.searched = self.new_items.first  # the content source proposes the others
            self._head.index.feeds_ranker = self.ranker is not None

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        if self.ranker is None:
            return self.sources[self.blend.served[0]].top_k(queries, k, allowed)
        if not len(queries):
            return Candidates.empty(0, k)
        candidates = self.usual(queries).candidates
        is_usual = _same(allowed, self.usual_rule(queries))
        if not is_usual:
            candidates = np.where(allowed.permits(candidates), candidates, NO_ITEM)
        # A rule that leaves a user plenty of the usual candidates needs no second search.
        is_short = ((candidates != NO_ITEM).sum(1) < k + _SPARE_CANDIDATES) & (k > CANDIDATES or not is_usual)
        if is_short.any():
            searched = self._proposals(queries, max(k, CANDIDATES), allowed).candidates
            searched[~is_short] = NO_ITEM
            searched[~is_short, :CANDIDATES] = candidates[~is_short]
            candidates = searched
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
        """By the head's vectors. Where the head has added nothing, a counted source knows the items better."""
        served = [self.sources[name] for name in sorted(self.blend.served, key=lambda name: -self.blend.votes[name])]
        counted = [source for source in served if isinstance(source, ItemToItem)]
        found = self._head.similar(items, k, allowed)
        if self._head not in served and counted:
            neighbours = counted[0].similar(items, k, allowed)
            is_full = neighbours.lengths >= found.lengths
            found.items[is_full] = neighbours.items[is_full]
            found.scores[is_full] = neighbours.scores[is_full]
        return found

    def user_vectors(self, queries: Queries) -> Tensor:
        return self._head.user_vectors(queries)

    def item_vectors(self) -> Tensor:
        return self._head.item_vectors()

    def usual_rule(self, queries: Queries) -> Allowed:
        """What the model was validated under."""
        excluded = queries.histories.targets if self._encoder.config.events.exclude_seen else None
        return Allowed(self._known_items, excluded)

    def usual(self, queries: Queries) -> Proposals:
        """What the served sources propose under the `usual_rule`."""
        if self not in queries.computed:
            queries.computed[self] = self._proposals(queries, CANDIDATES, self.usual_rule(queries))
        return cast(Proposals, queries.computed[self])

    def feature_matrix(self, queries: Queries, candidates: np.ndarray | None = None) -> np.ndarray:
        """[users, candidates, features], by default for the `usual` candidates."""
        groups = self.feature_groups(queries, candidates)
        shape = next(iter(groups.values()))[0].shape
        means = self.blend.means
        columns: list[np.ndarray | float] = []
        for name in [*self.blend.votes, None]:
            columns += groups[name] if name in groups else means[self.blend.columns(str(name))]
        matrix = np.empty((len(columns), *shape), np.float32)
        for row, column in zip(matrix, columns, strict=True):
            row[:] = column
        return np.ascontiguousarray(matrix.transpose(1, 2, 0))

    def feature_groups(self, queries: Queries, candidates: np.ndarray | None) -> dict[str | None, list[np.ndarray]]:
        """The features by served source, and under None those of the user and the items' attributes."""
        usual = self.usual(queries)
        items = usual.candidates if candidates is None else np.concatenate([usual.candidates, candidates], 1)
        items = np.where(items == NO_ITEM, np.maximum(items[:, :1], 0), items)  # padding must not be anyone's best
        groups: dict[str | None, list[np.ndarray]] = {}
        for name, proposed in usual.by_source.items():
            vote = np.sqrt(_votes_for(proposed, items))
            groups[name] = [vote, *self.sources[name].features(queries, items)]
        groups[None] = [*self._user_features(queries.histories, items), *self._attributes(queries.histories, items)]
        first = 0 if candidates is None else CANDIDATES
        return {name: [feature[:, first:] for feature in features] for name, features in groups.items()}

    @cached_property
    def _attributes(self) -> AttributeFeatures:
        return AttributeFeatures(self._encoder)

    def _user_features(self, histories: EventLists, items: np.ndarray) -> list[np.ndarray]:
        events = np.maximum(histories.lengths, 1)
        distinct = np.diff(histories.matrix(len(self._encoder.catalogue)).indptr)
        mean_weights = np.bincount(histories.owners, histories.weights, len(histories)) / events
        log_shares = np.log(self.popularity.shares[histories.items] * len(self._encoder.catalogue) + 0.1)
        mainstream = np.bincount(histories.owners, log_shares, len(histories)) / events
        found = [np.log(events), distinct / events, np.log1p(histories.targets.lengths), mean_weights, mainstream]
        return [np.broadcast_to(feature[:, None], items.shape) for feature in found]

    def _proposals(self, queries: Queries, count: int, allowed: Allowed) -> Proposals:
        by_source = {name: self.sources[name].top_k(queries, count, allowed) for name in self.blend.served}
        return Proposals(by_source, _most_voted(by_source, self.blend.votes, count))


def _most_voted(by_source: Mapping[str, Candidates], says: Mapping[str, float], count: int) -> np.ndarray:
    """Each user's `count` items with the most votes, which go by reciprocal rank (Cormack et al. 2009)."""
    items = np.concatenate([found.items for found in by_source.values()], 1)
    votes = np.concatenate([says[name] / (np.arange(count) + _RANK_OFFSET) for name in by_source])
    order = np.argsort(items, 1, kind="stable")
    items = np.take_along_axis(items, order, 1)
    firsts = np.flatnonzero(np.diff(items, axis=1, prepend=NO_ITEM - 1))
    totals = np.zeros(items.shape, np.float32)
    totals.ravel()[firsts] = np.add.reduceat(votes[order].ravel(), firsts)
    totals[items == NO_ITEM] = 0
    best = np.argsort(-totals, 1, kind="stable")[:, :count]
    return np.where(np.take_along_axis(totals, best, 1) > 0, np.take_along_axis(items, best, 1), NO_ITEM)


def _votes_for(proposed: Candidates, items: np.ndarray) -> np.ndarray:
    """The vote that one source has given each of a user's `items`, or 0."""
    users = np.arange(len(items))[:, None] << 32
    ranks = np.argsort(proposed.items, 1)
    keys = (users + np.take_along_axis(proposed.items, ranks, 1)).ravel()
    places = np.minimum(np.searchsorted(keys, users + items), len(keys) - 1)
    return np.where(keys[places] == users + items, 1 / (ranks.ravel()[places] + _RANK_OFFSET), 0)


def _same(first: Allowed, second: Allowed) -> bool:
    def is_same(one: ItemLists | None, other: ItemLists | None) -> bool:
        if one is None or other is None:
            return one is other
        return np.array_equal(one.offsets, other.offsets) and np.array_equal(one.items, other.items)

    return first.items is second.items and is_same(first.excluded, second.excluded)
