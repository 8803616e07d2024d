"""From users' histories to their lists. Validation, `evaluate`, the gate, `recommend` and the server all come here."""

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

    keep_seen: bool | None = None  # None follows the rule that the model was validated under
    allowed: np.ndarray | None = None  # the only rows to recommend, in ascending order
    exact: bool = True  # as in `Allowed`


_STORED_RULES = Rules()
_MOST_USERS = 4096
_MOST_ENTRIES = 1 << 20


def users_at_once(k: int) -> int:
    """How many users to ask for in one call, so that its memory is bounded however long the lists are."""
    return min(max(_MOST_ENTRIES // k, 1), _MOST_USERS)


class RecommendationPipeline:
    """A source's candidates under the rules, and among them any new items. Popular items fill a short list."""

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
        self.first_new = new_items.first if new_items else len(catalogue)  # the source answers for the rows before it

    def recommend(self, queries: Queries, k: int, rules: Rules = _STORED_RULES) -> Candidates:
        """Each user's best `k` items. A list is shorter only where the rules leave too few."""
        exclude_seen = self._exclude_seen if rules.keep_seen is None else not rules.keep_seen
        seen = queries.histories.targets if exclude_seen else None
        only_new = np.flatnonzero(self.have_only_new_items(queries))

        def known(k: int, allowed: np.ndarray | None) -> Candidates:
            found = self.source.top_k(queries, k, Allowed(allowed, seen, rules.exact))
            if not np.isfinite(found.scores[found.items != NO_ITEM]).all():
                raise UserError("The model's scores are not finite. Train again with a lower learning rate.")
            # No source knows anything of a user none of whose items is in the catalogue.
            found.items[queries.histories.lengths == 0] = NO_ITEM
            self._take_alike(found, only_new, queries.events, Allowed(allowed, seen))
            self._fill_with_popular(found, Allowed(allowed, seen))
            return found

        return self._with_new(known, queries.events, k, rules.allowed, queries.events.targets if exclude_seen else None)

    def similar(self, items: np.ndarray, k: int, rules: Rules = _STORED_RULES) -> Candidates:
        """For each of these items, the `k` other allowed items that are most like it."""
        histories = EventLists.of_one_each(items)
        stand_ins = np.where(items < self.first_new, items, 0)

        def known(k: int, allowed: np.ndarray | None) -> Candidates:
            found = self.source.similar(stand_ins, k, Allowed(allowed, ItemLists.of_one_each(stand_ins), rules.exact))
            self._take_alike(found, np.flatnonzero(items >= self.first_new), histories, Allowed(allowed))
            return found

        return self._with_new(known, histories, k, rules.allowed, histories)

    def have_only_new_items(self, queries: Queries) -> np.ndarray:
        """For each user, whether there are events, and all are of items that no training event had."""
        events = queries.events
        return np.asarray(
            (events.lengths > 0) & (np.diff(offsets_of(events.items < self.first_new)[events.offsets]) == 0)
        )

    def _take_alike(self, found: Candidates, users: np.ndarray, events: EventLists, allowed: Allowed) -> None:
        """These users get the known items that resemble theirs."""
        if self.new_items and len(users):
            alike = self.new_items.like_known(events.take(users), found.items.shape[1], allowed.of_users(users))
            found.items[users] = alike.items
            found.scores[users] = alike.scores

    def _with_new(
        self,
        known: Callable[[int, np.ndarray | None], Candidates],
        events: EventLists,
        k: int,
        allowed: np.ndarray | None,
        excluded: ItemLists | None,
    ) -> Candidates:
        """`known` gives lists of so many known items, among some or all."""

        def known_only(k: int, allowed: np.ndarray | None) -> Candidates:
            found = Candidates.empty(len(events), k)
            lists = known(min(k, self.first_new), allowed)
            is_known = (lists.items != NO_ITEM) & (lists.items < self.first_new)  # any others come last, by popularity
            found.items[:, : self.first_new][is_known] = lists.items[is_known]
            found.scores[:, : self.first_new][is_known] = lists.scores[is_known]
            return found

        k = min(k, self.new_items.size if self.new_items else self.first_new)
        allowed_known = None if allowed is None else allowed[: np.searchsorted(allowed, self.first_new)]
        if not (self.new_items and self.new_items.any_among(allowed)):
            return known_only(k, allowed_known)
        usual = known_only(max(k, CONTEXT_ITEMS) if allowed is None else CONTEXT_ITEMS, None)
        found = Candidates(usual.items[:, :k], usual.scores[:, :k]) if allowed is None else known_only(k, allowed_known)
        return self.new_items.merged(found, usual, events, Allowed(allowed, excluded))

    def _fill_with_popular(self, found: Candidates, allowed: Allowed) -> None:
        """A whole list of popular items has their shares as scores. Behind a source's items, they score no higher."""
        k = found.items.shape[1]
        short = np.flatnonzero(found.lengths < k)
        if not len(short):
            return
        proposed = Candidates(found.items[short], found.scores[short])
        taken = proposed.lists()
        if allowed.excluded is not None:
            taken = _united(taken, allowed.excluded.take(short))
        popular = self._popularity.most_popular(len(short), k, Allowed(allowed.items, taken))
        lengths = proposed.lengths[:, None]
        places = np.maximum(np.arange(k) - lengths, 0)
        items, shares = (np.take_along_axis(part, places, 1) for part in (popular.items, popular.scores))
        lowest = np.take_along_axis(proposed.scores, np.maximum(lengths - 1, 0), 1)
        scores = np.where((lengths == 0) | (items == NO_ITEM), shares, np.minimum(lowest, 0))
        is_proposed = proposed.items != NO_ITEM
        found.items[short] = np.where(is_proposed, proposed.items, items)
        found.scores[short] = np.where(is_proposed, proposed.scores, scores)


def _united(first: ItemLists, second: ItemLists) -> ItemLists:
    order = np.argsort(np.concatenate([first.owners, second.owners]), kind="stable")
    return ItemLists(offsets_of(first.lengths + second.lengths), np.concatenate([first.items, second.items])[order])
