"""From users' histories to their lists. Validation, `evaluate`, the gate, `recommend` and the server all come here."""

from dataclasses import dataclass

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.catalogue import Catalogue
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, Queries
from jagline.trainer.retrieval.ranked import RankedSources


@dataclass(frozen=True)
class Rules:
    """What a caller asks of the lists."""

    keep_seen: bool | None = None  # None follows the rule that the model was validated under
    allowed: np.ndarray | None = None  # the only rows of the catalogue to recommend, in ascending order


_STORED_RULES = Rules()
_MOST_USERS = 4096
_MOST_ENTRIES = 1 << 20


def users_at_once(k: int) -> int:
    """How many users to ask for in one call, so that its memory is bounded however long the lists are."""
    return min(max(_MOST_ENTRIES // k, 1), _MOST_USERS)


class RecommendationPipeline:
    """A source's candidates under the rules. Popular items fill a list that the source leaves short."""

    def __init__(
        self, source: CandidateSource, catalogue: Catalogue, exclude_seen: bool, popularity: Popularity | None = None
    ) -> None:
        self.source = source
        self.catalogue = catalogue
        self._exclude_seen = exclude_seen
        if isinstance(source, RankedSources):
            popularity = source.popularity
        self._popularity = popularity or Popularity({}, catalogue, None)

    def recommend(self, queries: Queries, k: int, rules: Rules = _STORED_RULES) -> Candidates:
        """Each user's best `k` items. A list is shorter only where the rules leave too few."""
        histories = queries.histories
        exclude_seen = self._exclude_seen if rules.keep_seen is None else not rules.keep_seen
        allowed = Allowed(rules.allowed, histories.targets if exclude_seen else None)
        k = min(k, len(self.catalogue))
        found = self.source.top_k(queries, k, allowed)
        if not np.isfinite(found.scores[found.items != NO_ITEM]).all():
            raise UserError("The model's scores are not finite. Train again with a lower learning rate.")
        # No source knows anything of a user none of whose items is in the catalogue.
        found.items[histories.lengths == 0] = NO_ITEM
        self._fill_with_popular(found, allowed)
        return found

    def similar(self, items: np.ndarray, k: int, allowed: np.ndarray | None = None) -> Candidates:
        """For each of these rows of the catalogue, the `k` other items among the `allowed` that are most like it."""
        return self.source.similar(items, min(k, len(self.catalogue)), Allowed(allowed, ItemLists.of_one_each(items)))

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
