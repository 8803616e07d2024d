"""Turns users' histories into lists of items.

Validation, `evaluate`, the publishing gate, `recommend` and the server all go through it, so what is measured is what
is served.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.catalogue import Catalogue
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.content.new_items import CONTEXT_ITEMS, NewItems
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, EventLists, ItemLists, Queries
from jagline.trainer.retrieval.ranked import RankedSources


@dataclass(frozen=True)
class Rules:
    """What a caller asks of the lists."""

    keep_seen: bool | None = None  # whether the user's own items may come; None follows `events.exclude_seen`
    allowed: np.ndarray | None = None  # the only rows to recommend, in ascending order
    exact: bool = True  # see `Allowed.exact`


_DEFAULT_RULES = Rules()
# Limits on one call: its users, and the entries of all their lists.
_MOST_USERS = 4096
_MOST_ENTRIES = 1 << 20


def users_at_once(k: int) -> int:
    """Returns how many users to pass in one call, so that its memory is bounded however long the lists are."""
    return min(max(_MOST_ENTRIES // k, 1), _MOST_USERS)


class RecommendationPipeline:
    """Asks a source for the allowed items, fills short lists with popular ones, and mixes in new items.

    A known item is one that the source can score. A new item has no training event, and is placed by its content. Known
    items have the rows before `first_new`.
    """

    def __init__(
        self,
        source: CandidateSource,
        catalogue: Catalogue,
        exclude_seen: bool,
        popularity: Popularity | None = None,
        new_items: NewItems | None = None,
    ) -> None:
        self.source = source
        self.catalogue = catalogue
        self._exclude_seen = exclude_seen
        if isinstance(source, RankedSources):
            popularity = source.popularity
            new_items = source.new_items
        self._popularity = popularity or Popularity({}, catalogue, None)
        self.new_items = new_items
        self.first_new = new_items.first_row if new_items else len(catalogue)

    def recommend(self, queries: Queries, k: int, rules: Rules = _DEFAULT_RULES) -> Candidates:
        """Returns each user's best `k` items. A list is shorter only if the rules leave too few."""
        exclude_seen = self._exclude_seen if rules.keep_seen is None else not rules.keep_seen
        seen = queries.histories.targets if exclude_seen else None
        users_with_only_new_items = np.flatnonzero(self.have_only_new_items(queries))

        def top_known(k: int, allowed: np.ndarray | None) -> Candidates:
            candidates = self.source.top_k(queries, k, Allowed(allowed, seen, rules.exact))
            if not np.isfinite(candidates.scores[candidates.items != NO_ITEM]).all():
                raise UserError("The model's scores are not finite. Train again with a lower learning rate.")
            # A source has nothing to go by for a user with no item in the catalogue, so that list is made below.
            candidates.items[queries.histories.lengths == 0] = NO_ITEM
            self._replace_with_similar(candidates, users_with_only_new_items, queries.events, Allowed(allowed, seen))
            self._fill_with_popular(candidates, Allowed(allowed, seen))
            return candidates

        seen_with_new = queries.events.targets if exclude_seen else None
        return self._with_new_items(top_known, queries.events, k, rules.allowed, seen_with_new)

    def similar(self, items: np.ndarray, k: int, rules: Rules = _DEFAULT_RULES) -> Candidates:
        """Returns the `k` other allowed items that are most similar to each of `items`."""
        histories = EventLists.of_one_each(items)
        # The source cannot look up a new item. Row 0 stands in for it, and that list is then replaced.
        stand_ins = np.where(items < self.first_new, items, 0)

        def top_known(k: int, allowed: np.ndarray | None) -> Candidates:
            candidates = self.source.similar(
                stand_ins, k, Allowed(allowed, ItemLists.of_one_each(stand_ins), rules.exact)
            )
            self._replace_with_similar(candidates, np.flatnonzero(items >= self.first_new), histories, Allowed(allowed))
            return candidates

        return self._with_new_items(top_known, histories, k, rules.allowed, histories)

    def have_only_new_items(self, queries: Queries) -> np.ndarray:
        """Returns whether each user has some events, all of which are of new items."""
        events = queries.events
        known_events = np.diff(offsets_of(events.items < self.first_new)[events.offsets])
        return np.asarray((events.lengths > 0) & (known_events == 0))

    def _replace_with_similar(
        self, candidates: Candidates, users: np.ndarray, events: EventLists, allowed: Allowed
    ) -> None:
        """Overwrites the lists of these `users` with the known items whose content is most like their own items'."""
        if self.new_items and len(users):
            similar = self.new_items.most_similar_known(
                events.take(users), candidates.items.shape[1], allowed.of_users(users)
            )
            candidates.items[users] = similar.items
            candidates.scores[users] = similar.scores

    def _with_new_items(
        self,
        top_known: Callable[[int, np.ndarray | None], Candidates],
        events: EventLists,
        k: int,
        allowed: np.ndarray | None,
        excluded: ItemLists | None,
    ) -> Candidates:
        """Returns the lists that `top_known(k, allowed)` gives, with the allowed new items merged in."""

        def known_only(k: int, allowed: np.ndarray | None) -> Candidates:
            candidates = Candidates.empty(len(events), k)
            lists = top_known(min(k, self.first_new), allowed)
            # New items get into these lists only as the least popular filling, so dropping them leaves no gap.
            is_known = (lists.items != NO_ITEM) & (lists.items < self.first_new)
            candidates.items[:, : self.first_new][is_known] = lists.items[is_known]
            candidates.scores[:, : self.first_new][is_known] = lists.scores[is_known]
            return candidates

        k = min(k, self.new_items.size if self.new_items else self.first_new)
        allowed_known = None if allowed is None else allowed[: np.searchsorted(allowed, self.first_new)]
        if not (self.new_items and self.new_items.any_allowed(allowed)):
            return known_only(k, allowed_known)
        # New items are scored against the unrestricted list, so that their scores do not depend on `allowed`.
        if allowed is None:
            unrestricted = known_only(max(k, CONTEXT_ITEMS), None)
            known = Candidates(unrestricted.items[:, :k], unrestricted.scores[:, :k])
        else:
            unrestricted = known_only(CONTEXT_ITEMS, None)
            known = known_only(k, allowed_known)
        return self.new_items.merged(known, unrestricted, events, Allowed(allowed, excluded))

    def _fill_with_popular(self, candidates: Candidates, allowed: Allowed) -> None:
        """Fills the short lists, in place, with the most popular allowed items that they do not have yet.

        In a list that was empty, an item's score is its share of all events. Otherwise it is 0, or the source's lowest
        score if that is less, so that scores never rise along a list.
        """
        k = candidates.items.shape[1]
        short_users = np.flatnonzero(candidates.lengths < k)
        if not len(short_users):
            return
        proposed = Candidates(candidates.items[short_users], candidates.scores[short_users])
        unavailable = proposed.lists()
        if allowed.excluded is not None:
            unavailable = _concatenated(unavailable, allowed.excluded.take(short_users))
        popular = self._popularity.most_popular(len(short_users), k, Allowed(allowed.items, unavailable))
        lengths = proposed.lengths[:, None]
        # Each user's popular items are shifted right, to begin where the source's list ends.
        shifted = np.maximum(np.arange(k) - lengths, 0)
        items = np.take_along_axis(popular.items, shifted, 1)
        shares = np.take_along_axis(popular.scores, shifted, 1)
        lowest_scores = np.take_along_axis(proposed.scores, np.maximum(lengths - 1, 0), 1)
        scores = np.where((lengths == 0) | (items == NO_ITEM), shares, np.minimum(lowest_scores, 0))
        is_proposed = proposed.items != NO_ITEM
        candidates.items[short_users] = np.where(is_proposed, proposed.items, items)
        candidates.scores[short_users] = np.where(is_proposed, proposed.scores, scores)


def _concatenated(first: ItemLists, second: ItemLists) -> ItemLists:
    """Returns each list of `first` followed by the matching list of `second`."""
    order = np.argsort(np.concatenate([first.owners, second.owners]), kind="stable")
    return ItemLists(offsets_of(first.lengths + second.lengths), np.concatenate([first.items, second.items])[order])
