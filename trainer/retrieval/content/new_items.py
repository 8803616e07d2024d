"""Puts items without events into lists: the content source proposes them, and a ranker says what they are worth."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.source import ContentSource, Context
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.inventory import Inventory
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, Candidates, EventLists
from jagline.trainer.retrieval.ranker import Ranker

NAME = "content"
CONTEXT_ITEMS = 50  # of the user's list among the known items
_USERS_AT_ONCE = 512
_FLOOR = 0.01  # of a similarity, below which all are alike
_UNTRAINED_SPACING = 5  # ranks between new items, at the least, where nothing has shown that they are worth more
_UNTRAINED_RANK = 100  # of an item that resembles the user's no more than it resembles any
_WITHOUT_HISTORY = 1e-3  # so that such a user's list stays that of the popular items


@dataclass(frozen=True)
class Placement:
    """Where in a list a new item belongs, as training found it.

    The known item at rank r is the next one with a chance of about `top_chance * r ** -steepness`. A new item takes the
    rank that its own chance equals. The defaults are for a model that had too few events to learn any of this.
    """

    top_chance: float = 1.0
    steepness: float = 1.0
    offset: float = 0.0  # from the ranker's logit to the log of that chance
    unsold_share: float = 0.1  # of that chance, for an item that was in the item table and has drawn no event
    ranker: Mapping[str, np.ndarray] = field(default_factory=dict)  # the files of its bundle


def ranker_features(likeness: np.ndarray, histories: EventLists) -> np.ndarray:
    """[users, 1 + candidates, features]. A user's first row stands for all other items, and is the logits' zero."""
    users, candidates = likeness.shape[:2]
    flat = likeness.reshape(users, candidates, -1)
    features = np.zeros((users, 1 + candidates, 2 * flat.shape[2] + 2), np.float32)
    features[:, 1:, 2:] = np.concatenate([flat, np.log(flat + _FLOOR)], 2)
    features[:, 0, 2 + flat.shape[2] :] = np.log(_FLOOR)
    features[:, 0, 0] = 1
    features[:, :, 1] = np.log1p(histories.lengths)[:, None]
    return features


class NewItems:
    """The rows from `first` on. It computes nothing until there is one, and is not thread-safe."""

    def __init__(
        self, encoder: EventEncoder, first: int, by_events: CandidateSource, placement: Placement, device: torch.device
    ) -> None:
        self.first = first
        self.by_events = by_events  # whose neighbours show which columns matter
        self._encoder = encoder
        self._placement = placement
        self._ranker = Ranker(placement.ranker, device) if placement.ranker else None
        self._inventory: Inventory | None = None
        self._space: ContentSpace | None = None
        self._source: ContentSource | None = None
        self._known: ContentSource | None = None
        self._changed: dict[str, set[int]] = defaultdict(set)  # by column, the rows whose vectors are out of date

    @property
    def size(self) -> int:
        """Of all items, known and new."""
        return len(self._inventory or self._encoder.catalogue)

    def follow(self, inventory: Inventory) -> None:
        """Takes its added items too, and each new item's present values. Call it first, and then `changed`."""
        self._inventory = inventory

    def changed(self, column: str, rows: np.ndarray) -> None:
        if self._space is not None:
            self._changed[column].update(rows[rows >= self.first].tolist())

    def any_among(self, allowed: np.ndarray | None) -> bool:
        return self.size > self.first if allowed is None else bool(len(allowed) and allowed[-1] >= self.first)

    @property
    def source(self) -> ContentSource:
        """Over the new items as they are now."""
        inventory = self._inventory
        if self._space is None:
            values_of = (lambda column, rows: inventory.attribute(column, "").take(rows)) if inventory else None
            self._space = ContentSpace(self._encoder, self.first, self.by_events, values_of)
        covered = self.first + (len(self._source.pool) if self._source else 0)
        if self._source is None or covered < self.size:
            pool = np.arange(self.first, self.size)
            self._source = self._source.grown(pool) if self._source else ContentSource(self._space, pool)
        for number, view in enumerate(self._space.views):
            if rows := sorted(self._changed[view.column].union(range(covered, self.size))):
                self._space.refresh(number, np.array(rows))
                self._source.forget(number, np.array(rows))
        self._changed.clear()
        return self._source

    def like_known(self, histories: EventLists, k: int, allowed: Allowed) -> Candidates:
        """The known items that most resemble these histories, of which no other source knows an item."""
        space = self.source.space
        self._known = self._known or ContentSource(space, np.arange(space.held))
        return (
            self._known.best(Context.of(histories), k, allowed) if space.views else Candidates.empty(len(histories), k)
        )

    def merged(self, known: Candidates, usual: Candidates, histories: EventLists, allowed: Allowed) -> Candidates:
        """`known` with the `allowed` new items in their places. `usual` are the known items under no rule."""
        k = known.items.shape[1]
        new = Candidates.empty(len(histories), max(k, CANDIDATES))
        for start in range(0, len(histories), _USERS_AT_ONCE):
            users = np.arange(start, min(start + _USERS_AT_ONCE, len(histories)))
            lists = Candidates(usual.items[users, :CONTEXT_ITEMS], usual.scores[users, :CONTEXT_ITEMS])
            items, ranks = self._ranked(histories.take(users), lists, new.items.shape[1], allowed.of_users(users))
            new.items[users, : items.shape[1]] = items
            new.scores[users, : items.shape[1]] = np.where(items == NO_ITEM, -np.inf, _scores_at(ranks, lists))
        items = np.concatenate([known.items, new.items[:, :k]], 1)
        scores = np.concatenate([known.scores, new.scores[:, :k]], 1)
        best = np.argsort(-scores, 1, kind="stable")[:, :k]
        return Candidates(np.take_along_axis(items, best, 1), np.take_along_axis(scores, best, 1))

    def _ranked(
        self, histories: EventLists, lists: Candidates, count: int, allowed: Allowed
    ) -> tuple[np.ndarray, np.ndarray]:
        """The candidates, best first, and the log of the rank that each is worth."""
        source = self.source
        placement = self._placement
        context = Context.of(histories, lists.items)
        proposed = source.best(context, count, allowed)
        items = proposed.items[:, : max(proposed.lengths.max(), 1)]
        likeness = source.likeness(context, items)
        if self._ranker:
            logits = self._ranker(ranker_features(likeness, histories))
            log_chances = logits[:, 1:] - logits[:, :1] + placement.offset
        else:
            lifts = (likeness[..., :3].mean(3) + _FLOOR) / (likeness[..., 3] + _FLOOR)
            log_chances = np.log(np.maximum(np.square(lifts) @ source.space.weights, _FLOOR) / _UNTRAINED_RANK)
        log_chances += np.log(np.where(items < len(self._encoder.catalogue), placement.unsold_share, 1))
        log_chances += np.log(np.where(histories.lengths, 1, _WITHOUT_HISTORY))[:, None]
        ranks = (np.log(placement.top_chance) - log_chances) / placement.steepness
        order = np.lexsort((items, ranks, items == NO_ITEM), axis=1)
        ranks = np.take_along_axis(ranks, order, 1)
        if not self._ranker:
            ranks = np.maximum(ranks, np.log(_UNTRAINED_SPACING * np.arange(1, ranks.shape[1] + 1)))
        return np.take_along_axis(items, order, 1), ranks


def _scores_at(log_ranks: np.ndarray, lists: Candidates) -> np.ndarray:
    """What the items at these ranks of each list score. Beyond its ends, scores go on as they do between them."""
    last = np.maximum(lists.lengths - 1, 0)[:, None]
    scores = np.where(lists.items == NO_ITEM, 0, lists.scores).astype(np.float64)
    inside = np.clip(log_ranks, 0, np.log(last + 1))
    places = np.expm1(inside)
    below = np.minimum(places.astype(np.int64), last)
    higher, lower = (np.take_along_axis(scores, at, 1) for at in (below, np.minimum(below + 1, last)))
    slopes = (scores[:, :1] - np.take_along_axis(scores, last, 1)) / np.log(np.maximum(last + 1, 2))
    return np.asarray(higher + (lower - higher) * (places - below) - np.maximum(slopes, 1e-6) * (log_ranks - inside))
