"""Picks rows from several blocks at once, for the shuffle."""

from collections.abc import Sequence

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Block, Ragged, concatenate
from jagline.batches.keys import compiled

BLOCK_SHIFT = 32
_ROW_MASK = (1 << BLOCK_SHIFT) - 1


class RowPool:
    """The rows of several blocks, from which any can be taken by address.

    A row's address is its block's number, shifted left by `BLOCK_SHIFT`, plus its index in that block. The Numba
    kernels
    read rows where they lie. Without them, the blocks are joined first, which costs a copy of every row.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._joined = None if compiled.active() else concatenate(blocks)
        self._starts = offsets_of(np.array([len(block) for block in blocks]))
        if self._joined is None:
            self._columns = _block_arrays([block.columns for block in blocks])
            lists = zip(*([*block.multi_hot, *block.sequences] for block in blocks), strict=True)
            self._lists = [
                (_BlockArrays([part.offsets for part in parts]), _block_arrays([part.arrays for part in parts]))
                for parts in lists
            ]
            self._multi_hot_count = len(blocks[0].multi_hot)

    def take(self, addresses: np.ndarray) -> Block:
        if self._joined is not None:
            return self._joined.take(self._positions(addresses))
        from jagline.batches.encode import kernels

        blocks = addresses >> BLOCK_SHIFT
        rows = addresses & _ROW_MASK
        columns = {
            name: column.take_rows(blocks, rows)
            if column.objects is None
            else column.objects[self._positions(addresses)]
            for name, column in self._columns.items()
        }
        lists = []
        for block_offsets, arrays in self._lists:
            starts = np.empty(len(rows), np.int64)
            offsets = np.empty(len(rows) + 1, np.int64)
            kernels.find_runs(block_offsets.pointers, blocks, rows, starts, offsets)
            entries = {name: array.take_runs(blocks, starts, offsets) for name, array in arrays.items()}
            lists.append(Ragged(offsets, entries))
        return Block(columns, lists[: self._multi_hot_count], lists[self._multi_hot_count :])

    def _positions(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the rows' indices in the blocks joined end to end."""
        return np.asarray(self._starts[addresses >> BLOCK_SHIFT] + (addresses & _ROW_MASK))


class _BlockArrays:
    """The same array of each block. The kernels read them by pointers, which stay valid while this object lives."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._dtype = np.result_type(*{array.dtype for array in arrays})
        self._shape = arrays[0].shape[1:]
        if any(array.shape[1:] != self._shape for array in arrays):
            raise ValueError("A feature's encoded rows differ in shape from one block to the next.")
        self._arrays = [np.ascontiguousarray(array, self._dtype) for array in arrays]
        self._row_bytes = self._dtype.itemsize * int(np.prod(self._shape))
        self.pointers = np.array([array.ctypes.data for array in self._arrays], np.uint64)
        # Python objects cannot be copied as bytes, since their references must be counted.
        self.objects = np.concatenate(arrays) if self._dtype.hasobject else None

    def take_rows(self, blocks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        from jagline.batches.encode import kernels

        out = np.empty((len(rows), *self._shape), self._dtype)
        kernels.copy_rows(self.pointers, self._row_bytes, blocks, rows, out.reshape(-1).view(np.uint8))
        return out

    def take_runs(self, blocks: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        from jagline.batches.encode import kernels

        out = np.empty((offsets[-1], *self._shape), self._dtype)
        kernels.copy_runs(self.pointers, self._row_bytes, blocks, starts, offsets, out.reshape(-1).view(np.uint8))
        return out


def _block_arrays(groups: Sequence[dict[str, np.ndarray]]) -> dict[str, _BlockArrays]:
    return {name: _BlockArrays([group[name] for group in groups]) for name in groups[0]}
