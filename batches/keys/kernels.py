"""Numba kernels for hash tables and distinct IDs. Import this only where `compiled.active()`.

Nothing here checks bounds, and unsigned indices spare Numba its test for negative ones.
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
AHEAD = 16  # how many keys ahead a probe asks for its cache line
_FIRST = np.uint64(hashing.FIRST_MULTIPLIER)
_SECOND = np.uint64(hashing.SECOND_MULTIPLIER)
_CELLS = 8  # of an `IdMap` bucket


def kernel(function: Callable[..., Any]) -> Any:
    """Compiled at its first call, and run without the GIL."""
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache folder can be written
        return numba.njit(nogil=True, error_model="numpy")(function)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # To read, into every level of the data cache.
        builder.call(call, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(types.uint64), generate


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@intrinsic
def _lowest_one(_: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@kernel
def mix(key: Any) -> Any:
    """`hashing.mix` of one key."""
    key = (key ^ (key >> uint64(30))) * _FIRST
    key = (key ^ (key >> uint64(27))) * _SECOND
    return key ^ (key >> uint64(31))


@kernel
def index_keys(keys: Array, slots: Array) -> None:
    """Fills an open-addressing table with each key's position from 1. `slots` is zero, and a power of two long."""
    last = uint64(len(slots) - 1)
    for position in range(len(keys)):
        slot = mix(keys[position]) & last
        while slots[slot]:
            slot = (slot + uint64(1)) & last
        slots[slot] = position + 1


@kernel
def find_keys(wanted: Array, keys: Array, slots: Array, out: Array) -> None:
    """Each wanted key's position from 1 in the table of `index_keys`, or 0. `keys` must not be empty."""
    last = uint64(len(slots) - 1)
    count = len(wanted)
    homes = np.empty(1024, np.uint64)
    unsettled = np.empty(1024, np.uint64)
    for start in range(0, count, len(homes)):
        # Loops without a branch on the data let the processor wait for many cache misses at once.
        block = wanted[start : start + len(homes)]
        found = out[start : start + len(homes)]
        for at in range(len(block)):
            homes[at] = mix(block[at]) & last
        for at in range(len(block)):
            found[at] = slots[homes[at]]
        pending = uint64(0)
        for at in range(len(block)):
            unsettled[pending] = at
            pending += uint64((found[at] != 0) & (keys[uint64(max(found[at], 1) - 1)] != block[at]))
        while pending:
            left = uint64(0)
            for turn in range(pending):
                index = unsettled[turn]
                homes[index] = (homes[index] + uint64(1)) & last
                position = found[index] = slots[homes[index]]
                unsettled[left] = index
                left += uint64((position != 0) & (keys[uint64(max(position, 1) - 1)] != block[index]))
            pending = left


@kernel
def factorize(keys: Array, slots: Array, distinct: Array, inverse: Array) -> int:
    """Writes the distinct keys as they first appear, and returns their number. `slots` is as for `index_keys`."""
    last = uint64(len(slots) - 1)
    count = 0
    for at in range(len(keys)):
        key = keys[at]
        slot = mix(key) & last
        while slots[slot] and distinct[uint64(slots[slot] - 1)] != key:
            slot = (slot + uint64(1)) & last
        if not slots[slot]:
            distinct[count] = key
            count += 1
            slots[slot] = count
        inverse[at] = slots[slot] - 1
    return count


@kernel
def add_rows(rows: Array, inverse: Array, sums: Array) -> None:
    """Adds each row to `sums[inverse[row]]`, in order."""
    for at in range(len(inverse)):
        prefetch(sums.ctypes.data + uint64(inverse[min(at + AHEAD, len(inverse) - 1)] * sums.strides[0]))
        target = uint64(inverse[at])
        for column in range(sums.shape[1]):
            sums[target, column] += rows[at, column]


@kernel
def count_keys(keys: Array, counts: Array, cells: Array) -> int:
    """Adds to an open-addressing table of (key, count) that has room for all, and returns how many keys are new."""
    last = uint64(len(cells) - 1)
    new = 0
    for at in range(len(keys)):
        prefetch(cells.ctypes.data + uint64(16) * (mix(keys[min(at + AHEAD, len(keys) - 1)]) & last))
        cell = mix(keys[at]) & last
        while (cells[cell, 1] != 0) & (cells[cell, 0] != keys[at]):
            cell = (cell + uint64(1)) & last
        new += cells[cell, 1] == 0
        cells[cell, 0], cells[cell, 1] = keys[at], cells[cell, 1] + counts[at]
    return new


