"""Counts how often each key occurs, in bounded memory."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import run_starts
from jagline.batches.keys.hashing import mix

_SKETCH_SIZE = 4096
_BUFFERED_KEYS = 1 << 18
_FIRST_CELLS = 1 << 14


class KeyCounter:
    """Counts uint64 keys, exactly as long as there are at most `capacity` distinct ones.

    Past that it keeps only the frequent keys, and estimates the number of distinct keys from their smallest hashes.
    """

    def __init__(self, capacity: int) -> None:
        self.total = 0
        self._capacity = capacity
        self._keys = np.zeros(0, np.uint64)
        self._counts = np.zeros(0, np.int64)
        # With Numba, this stands in for `_keys` and `_counts` until it is full or the counts are read.
        self._table: _CountTable | None = None
        self._buffer: list[tuple[np.ndarray, np.ndarray | None]] = []
        self._buffered = 0
        self._smallest_hashes: np.ndarray | None = None

    def add(self, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Counts each key once, or as often as its entry in `counts` says, which must be positive."""
        self.total += len(keys) if counts is None else int(counts.sum())
        self._buffer.append((keys, counts))
        self._buffered += len(keys)
        counted = self._table.size if self._table else len(self._keys)
        if self._buffered < max(_BUFFERED_KEYS, counted // 2):
            return
        if not len(self._keys) and compiled.active():
            self._table = self._table or _CountTable(self._capacity)
            self._buffer = [self._table.add(*part) for part in self._buffer]
            self._buffer = [part for part in self._buffer if len(part[0])]
            self._buffered = sum(len(keys) for keys, _ in self._buffer)
        if self._buffered:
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
        """Returns the keys in ascending order, and their counts."""
        self._flush()
        return self._keys, self._counts

    def state(self) -> dict[str, np.ndarray]:
        keys, counts = self.counts()
        sketch = {} if self._smallest_hashes is None else {"smallest_hashes": self._smallest_hashes}
        return {"keys": keys, "counts": counts, "total": np.array([self.total]), **sketch}

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        self._keys = state["keys"]
        self._counts = state["counts"]
        self.total = int(state["total"][0])
        self._smallest_hashes = state.get("smallest_hashes")

    def _flush(self) -> None:
        if self._table:
            self._keys, self._counts = self._table.tally()
            self._table = None
        if not self._buffered:
            return
        new_keys, new_counts = _tally(self._buffer)
        self._buffer = []
        self._buffered = 0
        self._keys, self._counts = summed([(self._keys, self._counts), (new_keys, new_counts)])
        if self._smallest_hashes is not None:
            new_hashes = np.sort(mix(new_keys))[:_SKETCH_SIZE]
            self._smallest_hashes = np.union1d(self._smallest_hashes, new_hashes)[:_SKETCH_SIZE]
        if len(self._keys) > self._capacity:
            if self._smallest_hashes is None:
                self._smallest_hashes = np.sort(mix(self._keys))[:_SKETCH_SIZE]
            kept = np.sort(np.argpartition(-self._counts, self._capacity // 2)[: self._capacity // 2])
            self._keys = self._keys[kept]
            self._counts = self._counts[kept]


class _CountTable:
    """A hash table of at most `limit` cells, which counts several times faster than sorting does."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._cells = np.zeros((0, 2), np.uint64)

    def add(self, keys: np.ndarray, counts: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Counts the keys, and returns those for which it has no room, with their counts."""
        from jagline.batches.keys import kernels

        weights = np.ones(len(keys), np.uint64) if counts is None else counts.view(np.uint64)
        while len(keys):
            if 2 * self.size >= len(self._cells):
                cells = max(2 * len(self._cells), _FIRST_CELLS)
                if cells > self._limit:
                    break
                entries = self._entries()
                self._cells = np.zeros((cells, 2), np.uint64)
                kernels.count_keys(*entries, self._cells)
            room = len(self._cells) // 4
            self.size += kernels.count_keys(keys[:room], weights[:room], self._cells)
            keys = keys[room:]
            weights = weights[room:]
        return keys, None if counts is None else weights.view(np.int64)

    def tally(self) -> tuple[np.ndarray, np.ndarray]:
        keys, counts = self._entries()
        order = np.argsort(keys)
        return keys.take(order), counts.take(order).view(np.int64)

    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        from jagline.batches.keys import kernels

        keys = np.empty(self.size + 1, np.uint64)
        counts = np.empty(self.size + 1, np.uint64)
        kernels.counted_keys(self._cells, keys, counts)
        return keys[:-1], counts[:-1]


def _tally(parts: list[tuple[np.ndarray, np.ndarray | None]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct keys of a buffer in ascending order, and their counts."""
    keys = np.concatenate([keys for keys, _ in parts])
    if all(counts is None for _, counts in parts):
        keys.sort()
        starts = run_starts(keys)
        return keys.take(starts), np.diff(starts, append=len(keys))
    weights = np.concatenate([np.ones(len(keys), np.int64) if counts is None else counts for keys, counts in parts])
    order = np.argsort(keys)
    keys = keys.take(order)
    starts = run_starts(keys)
    return keys.take(starts), np.add.reduceat(weights.take(order), starts)


def summed(tallies: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Merges several tallies, each of sorted keys and their counts, into one."""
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
    from jagline.batches.keys import kernels

    room = len(left[0]) + len(right[0])
    keys = np.empty(room, np.uint64)
    counts = np.empty(room, np.int64)
    length = kernels.merge_tallies(*left, *right, keys, counts)
    return keys[:length], counts[:length]
