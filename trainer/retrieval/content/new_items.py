"""Puts new items, which have no training event, into lists.

The content source proposes them, and a ranker estimates the chance of each. That chance gives a rank among the known
items, and the rank gives a score.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.content.source import PROFILES, ContentSource, Context
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.inventory import Inventory
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, Candidates, EventLists
from jagline.trainer.retrieval.ranker import Ranker

NAME = "content"  # the source that a new item's reason names
CONTEXT_ITEMS = 50  # how many of the user's top known items the new ones are compared with
_USERS_AT_ONCE = 512
_FLOOR = 0.01  # added to a similarity before a logarithm or a ratio is taken
# These two apply without a ranker: the fewest ranks between two new items, and the rank of one that is no more like the
# user's items than like any other.
_UNTRAINED_SPACING = 5
_UNTRAINED_RANK = 100
_WITHOUT_HISTORY = 1e-3  # scales the chances for a user with no history, who should get the popular items


@dataclass(frozen=True)
class Placement:
    """Where in a list a new item belongs, as training has fitted it. The field names are stored in bundles.

    The known item at rank r is the user's next item with a chance of about `top_chance * r ** -steepness`. A new item
    gets the rank at which that equals its own chance. The defaults are for a model that had too few events to fit
    these.
    """

    top_chance: float = 1.0
    steepness: float = 1.0
    offset: float = 0.0  # added to the ranker's logit, it gives the logarithm of the item's chance
    unsold_share: float = 0.1  # scales the chance of an item that was on offer during training and drew no event
    ranker: Mapping[str, np.ndarray] = field(default_factory=dict)  # the files of the new-item ranker's bundle


def ranker_features(likeness: np.ndarray, histories: EventLists) -> np.ndarray:
    """Returns the new-item ranker's input, [users, 1 + candidates, features].

    Each user's first row stands for "none of these candidates", and the candidates' logits are measured against it. The
    features are a flag for that row, the log of the history's length, the `likeness` values, and their logs.
    """
    users, candidates = likeness.shape[:2]
    flat = likeness.reshape(users, candidates, -1)
    features = np.zeros((users, 1 + candidates, 2 * flat.shape[2] + 2), np.float32)
    features[:, 1:, 2:] = np.concatenate([flat, np.log(flat + _FLOOR)], 2)
    features[:, 0, 2 + flat.shape[2] :] = np.log(_FLOOR)
    features[:, 0, 0] = 1
    features[:, :, 1] = np.log1p(histories.lengths)[:, None]
    return features


class NewItems:
    """Merges the items from `first_row` on into lists.

    It computes nothing until there is such an item, and is not thread-safe.
    """

    def __init__(
        self,
        encoder: EventEncoder,
        first_row: int,
        by_events: CandidateSource,
        placement: Placement,
        device: torch.device,
    ) -> None:
        self.first_row = first_row
        self.by_events = by_events  # a source whose neighbours show which columns matter to users
        self._encoder = encoder
        self._placement = placement
        self._ranker = Ranker(placement.ranker, device) if placement.ranker else None
        self._inventory: Inventory | None = None
        self._space: ContentSpace | None = None
        self._source: ContentSource | None = None
        self._known_source: ContentSource | None = None
        self._changed: dict[str, set[int]] = defaultdict(set)  # by column, the rows whose vectors are out of date

    @property
    def size(self) -> int:
        """The number of all items, known and new."""
        return len(self._inventory or self._encoder.catalogue)

    def follow(self, inventory: Inventory) -> None:
        """Reads the new items from `inventory` from now on, added ones included.

        Call it before any list is made, and call `changed` whenever values change.
        """
        self._inventory = inventory

    def changed(self, column: str, rows: np.ndarray) -> None:
        """Notes that these rows have new values in `column`, so that their vectors are computed again."""
        if self._space is not None:
            self._changed[column].update(rows[rows >= self.first_row].tolist())

    def any_allowed(self, allowed: np.ndarray | None) -> bool:
        """Returns whether there is a new item among the ascending rows `allowed`. None allows all."""
        return self.size > self.first_row if allowed is None else bool(len(allowed) and allowed[-1] >= self.first_row)

    @property
    def source(self) -> ContentSource:
        """The content source over the new items, brought up to date with the inventory."""
        inventory = self._inventory
        if self._space is None:
            values_of = (lambda column, rows: inventory.attribute(column, "").take(rows)) if inventory else None
            self._space = ContentSpace(self._encoder, self.first_row, self.by_events, values_of)
        covered = self.first_row + (len(self._source.pool) if self._source else 0)
        if self._source is None or covered < self.size:
            pool = np.arange(self.first_row, self.size)
            self._source = self._source.grown(pool) if self._source else ContentSource(self._space, pool)
        for number, view in enumerate(self._space.views):
            if rows := sorted(self._changed[view.column].union(range(covered, self.size))):
                self._space.refresh(number, np.array(rows))
                self._source.forget(number, np.array(rows))
        self._changed.clear()
        return self._source

    def most_similar_known(self, histories: EventLists, k: int, allowed: Allowed) -> Candidates:
        """Returns the known items whose content is most like these histories, which hold only new items."""
        space = self.source.space
        if not space.views:
            return Candidates.empty(len(histories), k)
        self._known_source = self._known_source or ContentSource(space, np.arange(space.cached_items))
        return self._known_source.best(Context.of(histories), k, allowed)

    def merged(
        self, known: Candidates, unrestricted: Candidates, histories: EventLists, allowed: Allowed
    ) -> Candidates:
        """Returns the lists `known` with the `allowed` new items merged in by score.

        `unrestricted` holds each user's best known items when no rule applies, from which the new items take their
        scores.
        """
        k = known.items.shape[1]
        new = Candidates.empty(len(histories), max(k, CANDIDATES))
        for start in range(0, len(histories), _USERS_AT_ONCE):
            users = np.arange(start, min(start + _USERS_AT_ONCE, len(histories)))
            lists = Candidates(unrestricted.items[users, :CONTEXT_ITEMS], unrestricted.scores[users, :CONTEXT_ITEMS])
            items, log_ranks = self._rank_new_items(
                histories.take(users), lists, new.items.shape[1], allowed.of_users(users)
            )
            new.items[users, : items.shape[1]] = items
            new.scores[users, : items.shape[1]] = np.where(
                items == NO_ITEM, -np.inf, _scores_at_ranks(log_ranks, lists)
            )
        items = np.concatenate([known.items, new.items[:, :k]], 1)
        scores = np.concatenate([known.scores, new.scores[:, :k]], 1)
        best = np.argsort(-scores, 1, kind="stable")[:, :k]
        return Candidates(np.take_along_axis(items, best, 1), np.take_along_axis(scores, best, 1))

    def _rank_new_items(
        self, histories: EventLists, lists: Candidates, count: int, allowed: Allowed
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` new items for each user, best first, and the log of the rank that each is worth."""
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
            # The lift is how much more like the user's items the item is than like all items, in each view.
            lifts = (likeness[..., :PROFILES].mean(3) + _FLOOR) / (likeness[..., PROFILES] + _FLOOR)
            log_chances = np.log(np.maximum(np.square(lifts) @ source.space.weights, _FLOOR) / _UNTRAINED_RANK)
        log_chances += np.log(np.where(items < len(self._encoder.catalogue), placement.unsold_share, 1))
        log_chances += np.log(np.where(histories.lengths, 1, _WITHOUT_HISTORY))[:, None]
        log_ranks = (np.log(placement.top_chance) - log_chances) / placement.steepness
        order = np.lexsort((items, log_ranks, items == NO_ITEM), axis=1)
        log_ranks = np.take_along_axis(log_ranks, order, 1)
        if not self._ranker:
            log_ranks = np.maximum(log_ranks, np.log(_UNTRAINED_SPACING * np.arange(1, log_ranks.shape[1] + 1)))
        return np.take_along_axis(items, order, 1), log_ranks


def _scores_at_ranks(log_ranks: np.ndarray, lists: Candidates) -> np.ndarray:
    """Returns the score that each list has at these ranks, which count from 1 and need not be whole.

    Within a list it interpolates. Beyond either end it extrapolates, by the list's mean slope over the log of the rank.
    """
    last = np.maximum(lists.lengths - 1, 0)[:, None]
    scores = np.where(lists.items == NO_ITEM, 0, lists.scores).astype(np.float64)
    clipped = np.clip(log_ranks, 0, np.log(last + 1))
    positions = np.expm1(clipped)
    before = np.minimum(positions.astype(np.int64), last)
    score_before = np.take_along_axis(scores, before, 1)
    score_after = np.take_along_axis(scores, np.minimum(before + 1, last), 1)
    interpolated = score_before + (score_after - score_before) * (positions - before)
    slopes = (scores[:, :1] - np.take_along_axis(scores, last, 1)) / np.log(np.maximum(last + 1, 2))
    return np.asarray(interpolated - np.maximum(slopes, 1e-6) * (log_ranks - clipped))
