"""A fixed map from keys to table rows."""

from functools import cached_property

import numpy as np

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import empty_slots

OOV_ROW = 0
# A vocabulary of integers up to this size may be an array that is indexed by key.
_DIRECT_KEYS = 1 << 22


class Vocabulary:
    """Maps `keys[i]` to row `i + 1`, and every other key to `OOV_ROW`, the out-of-vocabulary row."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys

    @property
    def rows(self) -> int:
        return len(self.keys) + 1

    def lookup(self, keys: np.ndarray) -> np.ndarray:
        if self._row_by_key is not None:
            return self._row_by_key.take(np.minimum(keys, np.uint64(len(self._row_by_key) - 1)).view(np.int64))
        if compiled.active():
            from jagline.batches.keys import kernels

            table_rows = np.empty(len(keys), np.int32)
            kernels.find_keys(np.ascontiguousarray(keys), self.keys, self._hash_slots, table_rows)
            return table_rows
        sorted_keys, rows = self._sorted
        nearest = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
        return np.where(sorted_keys[nearest] == keys, rows[nearest], np.int32(OOV_ROW))

    def grown(self, keys: np.ndarray) -> "Vocabulary":
        """Returns this vocabulary with the new ones among `keys` at its end, so that every known key keeps its row."""
        return Vocabulary(np.concatenate([self.keys, keys[self.lookup(keys) == OOV_ROW]]))

    @cached_property
    def _row_by_key(self) -> np.ndarray | None:
        """An array that is indexed by key, if all keys are small integers. That is many times faster than a search.

        Its last entry is `OOV_ROW`, and stands for every larger key.
        """
        largest = int(self.keys.max(initial=0))
        if largest > min(_DIRECT_KEYS, 4096 + 64 * len(self.keys)):
            return None
        row_by_key = np.full(largest + 2, OOV_ROW, np.int32)
        row_by_key[self.keys] = np.arange(1, self.rows)
        return row_by_key

    @cached_property
    def _hash_slots(self) -> np.ndarray:
        from jagline.batches.keys import kernels

        slots = empty_slots(len(self.keys))
        kernels.index_keys(self.keys, slots)
        return slots

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.keys)
        return self.keys[order], (order + 1).astype(np.int32)
