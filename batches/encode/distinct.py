"""The distinct rows that a batch uses of its static tables, and each ID's inverse index among them."""

import threading
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import group, run_starts

# A directory of inverse indices is as long as the tables, so it serves only where that is in proportion to the batch.
_ROWS_PER_ID = 64
_CACHED_IDS = 1 << 14
_ROWS_PER_ID_IN_BITMAP = 1024

Matrix = tuple[np.ndarray, np.ndarray]  # IDs as [rows, columns], and each column's table


class DistinctRows:
    """Numbers all tables as one, so that the work takes no loop over them. Thread-safe."""

    def __init__(self, table_rows: Sequence[int | None]) -> None:
        """The IDs of a table whose size is None are skipped, as missing ones are."""
        self._skipped = np.array([rows is None for rows in table_rows], bool)
        # Each table takes one number for "missing", and then one per row.
        self._starts = offsets_of(np.array([0 if rows is None else rows + 1 for rows in table_rows], np.int64))
        self._total = int(self._starts[-1]) + 1
        self._scratch = threading.local()

    def find(self, matrices: Sequence[Matrix]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The sorted distinct rows of table after table, how many each has, and inverse indices (0: missing)."""
        if self._skipped.all():
            nothing = [np.zeros(ids.shape, np.int32) for ids, _ in matrices]
            return np.zeros(0, np.int64), np.zeros(len(self._skipped), np.int64), nothing
        count = sum(ids.size for ids, _ in matrices)
        if compiled.active() and self._total <= _ROWS_PER_ID_IN_BITMAP * count:
            return self._by_bitmap(matrices, count)
        distinct, inverse = self._by_sorting(matrices)
        counts = np.diff(np.searchsorted(distinct, self._starts))
        return distinct - np.repeat(self._starts[:-1] + 1, counts), counts, inverse

    def _by_bitmap(self, matrices: Sequence[Matrix], count: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """A bit per row gives the sorted order with no sort, and stays in the cache where a directory would not."""
        from jagline.batches.keys import kernels

        words = np.zeros(self._total // 64 + 1, np.uint64)
        given = []
        for ids, tables in matrices:
            skipped = self._skipped[tables]
            ids = np.ascontiguousarray(np.where(skipped, -1, ids) if skipped.any() else ids)
            given.append((ids, self._starts[tables] + 1))
            kernels.mark(*given[-1], words)
        ranks = np.empty(len(words), np.uint32)
        counts = np.empty(len(self._skipped), np.int64)
        distinct = np.empty(min(count, self._total) + 1, np.int64)
        kernels.rank(words, self._starts, ranks, distinct, counts)
        inverse = [np.empty(ids.shape, np.int32) for ids, _ in given]
        for (ids, firsts), out in zip(given, inverse, strict=True):
            kernels.read_ranks(ids, firsts, words, ranks, out)
        return distinct[: counts.sum()].copy(), counts, inverse

    def _by_sorting(self, matrices: Sequence[Matrix]) -> tuple[np.ndarray, list[np.ndarray]]:
        bounds = offsets_of(np.array([ids.size for ids, _ in matrices]))
        numbers = np.empty(bounds[-1], np.int32 if self._total < 2**31 else np.int64)
        for (ids, tables), start, stop in zip(matrices, bounds, bounds[1:], strict=False):
            self._number(ids, tables, numbers[start:stop])
        short = self._total <= _ROWS_PER_ID * len(numbers)
        distinct, flat = self._by_directory(numbers) if short else self._by_grouping(numbers)
        return distinct, [
            flat[start:stop].reshape(ids.shape)
            for (ids, _), start, stop in zip(matrices, bounds, bounds[1:], strict=False)
        ]

    def _number(self, ids: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
        if not ids.size:
            return
        # NumPy is slow to broadcast along a short axis, so the shifts are repeated to a long one.
        shifts = np.tile((self._starts[tables] + 1).astype(out.dtype), min(_CACHED_IDS // len(tables) + 1, len(ids)))
        flat = ids.ravel()
        for start in range(0, len(flat), len(shifts)):
            part = flat[start : start + len(shifts)]
            np.add(part, shifts[: len(part)], out=out[start : start + len(part)], casting="unsafe")
        if self._skipped.any():
            out.reshape(ids.shape)[:, self._skipped[tables]] = 0

    def _by_directory(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorting bare 32-bit numbers takes a third of the time that it takes with their positions."""
        ordered = np.sort(numbers)
        distinct = ordered.take(run_starts(ordered)).astype(np.int64)
        distinct = distinct[self._real(distinct)]
        if not hasattr(self._scratch, "directory"):  # kept, because fresh pages cost more than the work on them
            self._scratch.directory = np.zeros(self._total, np.int32)
        directory = self._scratch.directory
        directory[distinct] = np.arange(1, len(distinct) + 1, dtype=np.int32)
        inverse = pc.take(directory, numbers, boundscheck=False)  # NumPy would widen the index first
        return distinct, np.frombuffer(inverse.buffers()[1], np.int32, len(numbers))

    def _by_grouping(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order, distinct, runs = group(numbers)
        real = self._real(distinct)
        inverse = np.empty(len(numbers), np.int32)
        inverse[order] = np.repeat(np.cumsum(real, dtype=np.int32) * real, np.diff(runs, append=len(numbers)))
        return distinct[real], inverse

    def _real(self, distinct: np.ndarray) -> np.ndarray:
        """Which of the sorted numbers do not stand for "missing"."""
        real = np.ones(len(distinct), bool)
        first = np.searchsorted(distinct, self._starts[self._starts <= distinct.max(initial=-1)])
        real[first[distinct[first] == self._starts[: len(first)]]] = False
        return real
