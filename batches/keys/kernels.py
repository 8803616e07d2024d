"""Numba kernels for hash tables and distinct IDs. Import this module only if `compiled.active()`.

No kernel checks bounds. Indices are cast to uint64 so that Numba leaves out its check for negative indices. Tables are
a power of two long, so `& index_mask` wraps an index around.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from jagline.batches.keys import hashing

Array = np.ndarray
AHEAD = 16  # A loop prefetches the memory that it will need this many keys later.
_FIRST_MULTIPLIER = np.uint64(hashing.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = np.uint64(hashing.SECOND_MULTIPLIER)
_CELLS_PER_BUCKET = 8  # This matches the bucket size of `IdMap`.


def kernel(function: Callable[..., Any]) -> Any:
    """Makes a kernel, which is compiled at its first call and runs without the GIL."""
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    # Numba can write its cache neither to the package's folder nor to the user's cache folder.
    except RuntimeError:
        return numba.njit(nogil=True, error_model="numpy")(function)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks the processor to load the cache line at `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        call = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants ask for a read (0), into every cache level (3), of data rather than instructions (1).
        builder.call(call, [builder.inttoptr(arguments[0], cgutils.voidptr_t), int32(0), int32(3), int32(1)])

    return types.void(types.uint64), generate


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@kernel
def mix(key: Any) -> Any:
    """Computes `hashing.mix` for one key."""
    key = (key ^ (key >> uint64(30))) * _FIRST_MULTIPLIER
    key = (key ^ (key >> uint64(27))) * _SECOND_MULTIPLIER
    return key ^ (key >> uint64(31))


@kernel
def index_keys(keys: Array, slots: Array) -> None:
    """Fills an open-addressing table with each key's position, counted from 1.

    `slots` must be all zero, and a power of two long.
    """
    index_mask = uint64(len(slots) - 1)
    for position in range(len(keys)):
        slot = mix(keys[position]) & index_mask
        while slots[slot]:
            slot = (slot + uint64(1)) & index_mask
        slots[slot] = position + 1


@kernel
def find_keys(wanted: Array, keys: Array, slots: Array, out: Array) -> None:
    """Looks keys up in a table that `index_keys` has filled. `keys` must not be empty.

    `out` gets each wanted key's position in `keys`, counted from 1, or 0 if it is absent.
    """
    index_mask = uint64(len(slots) - 1)
    count = len(wanted)
    probed_slots = np.empty(1024, np.uint64)
    collided = np.empty(1024, np.uint64)
    for start in range(0, count, len(probed_slots)):
        # Loops without a branch on the data let the processor wait for many cache misses at once.
        block = wanted[start : start + len(probed_slots)]
        positions = out[start : start + len(probed_slots)]
        for i in range(len(block)):
            probed_slots[i] = mix(block[i]) & index_mask
        for i in range(len(block)):
            positions[i] = slots[probed_slots[i]]
        # A key whose slot holds another key goes on to the next slot, until it finds itself or an empty slot.
        pending = uint64(0)
        for i in range(len(block)):
            collided[pending] = i
            pending += uint64((positions[i] != 0) & (keys[uint64(max(positions[i], 1) - 1)] != block[i]))
        while pending:
            still_pending = uint64(0)
            for turn in range(pending):
                index = collided[turn]
                probed_slots[index] = (probed_slots[index] + uint64(1)) & index_mask
                position = positions[index] = slots[probed_slots[index]]
                collided[still_pending] = index
                still_pending += uint64((position != 0) & (keys[uint64(max(position, 1) - 1)] != block[index]))
            pending = still_pending


@kernel
def factorize(keys: Array, slots: Array, distinct: Array, inverse: Array) -> int:
    """Writes the distinct keys in order of first appearance, and the inverse indices. Returns how many are distinct.

    `slots` must be all zero, and a power of two long.
    """
    index_mask = uint64(len(slots) - 1)
    count = 0
    for i in range(len(keys)):
        key = keys[i]
        slot = mix(key) & index_mask
        while slots[slot] and distinct[uint64(slots[slot] - 1)] != key:
            slot = (slot + uint64(1)) & index_mask
        if not slots[slot]:
            distinct[count] = key
            count += 1
            slots[slot] = count
        inverse[i] = slots[slot] - 1
    return count


@kernel
def add_rows(rows: Array, inverse: Array, sums: Array) -> None:
    """Adds each row to `sums[inverse[row]]`, in order."""
    for i in range(len(inverse)):
        prefetch(sums.ctypes.data + uint64(inverse[min(i + AHEAD, len(inverse) - 1)] * sums.strides[0]))
        target = uint64(inverse[i])
        for column in range(sums.shape[1]):
            sums[target, column] += rows[i, column]


@kernel
def count_keys(keys: Array, counts: Array, cells: Array) -> int:
    """Adds counts to an open-addressing table of (key, count) pairs, and returns how many keys are new.

    The table must have room for all the keys.
    """
    index_mask = uint64(len(cells) - 1)
    new = 0
    for i in range(len(keys)):
        prefetch(cells.ctypes.data + uint64(16) * (mix(keys[min(i + AHEAD, len(keys) - 1)]) & index_mask))
        cell = mix(keys[i]) & index_mask
        while (cells[cell, 1] != 0) & (cells[cell, 0] != keys[i]):
            cell = (cell + uint64(1)) & index_mask
        new += cells[cell, 1] == 0
        cells[cell, 0] = keys[i]
        cells[cell, 1] += counts[i]
    return new


@kernel
def counted_keys(cells: Array, keys: Array, counts: Array) -> None:
    """Lists the keys and counts in a table that `count_keys` has filled.

    The outputs need room for one more entry, because empty cells are written too and then overwritten. That avoids a
    branch.
    """
    length = uint64(0)
    for cell in range(len(cells)):
        keys[length] = cells[cell, 0]
        counts[length] = cells[cell, 1]
        length += uint64(cells[cell, 1] != 0)


@kernel
def merge_tallies(
    keys: Array, counts: Array, other_keys: Array, other_counts: Array, merged: Array, sums: Array
) -> Any:
    """Adds up two tallies of sorted distinct keys, and returns the length of the result."""
    left = right = length = uint64(0)
    while left < uint64(len(keys)) and right < uint64(len(other_keys)):
        from_left = keys[left] <= other_keys[right]
        from_right = other_keys[right] <= keys[left]
        merged[length] = min(keys[left], other_keys[right])
        sums[length] = counts[left] * from_left + other_counts[right] * from_right
        left = left + uint64(from_left)
        right = right + uint64(from_right)
        length = length + uint64(1)
    for rest, rest_counts in ((keys[left:], counts[left:]), (other_keys[right:], other_counts[right:])):
        for i in range(len(rest)):
            merged[length] = rest[i]
            sums[length] = rest_counts[i]
            length += uint64(1)
    return np.int64(length)


@kernel
def mark(ids: Array, firsts: Array, words: Array) -> None:
    """Sets the bit `firsts[column] + id` of a bitmap, for each ID of a matrix."""
    index_mask = uint64(len(words) - 1)
    for row in range(len(ids)):
        for column in range(len(firsts)):
            bit = uint64(firsts[column] + ids[row, column])
            words[min(bit >> uint64(6), index_mask)] |= uint64(1) << (bit & uint64(63))


@kernel
def rank(words: Array, starts: Array, ranks: Array, marked: Array, counts: Array) -> None:
    """Prepares the bitmap of `mark` for `read_ranks`, and lists the distinct IDs of each table.

    The bits of table t begin at `starts[t]`. The first of them stands for a missing ID, and is cleared. `ranks` gets
    the number of set bits before each word, `marked` the IDs of one table after another, and `counts` the number of IDs
    in each table.
    """
    for start in starts:
        words[start >> 6] &= ~(uint64(1) << uint64(start & 63))
    count = uint64(0)
    for word in range(len(words)):
        ranks[word] = count
        count += _count_ones(words[word])
    count = uint64(0)
    for table in range(len(counts)):
        start = starts[table]
        stop = starts[table + 1]
        before = count
        for word in range(start >> 6, (stop >> 6) + 1):
            bits = words[word]
            while bits:
                bit = 64 * word + np.int64(_trailing_zeros(bits))
                marked[count] = bit - start - 1
                count += uint64((bit > start) & (bit < stop))
                bits &= bits - uint64(1)
        counts[table] = count - before


@kernel
def read_ranks(ids: Array, firsts: Array, words: Array, ranks: Array, out: Array) -> None:
    """Writes each ID's position among the set bits, counted from 1. Call `rank` first.

    A missing ID gets 0, since its bit is clear.
    """
    index_mask = uint64(len(words) - 1)
    for row in range(len(ids)):
        for column in range(len(firsts)):
            bit = uint64(firsts[column] + ids[row, column])
            word = min(bit >> uint64(6), index_mask)
            # The shift drops the bits above the ID's bit, which becomes the top bit.
            below = words[word] << (~bit & uint64(63))
            out[row, column] = (ranks[word] + _count_ones(below)) * (below >> uint64(63))


@kernel
def locate_in_buckets(wanted: Array, homes: Array, keys: Array, used: Array, passed: Array, cells: Array) -> None:
    """Writes the cell of an `IdMap` that holds each wanted key, or -1. It is the compiled form of `IdMap._locate`."""
    index_mask = len(passed) - 1
    for i in range(len(wanted)):
        ahead = uint64(homes[min(i + AHEAD, len(wanted) - 1)])
        prefetch(keys.ctypes.data + uint64(8 * _CELLS_PER_BUCKET) * ahead)
        # NumPy does not align arrays to cache lines, so a bucket's last byte may be in the next line.
        prefetch(keys.ctypes.data + uint64(8 * _CELLS_PER_BUCKET) * ahead + uint64(8 * _CELLS_PER_BUCKET - 1))
        prefetch(used.ctypes.data + uint64(_CELLS_PER_BUCKET) * ahead)
        prefetch(passed.ctypes.data + uint64(passed.itemsize) * ahead)
        bucket = homes[i]
        matching_cell = -1
        for _ in range(len(passed)):
            for cell in range(bucket * _CELLS_PER_BUCKET, (bucket + 1) * _CELLS_PER_BUCKET):
                matching_cell = cell if (keys[uint64(cell)] == wanted[i]) & used[uint64(cell)] else matching_cell
            if matching_cell >= 0 or not passed[bucket]:
                break
            bucket = (bucket + 1) & index_mask
        cells[i] = matching_cell


@kernel
def claim_cells(homes: Array, used: Array, passed: Array, cells: Array) -> None:
    """Takes a free cell of an `IdMap` for each key, in its home bucket or the first one after it with room."""
    for i in range(len(homes)):
        cell = homes[i] * _CELLS_PER_BUCKET
        while used[cell]:
            cell += 1
            if cell % _CELLS_PER_BUCKET == 0:
                passed[cell // _CELLS_PER_BUCKET - 1] += 1
                cell &= len(used) - 1
        used[cell] = True
        cells[i] = cell
