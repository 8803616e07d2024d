"""Keeps sums by key and by fold, in bounded memory.

A cell is a key's hash, with its lowest six bits replaced by the fold. Cells are stored in ascending order beside their
sums, and the first sum is always the number of rows. A cell exists only if some row falls into it, so there are never
more cells than rows.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jagline.batches.keys.grouping import run_starts
from jagline.configs.common.versions import check_format

FORMAT = 1
_FOLD_MASK = np.uint64(63)
FOLDS = np.uint64(10)
# In a warm start, all that earlier runs counted goes into this fold, to which no training row belongs.
INHERITED = np.uint64(63)
_BUFFERED_CELLS = 1 << 16


def cells_of(keys: np.ndarray, folds: np.ndarray | np.uint64) -> np.ndarray:
    return np.asarray(keys & ~_FOLD_MASK | folds)


def cells_within(budget: int, width: int) -> int:
    """Returns how many cells fit into `budget` bytes, if each has a uint64 key and `width` float32 sums."""
    return max(budget // (8 + 4 * width), 1)


class TallyBuilder:
    """Adds up `width` sums for each cell.

    With more than `capacity` cells, it forgets the keys that have the fewest rows. The labels play no part in that
    choice, so the rates of the remaining keys stay unbiased.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity = capacity
        # The first entry of each list is the merged tally. Later entries wait for the next merge.
        self._cells = [np.zeros(0, np.uint64)]
        self._sums = [np.zeros((0, width))]

    def add(self, cells: np.ndarray, sums: np.ndarray) -> None:
        self._cells.append(cells)
        self._sums.append(sums)
        waiting_cells = sum(map(len, self._cells[1:]))
        if waiting_cells >= max(_BUFFERED_CELLS, len(self._cells[0]) // 2):
            self._merge()

    def result(self) -> dict[str, np.ndarray]:
        self._merge()
        return {"format": np.array([FORMAT]), "cells": self._cells[0], "sums": self._sums[0].astype(np.float32)}

    def _merge(self) -> None:
        cells = np.concatenate(self._cells)
        sums = np.concatenate(self._sums)
        order = np.argsort(cells, kind="stable")
        cells, sums = _sum_equal_cells(cells[order], sums[order])
        if len(cells) > self._capacity:
            key_starts = run_starts(cells & ~_FOLD_MASK)
            cells_per_key = np.diff(key_starts, append=len(cells))
            most_rows_first = np.argsort(-np.add.reduceat(sums[:, 0], key_starts), kind="stable")
            kept_keys = np.zeros(len(key_starts), bool)
            kept_keys[most_rows_first] = cells_per_key[most_rows_first].cumsum() <= self._capacity
            kept_cells = np.repeat(kept_keys, cells_per_key)
            cells = cells[kept_cells]
            sums = sums[kept_cells]
        self._cells = [cells]
        self._sums = [sums]


class Tally:
    """Looks keys up in the result of a `TallyBuilder`."""

    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        check_format(stored["format"][0], FORMAT, "A tally of counts or label rates")
        self.cells = stored["cells"]
        self.sums = stored["sums"]

    @cached_property
    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct keys, with their fold bits cleared, and each key's sums over all folds."""
        return _sum_equal_cells(self.cells & ~_FOLD_MASK, self.sums.astype(np.float64))

    @cached_property
    def has_inherited(self) -> bool:
        """Whether an earlier run counted some of the rows."""
        return bool((self.cells & _FOLD_MASK == INHERITED).any())

    def of_keys(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's sums over all folds."""
        return _look_up(*self.totals, keys & ~_FOLD_MASK)

    def of_fold(self, keys: np.ndarray, folds: np.ndarray | np.uint64) -> np.ndarray:
        """Returns each key's sums within the given fold."""
        return _look_up(self.cells, self.sums, cells_of(keys, folds))


def _sum_equal_cells(cells: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges equal cells, which must be adjacent, by adding their sums."""
    if not len(cells):
        return cells, sums
    starts = run_starts(cells)
    return cells[starts], np.add.reduceat(sums, starts)


def _look_up(cells: np.ndarray, sums: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the sums of each wanted cell, or zeros where the tally lacks it."""
    if not len(cells):
        return np.zeros((len(wanted), sums.shape[1]))
    positions = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return np.asarray(sums[positions].astype(np.float64) * (cells[positions] == wanted)[:, None])
