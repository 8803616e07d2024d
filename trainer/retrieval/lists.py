"""The inputs and outputs of candidate sources. An item is identified by its row in the catalogue."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.encode.block import Block, Ragged

NO_ITEM = -1  # pads a list that is too short
CANDIDATES = 100  # how many items the ranker orders for each user, unless a longer list is asked for


def find_sorted(values: np.ndarray, ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each value's index in the sorted, non-empty array `ascending`, and whether it is there.

    An absent value gets some valid index too, so the indices can be used for a gather that is masked afterwards.
    """
    indices = np.minimum(np.searchsorted(ascending, values), len(ascending) - 1)
    return indices, np.asarray(ascending[indices] == values)


def isin_sorted(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Returns `np.isin(values, ascending)`, by binary search, so that a large `ascending` costs little."""
    if not len(ascending):
        return np.zeros(values.shape, bool)
    return find_sorted(values, ascending)[1]


def pair_keys(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Packs each pair into one int64, so that keys sort by row and then by item. The arrays are broadcast."""
    return np.asarray((rows << 32) + items)


@dataclass(frozen=True)
class ItemLists:
    """Lists of items in a jagged layout. List `i` is `items[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, encoded: Ragged) -> Self:
        """Returns the lists of a sequence that the encoder made."""
        return cls(encoded.offsets, encoded.arrays["ids"].astype(np.int64))

    @classmethod
    def of_one_each(cls, items: np.ndarray) -> Self:
        """Returns one list for each of `items`, which holds just that item."""
        return cls(np.arange(len(items) + 1), items)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The length of each list."""
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """For each entry of `items`, the index of the list that it belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, lists: np.ndarray) -> Self:
        """Returns the lists at these indices."""
        lengths = self.lengths[lists]
        return self._select_entries(ranges(self.offsets[lists], lengths), lengths)

    def last(self, count: int) -> Self:
        """Returns the last `count` items of each list."""
        if self.lengths.max(initial=0) <= count:
            return self
        lengths = np.minimum(self.lengths, count)
        return self._select_entries(ranges(self.offsets[1:] - lengths, lengths), lengths)

    def filtered(self, kept: np.ndarray) -> Self:
        """Returns the same lists, with only the entries that are True in `kept`."""
        return self._select_entries(np.flatnonzero(kept), np.diff(offsets_of(kept)[self.offsets]))

    def _select_entries(self, positions: np.ndarray, lengths: np.ndarray) -> Self:
        """Returns lists of these `lengths`, made of the entries at `positions` of every per-entry array."""
        per_entry = {name: getattr(self, name)[positions] for name in self.__dataclass_fields__ if name != "offsets"}
        return type(self)(offsets_of(lengths), **per_entry)

    def weighted(self, values: np.ndarray, catalogue_size: int) -> scipy.sparse.csr_array:
        """Returns a sparse [lists, items] matrix that holds one of `values` for each entry.

        An item that is repeated in a list is stored more than once, and its values add up in a product.
        """
        parts = values.astype(np.float32), self.items.astype(np.int32), self.offsets.astype(np.int32)
        return scipy.sparse.csr_array(parts, (len(self), catalogue_size))

    def matrix(self, catalogue_size: int) -> scipy.sparse.csr_array:
        """Returns a sparse [lists, items] matrix with 1 where a list holds an item, however often."""
        matrix = self.weighted(np.ones(len(self.items)), catalogue_size)
        matrix.sum_duplicates()
        matrix.data[:] = 1
        return matrix

    def holds(self, lists: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns whether each of `lists` holds the matching one of `items`. The arrays are broadcast."""
        stored_pairs = np.sort(pair_keys(self.owners, self.items))
        return isin_sorted(pair_keys(lists, items), stored_pairs) & (items != NO_ITEM)


@dataclass(frozen=True)
class EventLists(ItemLists):
    """Users' histories, oldest event first. Each of the further arrays has an entry for each entry of `items`."""

    # About how many of the user's baskets came later. A basket is the events of one user at one time. In a log without
    # order, all ages are 0.
    ages: np.ndarray
    weights: np.ndarray  # 1 for a typical event, and 0 for one that speaks against its item
    types: np.ndarray  # [events, types], with True at each event's type. The first type is the target

    @classmethod
    def of(cls, encoded: Ragged) -> Self:
        arrays = encoded.arrays
        return cls(encoded.offsets, arrays["ids"].astype(np.int64), arrays["ages"], arrays["weights"], arrays["types"])

    @classmethod
    def of_one_each(cls, items: np.ndarray) -> Self:
        return cls(
            np.arange(len(items) + 1),
            items,
            ages=np.zeros(len(items), np.float32),
            weights=np.ones(len(items), np.float32),
            types=np.ones((len(items), 1), bool),
        )

    @cached_property
    def targets(self) -> Self:
        """The events of the target type, such as the purchases."""
        return self if self.types.shape[1] == 1 else self.filtered(self.types[:, 0])


@dataclass(frozen=True)
class Queries:
    """A batch of users to recommend for. `encoded` holds their features and histories, as the encoder gave them."""

    encoded: Block
    added: EventLists | None = None  # the events of items that were added after training, as rows of the inventory
    computed: dict[Any, Any] = field(default_factory=dict)  # each source's cache for this batch

    def __len__(self) -> int:
        return len(self.encoded)

    def take(self, users: np.ndarray) -> "Queries":
        return Queries(self.encoded.take(users), None if self.added is None else self.added.take(users))

    @cached_property
    def events(self) -> EventLists:
        """The events of `histories` and `added` together, oldest first."""
        if self.added is None:
            return self.histories
        parts = self.histories, self.added
        names = ("items", "ages", "weights", "types")
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        order = np.lexsort((-joined["ages"], np.concatenate([part.owners for part in parts])))
        return EventLists(self.histories.offsets + self.added.offsets, **{name: joined[name][order] for name in names})

    @cached_property
    def histories(self) -> EventLists:
        """Each user's events, oldest first, without those whose items the catalogue lacks."""
        return EventLists.of(self.encoded.sequences[0])


@dataclass(frozen=True)
class Allowed:
    """Which items a source may propose to each user."""

    items: np.ndarray | None = None  # in ascending order; None allows every item
    excluded: ItemLists | None = None  # for each user, the items that they must not get
    # Whether a vector index must score all of `items` exactly. That suits a caller's own list of items, but a `where`
    # rule may leave too many.
    exact: bool = True

    def permits(self, candidates: np.ndarray) -> np.ndarray:
        """Returns whether each user may get each of their `candidates`, an array of [users, items per user]."""
        permitted = candidates != NO_ITEM if self.items is None else isin_sorted(candidates, self.items)
        users = np.arange(len(candidates))[:, None]
        return permitted if self.excluded is None else permitted & ~self.excluded.holds(users, candidates)

    def of_users(self, users: np.ndarray) -> "Allowed":
        """Returns what is allowed for the users at these indices."""
        return self if self.excluded is None else Allowed(self.items, self.excluded.take(users), self.exact)

    def excluded_indices(self) -> ItemLists | None:
        """Returns `excluded` as indices into `items`. Excluded items that are not in `items` are dropped."""
        if self.items is None or self.excluded is None:
            return self.excluded
        kept = self.excluded.filtered(isin_sorted(self.excluded.items, self.items))
        return ItemLists(kept.offsets, np.searchsorted(self.items, kept.items))


@dataclass(frozen=True)
class Candidates:
    """The items that a source proposes to each of a batch of users, best first.

    Attributes:
        items: An int64 array of [users, k] catalogue rows. A list that is shorter than k is padded with -1.
        scores: A float32 array of [users, k] scores, with -inf for the padding.

    Example:
        ```python
        from jagline.trainer import Candidates

        candidates = Candidates.empty(users=2, k=3)
        candidates.items[0, :2] = [7, 4]
        candidates.scores[0, :2] = [0.9, 0.5]
        assert candidates.lengths.tolist() == [2, 0]
        ```
    """

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, users: int, k: int) -> Self:
        """Returns lists that hold only padding, for the caller to fill in.

        Args:
            users: The number of lists.
            k: The room in each list.
        """
        return cls(np.full((users, k), NO_ITEM, np.int64), np.full((users, k), -np.inf, np.float32))

    @property
    def lengths(self) -> np.ndarray:
        """The number of items in each user's list, without the padding."""
        return np.asarray((self.items != NO_ITEM).sum(1))

    def lists(self) -> ItemLists:
        """Returns the items as jagged lists, without the padding and the scores."""
        return ItemLists(offsets_of(self.lengths), self.items[self.items != NO_ITEM])
