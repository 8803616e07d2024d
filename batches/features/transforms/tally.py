"""Sums by key and by fold, in bounded memory.

A cell is a key's hash with the fold in its lowest bits. Cells are stored in ascending order beside their sums, of
which the first is the number of rows. Only cells that have rows exist, so there are never more cells than rows.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jagline.batches.keys.grouping import run_starts
from jagline.configs.common.versions import check_format

FORMAT = 1
_FOLD_BITS = np.uint64(63)
FOLDS = np.uint64(10)
INHERITED = np.uint64(63)  # the fold of all that earlier runs counted
_BUFFERED_CELLS = 1 << 16


def cells_of(keys: np.ndarray, folds: np.ndarray | np.uint64) -> np.ndarray:
    return np.asarray(keys & ~_FOLD_BITS | folds)


def cells_within(budget: int, sums: int) -> int:
    return max(budget // (8 + 4 * sums), 1)


class TallyBuilder:
    """Past `capacity` cells it forgets the rarest keys. Labels have no say in that, so rates stay unbiased."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity = capacity
        self._cells = [np.zeros(0, np.uint64)]
        self._sums = [np.zeros((0, width))]

    def add(self, cells: np.ndarray, sums: np.ndarray) -> None:
        self._cells.append(cells)
        self._sums.append(sums)
        if sum(map(len, self._cells[1:])) >= max(_BUFFERED_CELLS, len(self._cells[0]) // 2):
            self._merge()

    def result(self) -> dict[str, np.ndarray]:
        self._merge()
        return {"format": np.array([FORMAT]), "cells": self._cells[0], "sums": self._sums[0].astype(np.float32)}

    def _merge(self) -> None:
        cells = np.concatenate(self._cells)
        sums = np.concatenate(self._sums)
        order = np.argsort(cells, kind="stable")
        cells, sums = _summed(cells[order], sums[order])
        if len(cells) > self._capacity:
            starts = run_starts(cells & ~_FOLD_BITS)
            sizes = np.diff(starts, append=len(cells))
            by_rows = np.argsort(-np.add.reduceat(sums[:, 0], starts), kind="stable")
            kept = np.zeros(len(starts), bool)
            kept[by_rows] = sizes[by_rows].cumsum() <= self._capacity
            cells = cells[rows := np.repeat(kept, sizes)]
            sums = sums[rows]
        self._cells = [cells]
        self._sums = [sums]


class Tally:
    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        check_format(stored["format"][0], FORMAT, "A tally of counts or label rates")
        self.cells = stored["cells"]
        self.sums = stored["sums"]

    @cached_property
    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each key's cell of fold 0, and its sums over all folds."""
        return _summed(self.cells & ~_FOLD_BITS, self.sums.astype(np.float64))

    def of_keys(self, keys: np.ndarray) -> np.ndarray:
        return _found(*self.totals, keys & ~_FOLD_BITS)

    def of_fold(self, keys: np.ndarray, folds: np.ndarray | np.uint64) -> np.ndarray:
        return _found(self.cells, self.sums, cells_of(keys, folds))


def _summed(cells: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(cells):
        return cells, sums
    starts = run_starts(cells)
    return cells[starts], np.add.reduceat(sums, starts)


def _found(cells: np.ndarray, sums: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if not len(cells):
        return np.zeros((len(wanted), sums.shape[1]))
    places = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return np.asarray(sums[places].astype(np.float64) * (cells[places] == wanted)[:, None])
