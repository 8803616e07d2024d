"""What candidate sources are asked, and what they answer. An item is known by its row in the catalogue."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.encode.block import Block, Ragged

NO_ITEM = -1
CANDIDATES = 100  # that a ranker orders for each user, unless a longer list is asked for


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """As `np.isin`, in a time that hardly grows with the second array."""
    if not len(ascending):
        return np.zeros(values.shape, bool)
    return np.asarray(ascending[np.minimum(np.searchsorted(ascending, values), len(ascending) - 1)] == values)


@dataclass(frozen=True)
class ItemLists:
    """Lists of items, end to end. List `i` is `items[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, encoded: Ragged) -> Self:
        return cls(encoded.offsets, encoded.arrays["ids"].astype(np.int64))

    @classmethod
    def of_one_each(cls, items: np.ndarray) -> Self:
        return cls(np.arange(len(items) + 1), items)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """For each entry of `items`, the number of its list."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, lists: np.ndarray) -> Self:
        lengths = self.lengths[lists]
        return self._entries(ranges(self.offsets[lists], lengths), lengths)

    def last(self, count: int) -> Self:
        """The last `count` items of each list."""
        if self.lengths.max(initial=0) <= count:
            return self
        lengths = np.minimum(self.lengths, count)
        return self._entries(ranges(self.offsets[1:] - lengths, lengths), lengths)

    def filtered(self, kept: np.ndarray) -> Self:
        """The same lists, with only the entries that are marked in `kept`."""
        return self._entries(np.flatnonzero(kept), np.diff(offsets_of(kept)[self.offsets]))

    def _entries(self, positions: np.ndarray, lengths: np.ndarray) -> Self:
        per_entry = {name: getattr(self, name)[positions] for name in self.__dataclass_fields__ if name != "offsets"}
        return type(self)(offsets_of(lengths), **per_entry)

    def weighted(self, values: np.ndarray, catalogue_size: int) -> scipy.sparse.csr_array:
        """[lists, items], with a value for each entry. In a product, those of a repeated item add up."""
        parts = values.astype(np.float32), self.items.astype(np.int32), self.offsets.astype(np.int32)
        return scipy.sparse.csr_array(parts, (len(self), catalogue_size))

    def matrix(self, catalogue_size: int) -> scipy.sparse.csr_array:
        """[lists, items], with 1 where a list holds an item, however often."""
        matrix = self.weighted(np.ones(len(self.items)), catalogue_size)
        matrix.sum_duplicates()
        matrix.data[:] = 1
        return matrix

    def holds(self, lists: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each pair, whether that list has that item. The two arrays are broadcast against each other."""
        return among((lists << 32) + items, np.sort((self.owners << 32) + self.items)) & (items != NO_ITEM)


@dataclass(frozen=True)
class EventLists(ItemLists):
    """Users' events, oldest first. Each array has an entry beside each of `items`."""

    ages: np.ndarray  # about how many of the user's baskets came later. All are 0 in a log without order
    weights: np.ndarray  # 1 for a typical event, and 0 for one that speaks against its item
    types: np.ndarray  # [events, types], with True at each event's type. The first type is the target

    @classmethod
    def of(cls, encoded: Ragged) -> Self:
        arrays = encoded.arrays
        return cls(encoded.offsets, arrays["ids"].astype(np.int64), arrays["ages"], arrays["weights"], arrays["types"])

    @classmethod
    def of_one_each(cls, items: np.ndarray) -> Self:
        ones = np.ones(len(items), np.float32)
        return cls(np.arange(len(items) + 1), items, 0 * ones, ones, np.ones((len(items), 1), bool))

    @cached_property
    def targets(self) -> Self:
        """The events of the target type, such as the purchases."""
        return self if self.types.shape[1] == 1 else self.filtered(self.types[:, 0])


@dataclass(frozen=True)
class Queries:
    """The users who get lists. `encoded` has their features and histories as the model's encoder gave them."""

    encoded: Block
    added: EventLists | None = None  # the events of items that were added after training, as rows of the inventory
    computed: dict[Any, Any] = field(default_factory=dict)  # by source: what it need not work out twice

    def __len__(self) -> int:
        return len(self.encoded)

    def take(self, users: np.ndarray) -> "Queries":
        return Queries(self.encoded.take(users), None if self.added is None else self.added.take(users))

    @cached_property
    def events(self) -> EventLists:
        """`histories` and `added` together, oldest first."""
        if self.added is None:
            return self.histories
        parts = self.histories, self.added
        names = ("items", "ages", "weights", "types")
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        order = np.lexsort((-joined["ages"], np.concatenate([part.owners for part in parts])))
        return EventLists(self.histories.offsets + self.added.offsets, **{name: joined[name][order] for name in names})

    @cached_property
    def histories(self) -> EventLists:
        """Each user's events whose items the catalogue knows, oldest first."""
        return EventLists.of(self.encoded.sequences[0])


@dataclass(frozen=True)
class Allowed:
    """What may be proposed: `items` in ascending order, or all if that is None, less each user's `excluded`."""

    items: np.ndarray | None = None
    excluded: ItemLists | None = None
    exact: bool = True  # whether an index must score all of `items`. Those that a rule leaves may be too many for that

    def permits(self, candidates: np.ndarray) -> np.ndarray:
        """Whether each user may get each of their `candidates`, which is [users, items per user]."""
        permitted = candidates != NO_ITEM if self.items is None else among(candidates, self.items)
        users = np.arange(len(candidates))[:, None]
        return permitted if self.excluded is None else permitted & ~self.excluded.holds(users, candidates)

    def of_users(self, users: np.ndarray) -> "Allowed":
        return self if self.excluded is None else Allowed(self.items, self.excluded.take(users), self.exact)

    def excluded_places(self) -> ItemLists | None:
        """`excluded`, as places among `items`. What is not among them is dropped."""
        if self.items is None or self.excluded is None:
            return self.excluded
        kept = self.excluded.filtered(among(self.excluded.items, self.items))
        return ItemLists(kept.offsets, np.searchsorted(self.items, kept.items))


@dataclass(frozen=True)
class Candidates:
    """[users, k] each, best first. Past the end of a shorter list, the item is `NO_ITEM` and the score is -inf."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, users: int, k: int) -> Self:
        return cls(np.full((users, k), NO_ITEM, np.int64), np.full((users, k), -np.inf, np.float32))

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray((self.items != NO_ITEM).sum(1))

    def lists(self) -> ItemLists:
        return ItemLists(offsets_of(self.lengths), self.items[self.items != NO_ITEM])
