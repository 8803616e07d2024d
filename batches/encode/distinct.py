"""Finds the distinct rows that a batch uses of its static tables, and each ID's inverse index among them."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import group, run_starts

# A directory or a bitmap has an entry for every table row, so each is used only while the tables have at most this many
# rows for each ID of the batch.
_ROWS_PER_ID_IN_DIRECTORY = 64
_ROWS_PER_ID_IN_BITMAP = 1024
_CACHED_IDS = 1 << 14  # IDs are numbered in chunks of about this many, which fit the CPU's cache


class IdMatrix(NamedTuple):
    ids: np.ndarray  # [rows, columns]
    tables: np.ndarray  # the index of each column's table


class Deduplicated(NamedTuple):
    rows: np.ndarray  # the distinct rows of one table after another, each table's in ascending order
    counts: np.ndarray  # how many of those each table has
    inverse: list[np.ndarray]  # for each matrix, each ID's position in `rows` counted from 1, or 0 if it is missing


class DistinctRows:
    """Deduplicates a batch's IDs in all static tables at once. Threads may share it.

    The rows of all tables get one running number, so that no step has to loop over the tables. A table whose entry in
    `table_rows` is None is skipped, and its IDs count as missing.
    """

    def __init__(self, table_rows: Sequence[int | None]) -> None:
        self._skipped = np.array([rows is None for rows in table_rows], bool)
        # Each table takes one number that stands for a missing ID, and then one for each of its rows.
        self._starts = offsets_of(np.array([0 if rows is None else rows + 1 for rows in table_rows], np.int64))
        self._total = int(self._starts[-1]) + 1
        self._scratch = threading.local()

    def find(self, matrices: Sequence[IdMatrix]) -> Deduplicated:
        if self._skipped.all():
            all_missing = [np.zeros(ids.shape, np.int32) for ids, _ in matrices]
            return Deduplicated(np.zeros(0, np.int64), np.zeros(len(self._skipped), np.int64), all_missing)
        count = sum(ids.size for ids, _ in matrices)
        if compiled.active() and self._total <= _ROWS_PER_ID_IN_BITMAP * count:
            return self._by_bitmap(matrices, count)
        distinct, inverse = self._by_sorting(matrices)
        counts = np.diff(np.searchsorted(distinct, self._starts))
        return Deduplicated(distinct - np.repeat(self._starts[:-1] + 1, counts), counts, inverse)

    def _by_bitmap(self, matrices: Sequence[IdMatrix], count: int) -> Deduplicated:
        """Marks each used row in a bitmap, which needs no sort, and fits the cache where a directory would not."""
        from jagline.batches.keys import kernels

        bitmap = np.zeros(self._total // 64 + 1, np.uint64)
        marked = []
        for ids, tables in matrices:
            skipped = self._skipped[tables]
            ids = np.ascontiguousarray(np.where(skipped, -1, ids) if skipped.any() else ids)
            first_numbers = self._starts[tables] + 1
            kernels.mark(ids, first_numbers, bitmap)
            marked.append((ids, first_numbers))
        ranks = np.empty(len(bitmap), np.uint32)
        counts = np.empty(len(self._skipped), np.int64)
        distinct = np.empty(min(count, self._total) + 1, np.int64)
        kernels.rank(bitmap, self._starts, ranks, distinct, counts)
        inverse = [np.empty(ids.shape, np.int32) for ids, _ in marked]
        for (ids, first_numbers), out in zip(marked, inverse, strict=True):
            kernels.read_ranks(ids, first_numbers, bitmap, ranks, out)
        return Deduplicated(distinct[: counts.sum()].copy(), counts, inverse)

    def _by_sorting(self, matrices: Sequence[IdMatrix]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the distinct running numbers in ascending order, and each matrix's inverse indices."""
        bounds = offsets_of(np.array([ids.size for ids, _ in matrices]))
        numbers = np.empty(bounds[-1], np.int32 if self._total < 2**31 else np.int64)
        for (ids, tables), start, stop in zip(matrices, bounds, bounds[1:], strict=False):
            self._write_numbers(ids, tables, numbers[start:stop])
        use_directory = self._total <= _ROWS_PER_ID_IN_DIRECTORY * len(numbers)
        distinct, inverse = self._by_directory(numbers) if use_directory else self._by_grouping(numbers)
        return distinct, [
            inverse[start:stop].reshape(ids.shape)
            for (ids, _), start, stop in zip(matrices, bounds, bounds[1:], strict=False)
        ]

    def _write_numbers(self, ids: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
        """Writes each ID's running number into `out`."""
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
        """Sorts the numbers alone, and finds their inverse indices in an array that has an entry for every number.

        Sorting bare 32-bit numbers takes a third of the time of sorting them along with their positions.
        """
        ordered = np.sort(numbers)
        distinct = ordered.take(run_starts(ordered)).astype(np.int64)
        distinct = distinct[self._is_real(distinct)]
        # Each thread keeps its directory, because touching fresh pages costs more than the work that is done in them.
        if not hasattr(self._scratch, "directory"):
            self._scratch.directory = np.zeros(self._total, np.int32)
        directory = self._scratch.directory
        directory[distinct] = np.arange(1, len(distinct) + 1, dtype=np.int32)
        # NumPy's `take` would first copy the indices to 64 bits.
        inverse = pc.take(directory, numbers, boundscheck=False)
        return distinct, np.frombuffer(inverse.buffers()[1], np.int32, len(numbers))

    def _by_grouping(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order, distinct, runs = group(numbers)
        real = self._is_real(distinct)
        inverse = np.empty(len(numbers), np.int32)
        inverse[order] = np.repeat(np.cumsum(real, dtype=np.int32) * real, np.diff(runs, append=len(numbers)))
        return distinct[real], inverse

    def _is_real(self, distinct: np.ndarray) -> np.ndarray:
        """Returns which of the sorted numbers stand for a table row, and not for a missing ID."""
        real = np.ones(len(distinct), bool)
        first = np.searchsorted(distinct, self._starts[self._starts <= distinct.max(initial=-1)])
        real[first[distinct[first] == self._starts[: len(first)]]] = False
        return real