@kernel
def counted_keys(cells: Array, keys: Array, counts: Array) -> None:
    """Lists the table of `count_keys`. The outputs have room for one more, which spares a branch on each cell."""
    length = uint64(0)
    for cell in range(len(cells)):
        keys[length] = cells[cell, 0]
        counts[length] = cells[cell, 1]
        length += uint64(cells[cell, 1] != 0)


@kernel
def merge_tallies(keys: Array, counts: Array, others: Array, more: Array, merged: Array, sums: Array) -> Any:
    """Adds up two tallies of sorted distinct keys, and returns the length of the result."""
    left = right = length = uint64(0)
    while left < uint64(len(keys)) and right < uint64(len(others)):
        from_left = keys[left] <= others[right]
        from_right = others[right] <= keys[left]
        merged[length] = min(keys[left], others[right])
        sums[length] = counts[left] * from_left + more[right] * from_right
        left = left + uint64(from_left)
        right = right + uint64(from_right)
        length = length + uint64(1)
    for rest, rest_counts in ((keys[left:], counts[left:]), (others[right:], more[right:])):
        for at in range(len(rest)):
            merged[length] = rest[at]
            sums[length] = rest_counts[at]
            length += uint64(1)
    return np.int64(length)


@kernel
def mark(ids: Array, firsts: Array, words: Array) -> None:
    """Sets the bit `firsts[column] + id` of a bitmap, for each ID of a matrix."""
    last = uint64(len(words) - 1)
    for row in range(len(ids)):
        for column in range(len(firsts)):
            bit = uint64(firsts[column] + ids[row, column])
            words[min(bit >> uint64(6), last)] |= uint64(1) << (bit & uint64(63))


@kernel
def rank(words: Array, starts: Array, ranks: Array, marked: Array, counts: Array) -> None:
    """Writes for each word how many bits are set before it, and lists the set bits of table after table.

    A table's bits begin at its start. That first one stands for a missing ID, and is cleared.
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
                bit = 64 * word + np.int64(_lowest_one(bits))
                marked[count] = bit - start - 1
                count += uint64((bit > start) & (bit < stop))
                bits &= bits - uint64(1)
        counts[table] = count - before


@kernel
def read_ranks(ids: Array, firsts: Array, words: Array, ranks: Array, out: Array) -> None:
    """Each ID's position from 1 among the set bits, after `rank`. A missing ID gets 0, since its bit is clear."""
    last = uint64(len(words) - 1)
    for row in range(len(ids)):
        for column in range(len(firsts)):
            bit = uint64(firsts[column] + ids[row, column])
            word = min(bit >> uint64(6), last)
            below = words[word] << (~bit & uint64(63))
            out[row, column] = (ranks[word] + _count_ones(below)) * (below >> uint64(63))


@kernel
def locate_in_buckets(wanted: Array, homes: Array, keys: Array, used: Array, passed: Array, cells: Array) -> None:
    """`IdMap._locate`."""
    last = len(passed) - 1
    for at in range(len(wanted)):
        ahead = uint64(homes[min(at + AHEAD, len(wanted) - 1)])
        prefetch(keys.ctypes.data + uint64(8 * _CELLS) * ahead)
        prefetch(
            keys.ctypes.data + uint64(8 * _CELLS) * ahead + uint64(8 * _CELLS - 1)
        )  # NumPy does not align to lines
        prefetch(used.ctypes.data + uint64(_CELLS) * ahead)
        prefetch(passed.ctypes.data + uint64(passed.itemsize) * ahead)
        bucket = homes[at]
        found = -1
        for _ in range(len(passed)):
            for cell in range(bucket * _CELLS, (bucket + 1) * _CELLS):
                found = cell if (keys[uint64(cell)] == wanted[at]) & used[uint64(cell)] else found
            if found >= 0 or not passed[bucket]:
                break
            bucket = (bucket + 1) & last
        cells[at] = found


@kernel
def claim_cells(homes: Array, used: Array, passed: Array, cells: Array) -> None:
    """Takes a free cell of an `IdMap` for each key, in its home bucket or the first one after it with room."""
    for at in range(len(homes)):
        cell = homes[at] * _CELLS
        while used[cell]:
            cell += 1
            if cell % _CELLS == 0:
                passed[cell // _CELLS - 1] += 1
                cell &= len(used) - 1
        used[cell] = True
        cells[at] = cell
