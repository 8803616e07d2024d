"""A fixed map from keys to table rows."""

from functools import cached_property

import numpy as np

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import empty_slots

OOV_ROW = 0
_DIRECT_KEYS = 1 << 22


class Vocabulary:
    """`keys[i]` has row `i + 1`; every other key has `OOV_ROW`."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys

    @property
    def rows(self) -> int:
        return len(self.keys) + 1

    def lookup(self, keys: np.ndarray) -> np.ndarray:
        if self._direct is not None:
            return self._direct.take(np.minimum(keys, np.uint64(len(self._direct) - 1)).view(np.int64))
        if compiled.active():
            from jagline.batches.keys import kernels

            found = np.empty(len(keys), np.int32)
            kernels.find_keys(np.ascontiguousarray(keys), self.keys, self._slots, found)
            return found
        ordered, rows = self._sorted
        nearest = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
        return np.where(ordered[nearest] == keys, rows[nearest], np.int32(OOV_ROW))

    def grown(self, keys: np.ndarray) -> "Vocabulary":
        """This vocabulary with the new ones among `keys` at its end, so that every known key keeps its row."""
        return Vocabulary(np.concatenate([self.keys, keys[self.lookup(keys) == OOV_ROW]]))

    @cached_property
    def _direct(self) -> np.ndarray | None:
        """Small integer keys index an array, which is many times faster than a search."""
        largest = int(self.keys.max(initial=0))
        if largest > min(_DIRECT_KEYS, 4096 + 64 * len(self.keys)):
            return None
        direct = np.full(largest + 2, OOV_ROW, np.int32)
        direct[self.keys] = np.arange(1, self.rows)
        return direct

    @cached_property
    def _slots(self) -> np.ndarray:
        from jagline.batches.keys import kernels

        slots = empty_slots(len(self.keys))
        kernels.index_keys(self.keys, slots)
        return slots

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.keys)
        return self.keys[order], (order + 1).astype(np.int32)
