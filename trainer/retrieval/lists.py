"""What candidate sources are asked, and what they answer. An item is known by its row in the catalogue."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.encode.block import Block, Ragged

NO_ITEM = -1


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

    def take(self, lists: np.ndarray) -> "ItemLists":
        lengths = self.lengths[lists]
        return ItemLists(offsets_of(lengths), self.items[ranges(self.offsets[lists], lengths)])

    def last(self, count: int) -> "ItemLists":
        """The last `count` items of each list."""
        lengths = np.minimum(self.lengths, count)
        return ItemLists(offsets_of(lengths), self.items[ranges(self.offsets[1:] - lengths, lengths)])

    def matrix(self, catalogue_size: int) -> scipy.sparse.csr_array:
        """[lists, items], with 1 where a list holds an item, however often."""
        parts = np.ones(len(self.items), np.float32), self.items.copy(), self.offsets.copy()
        matrix = scipy.sparse.csr_array(parts, (len(self), catalogue_size))
        matrix.sum_duplicates()
        matrix.data[:] = 1
        return matrix

    def holds(self, lists: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each pair, whether that list has that item. The two arrays are broadcast against each other."""
        return np.isin((lists << 32) + items, (self.owners << 32) + self.items) & (items != NO_ITEM)


@dataclass(frozen=True)
class Queries:
    """The users who get lists. `encoded` has their features and histories as the model's encoder gave them."""

    encoded: Block

    def __len__(self) -> int:
        return len(self.encoded)

    @property
    def histories(self) -> ItemLists:
        """Each user's items that the catalogue knows, oldest first."""
        return ItemLists.of(self.encoded.sequences[0])


@dataclass(frozen=True)
class Allowed:
    """What may be proposed: `items` in ascending order, or all if that is None, less each user's `excluded`."""

    items: np.ndarray | None = None
    excluded: ItemLists | None = None

    def permits(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each pair, whether that user may get that item."""
        permitted = np.ones(items.shape, bool) if self.items is None else np.isin(items, self.items)
        return permitted if self.excluded is None else permitted & ~self.excluded.holds(users, items)

    def excluded_places(self) -> ItemLists | None:
        """`excluded`, as places among `items`. What is not among them is dropped."""
        if self.items is None or self.excluded is None:
            return self.excluded
        among = np.isin(self.excluded.items, self.items)
        lengths = np.bincount(self.excluded.owners[among], minlength=len(self.excluded))
        return ItemLists(offsets_of(lengths), np.searchsorted(self.items, self.excluded.items[among]))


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
