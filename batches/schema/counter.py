"""How often each key occurs, in bounded memory."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from jagline.configs.common import compiled
from jagline.configs.common.grouping import run_starts
from jagline.configs.common.hashing import mix

_SKETCH_SIZE = 4096
_BUFFERED_KEYS = 1 << 18


class KeyCounter:
    """Exact up to `capacity` distinct keys. Past that it keeps the frequent ones, and estimates how many there are."""

    def __init__(self, capacity: int) -> None:
        self.total = 0
        self._capacity = capacity
        self._keys, self._counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self._buffer: list[np.ndarray] = []
        self._buffered = 0
        self._smallest_hashes: np.ndarray | None = None

    def add(self, keys: np.ndarray) -> None:
        self.total += len(keys)
        self._buffer.append(keys)
        self._buffered += len(keys)
        if self._buffered >= max(_BUFFERED_KEYS, len(self._keys) // 2):
            self._flush()

    @property
    def exact(self) -> bool:
        self._flush()
        return self._smallest_hashes is None

    @property
    def distinct(self) -> int:
        self._flush()
        if self._smallest_hashes is None:
            return len(self._keys)
        return min(int((len(self._smallest_hashes) - 1) * 2.0**64 / float(self._smallest_hashes[-1])), self.total)

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys in ascending order, and their counts."""
        self._flush()
        return self._keys, self._counts

    def state(self) -> dict[str, np.ndarray]:
        keys, counts = self.counts()
        sketch = {} if self._smallest_hashes is None else {"smallest_hashes": self._smallest_hashes}
        return {"keys": keys, "counts": counts, "total": np.array([self.total]), **sketch}

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        self._keys, self._counts, self.total = state["keys"], state["counts"], int(state["total"][0])
        self._smallest_hashes = state.get("smallest_hashes")

    def _flush(self) -> None:
        if not self._buffered:
            return
        ordered = np.concatenate(self._buffer)
        ordered.sort()
        starts = run_starts(ordered)
        fresh = ordered.take(starts), np.diff(starts, append=len(ordered))
        self._buffer, self._buffered = [], 0
        self._keys, self._counts = summed([(self._keys, self._counts), fresh])
        if self._smallest_hashes is not None:
            self._smallest_hashes = np.union1d(self._smallest_hashes, np.sort(mix(fresh[0]))[:_SKETCH_SIZE])[
                :_SKETCH_SIZE
            ]
        if len(self._keys) > self._capacity:
            if self._smallest_hashes is None:
                self._smallest_hashes = np.sort(mix(self._keys))[:_SKETCH_SIZE]
            kept = np.sort(np.argpartition(-self._counts, self._capacity // 2)[: self._capacity // 2])
            self._keys, self._counts = self._keys[kept], self._counts[kept]


def summed(tallies: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Several tallies of sorted keys as one."""
    tallies = [tally for tally in tallies if len(tally[0])] or tallies[:1]
    if len(tallies) == 1:
        return tallies[0]
    if compiled.active():
        return reduce(_merged, tallies)
    keys, counts = (np.concatenate(parts) for parts in zip(*tallies, strict=True))
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = run_starts(keys)
    return keys[starts], np.add.reduceat(counts[order], starts)


def _merged(left: tuple[np.ndarray, np.ndarray], right: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    from jagline.configs.common import kernels

    room = len(left[0]) + len(right[0])
    keys, counts = np.empty(room, np.uint64), np.empty(room, np.int64)
    length = kernels.merge_tallies(*left, *right, keys, counts)
    return keys[:length], counts[:length]
