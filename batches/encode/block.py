"""Encoded rows, which can be joined, reordered and padded without touching Arrow again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.ids import MISSING
from jagline.batches.keys import compiled

# What a padding row holds in each column. Any other column holds 0.
_PADDING = {"one_hot": MISSING, "row_ids": -1, "labels": np.nan}
# From this many entries a row, copying whole rows is faster than copying entry by entry.
_LONG_ROW = 64


@dataclass
class Ragged:
    """Lists of varying length. Row `i` has the entries `offsets[i]:offsets[i + 1]` of every array."""

    offsets: np.ndarray
    arrays: dict[str, np.ndarray]

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        if offsets[-1] < _LONG_ROW * max(len(rows), 1):
            return Ragged(offsets, _take(self.arrays, ranges(starts, lengths)))
        arrays = {name: _copy_runs(array, self.offsets, rows, int(offsets[-1])) for name, array in self.arrays.items()}
        return Ragged(offsets, arrays)

    def with_empty_rows(self, count: int) -> "Ragged":
        return Ragged(np.pad(self.offsets, (0, count), "edge"), self.arrays)


@dataclass
class Block:
    """Some encoded rows.

    Attributes:
        columns: Arrays with one entry for each row: `one_hot`, `dense`, `row_ids` and, where they were asked for,
            `labels`, `weights` and `groups`.
        multi_hot: For each multi-hot field, its `ids` and perhaps `weights`. A missing ID keeps its position, as
            `MISSING`.
        sequences: For each sequence, its `ids`, `numbers` and `time_buckets`, with the newest event first.
        counts: By column, what the encoder counted in these rows. A block that is derived from this one has none.
    """

    columns: dict[str, np.ndarray]
    multi_hot: list[Ragged]
    sequences: list[Ragged]
    counts: dict[str, IdCounts] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns["dense"])

    @property
    def nbytes(self) -> int:
        lists = [*self.multi_hot, *self.sequences]
        arrays = [*self.columns.values(), *(array for part in lists for array in (part.offsets, *part.arrays.values()))]
        return sum(array.nbytes for array in arrays)

    def take(self, rows: np.ndarray) -> "Block":
        multi_hot = [part.take(rows) for part in self.multi_hot]
        sequences = [part.take(rows) for part in self.sequences]
        return Block(_take(self.columns, rows), multi_hot, sequences)

    def padded(self, rows: int) -> "Block":
        """Returns this block, filled up to `rows` with rows that have no ID, no label and a weight of 0."""
        extra = rows - len(self)
        if not extra:
            return self
        columns = {
            name: np.concatenate([array, np.full((extra, *array.shape[1:]), _PADDING.get(name, 0), array.dtype)])
            for name, array in self.columns.items()
        }
        multi_hot = [part.with_empty_rows(extra) for part in self.multi_hot]
        sequences = [part.with_empty_rows(extra) for part in self.sequences]
        return Block(columns, multi_hot, sequences)

    def count_ids(self) -> int:
        """Returns how many IDs these rows look up."""
        arrays = [self.columns["one_hot"], *(part.arrays["ids"] for part in (*self.multi_hot, *self.sequences))]
        if compiled.active():
            from jagline.batches.encode import kernels

            return sum(kernels.count_other_than(ids.ravel(), ids.dtype.type(MISSING)) for ids in arrays)
        return sum(int(np.count_nonzero(ids != MISSING)) for ids in arrays)


def concatenate(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return Block(
        _joined([block.columns for block in blocks]),
        [_joined_ragged(parts) for parts in zip(*(block.multi_hot for block in blocks), strict=True)],
        [_joined_ragged(parts) for parts in zip(*(block.sequences for block in blocks), strict=True)],
    )


def _take(arrays: dict[str, np.ndarray], index: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array.take(index, axis=0) for name, array in arrays.items()}


def _copy_runs(array: np.ndarray, offsets: np.ndarray, rows: np.ndarray, entries: int) -> np.ndarray:
    """Returns the entries of these rows, end to end.

    The array is viewed as one Arrow binary value for each row, so that Arrow moves a row's entries in a single copy.
    """
    shape = (entries, *array.shape[1:])
    if not array.size:
        return np.empty(shape, array.dtype)
    entry_bytes = array.nbytes // len(array)
    buffers = [None, pa.py_buffer(offsets * entry_bytes), pa.py_buffer(np.ascontiguousarray(array))]
    taken = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).take(rows)
    return np.ndarray(shape, array.dtype, taken.buffers()[2])


def _joined(groups: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def _joined_ragged(parts: Sequence[Ragged]) -> Ragged:
    return Ragged(
        offsets_of(np.concatenate([part.lengths for part in parts])), _joined([part.arrays for part in parts])
    )
