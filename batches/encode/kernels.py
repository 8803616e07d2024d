"""Numba kernels that give the same results as the encoders' NumPy code. Import this only if `compiled.active()`."""

from typing import Any

import numpy as np
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from jagline.batches.keys.hashing import GOLDEN
from jagline.batches.keys.kernels import AHEAD, Array, kernel, mix, prefetch

_ALL = np.uint64(2**64 - 1)
_EVERY_BYTE = 0x0101010101010101
# These test eight characters at once. XOR with "0" turns a digit into 0 to 9, and adding 0x76 then sets the high bit of
# any byte that is larger.
_ZEROS = np.uint64(0x30 * _EVERY_BYTE)
_PAST_NINES = np.uint64(0x76 * _EVERY_BYTE)
_HIGH_BITS = np.uint64(0x80 * _EVERY_BYTE)
_MINUS = ord("-")
_ZERO = ord("0")
_TILE_ROWS = 128  # A matrix is transposed this many rows at a time, so that its strided side stays in the L1 cache.
_CACHE_LINE = 64
_SEARCHED_VALUES = 512  # This many values go down the search tree together, one level at a time.


@intrinsic
def _load(_: Any, address: Any, like: Any) -> Any:
    """Reads the value at any address, aligned or not, as the element type of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_data_type(like.dtype).as_pointer()), align=1)

    return like.dtype(types.uint64, like), generate


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copies `size` bytes from the address `source` to the address `target`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, into, out_of, arguments[2], 1)

    return types.void(types.uint64, types.uint64, types.uint64), generate


@kernel
def _low_bytes(count: int) -> Any:
    """Returns the mask of a word's lowest `count` bytes."""
    return _ALL if count >= 8 else (uint64(1) << uint64(8 * count)) - uint64(1)


@kernel
def _integer(data: Array, start: int, length: int) -> tuple[bool, Any]:
    """Returns whether the text is exactly how a 64-bit integer prints, and if so that integer's bits."""
    negative = data[start] == _MINUS
    first = start + negative
    digit_count = length - negative
    value = uint64(0)
    if digit_count < 1 or digit_count > 20 or (data[first] == _ZERO and length > 1):
        return False, value
    for index in range(first, first + digit_count):
        digit = uint64(data[index]) - uint64(_ZERO)
        if digit > uint64(9) or value > (_ALL - digit) // uint64(10):
            return False, value
        value = value * uint64(10) + digit
    if negative:
        return value <= uint64(1) << uint64(63), uint64(0) - value
    return True, value


@kernel
def text_keys(offsets: Array, data: Array, keys: Array, integral: Array) -> Any:
    """Does the work of `keys._hash_bytes` and `keys._overwrite_integers`, and returns the number of empty texts.

    It needs a little-endian machine. It reads whole words, so `data` must go on for eight bytes after the last text.
    """
    empty = np.int64(0)
    longest = np.int64(0)
    data_address = data.ctypes.data
    for index in range(len(keys)):
        keys[index] = _load(data_address + uint64(offsets[index]), keys)
    # This loop is separate from the scattered reads above, so that the compiler can vectorise it.
    for index in range(len(keys)):
        length = np.int64(offsets[index + 1] - offsets[index])
        word = keys[index] & _low_bytes(length)
        digits = (word ^ _ZEROS) & _low_bytes(length)
        all_digits = ((digits + _PAST_NINES) | digits) & _HIGH_BITS == uint64(0)
        # This only marks the candidates, which the last loop checks.
        integral[index] = (length > 0) & (all_digits | (word & uint64(255) == uint64(_MINUS)))
        keys[index] = mix(word + GOLDEN)
        empty = empty + (length == 0)
        longest = np.maximum(longest, length)
    # A text of more than eight bytes adds its later words to the hash.
    for index in range(len(keys) if longest > 8 else 0):
        start = np.int64(offsets[index]) + 8
        stop = np.int64(offsets[index + 1])
        salt = GOLDEN
        while start < stop:
            salt += GOLDEN
            keys[index] += mix((_load(data_address + uint64(start), keys) & _low_bytes(stop - start)) + salt)
            start += 8
    for index in range(len(keys)):
        keys[index] = mix(keys[index] + uint64(offsets[index + 1] - offsets[index]))
    for row in np.flatnonzero(integral):
        integral[row], value = _integer(data, np.int64(offsets[row]), np.int64(offsets[row + 1] - offsets[row]))
        keys[row] = value if integral[row] else keys[row]
    return empty


@kernel
def bucketed(values: Array, edges: Array, out: Array) -> None:
    """Does the work of `numeric.bucketed`, with a search tree that is laid out as a heap and so needs no branches."""
    size = 1
    while size <= len(edges):
        size *= 2
    tree = np.full(size, np.inf)
    level = 1
    while level < size:
        for node in range(level):
            edge = (2 * node + 1) * (size // level // 2) - 1
            if edge < len(edges):
                tree[level + node] = edges[edge]
        level *= 2
    for start in range(0, len(values), _SEARCHED_VALUES):
        block = values[start : start + _SEARCHED_VALUES]
        nodes = out[start : start + _SEARCHED_VALUES]
        nodes[:] = 1
        level = 1
        while level < size:
            for index in range(len(block)):
                parent = np.uint32(nodes[index])
                nodes[index] = 2 * parent + (tree[parent] < block[index])
            level *= 2
        for index in range(len(block)):
            # A NaN has gone left at every level, to bucket 0. Subtracting one more makes it -1, which means missing.
            nodes[index] = nodes[index] - size - (block[index] != block[index])


@kernel
def standardised(values: Array, mean: float, deviation: float, limit: float, out: Array) -> None:
    """Does the work of `numeric.scaled` for one column. `value == value` is false only for NaN."""
    for index in range(len(values)):
        value = (np.float64(values[index]) - mean) / deviation
        out[index] = min(max(value, -limit), limit) if value == value else 0.0


@kernel
def columns_to_rows(pointers: Array, narrow: Array, like: Array, out: Array) -> None:
    """Copies the columns at `pointers` into the row-major matrix `out`.

    A column holds the element type of `out` if `narrow` says so, and otherwise that of `like`.
    """
    for start in range(0, len(out), _TILE_ROWS):
        rows = min(_TILE_ROWS, len(out) - start)
        for column in range(len(pointers)):
            size = uint64(out.itemsize if narrow[column] else like.itemsize)
            first = pointers[column] + uint64(start) * size
            # There are too many columns for the CPU's own prefetcher to follow.
            for line in range(0, _TILE_ROWS * np.int64(size), _CACHE_LINE):
                prefetch(first + uint64(_TILE_ROWS) * size + uint64(line))
            for row in range(rows):
                address = first + uint64(row) * size
                out[uint64(start + row), column] = _load(address, out) if narrow[column] else _load(address, like)


@kernel
def present_by_column(matrix: Array, columns: Array, values: Array, lengths: Array) -> Any:
    """Writes these columns' IDs end to end without the negative ones, and returns their number."""
    rows = len(matrix)
    # This becomes negative if any ID is. If none is, nothing has to be removed.
    signs = 0
    for start in range(0, rows, _TILE_ROWS):
        for position in range(len(columns)):
            column = uint64(columns[position])
            first = uint64(position * rows)
            for row in range(start, min(start + _TILE_ROWS, rows)):
                value = values[first + uint64(row)] = matrix[uint64(row), column]
                signs |= value
    if signs >= 0:
        lengths[:] = 1
        return len(lengths)
    count = uint64(0)
    for index in range(len(lengths)):
        value = values[index]
        values[count] = value
        lengths[index] = value >= 0
        count += uint64(lengths[index])
    return np.int64(count)


@kernel
def count_other_than(ids: Array, missing: Any) -> int:
    count = 0
    for index in range(len(ids)):
        count += ids[index] != missing
    return count


@kernel
def copy_rows(pointers: Array, row_bytes: int, blocks: Array, rows: Array, out: Array) -> None:
    """Copies row `rows[i]` of the array at `pointers[blocks[i]]` to row `i` of `out`, for each `i`."""
    size = uint64(row_bytes)
    count = len(rows)
    target = out.ctypes.data
    for index in range(count):
        later = uint64(min(index + (AHEAD if row_bytes > 8 else 4 * AHEAD), count - 1))
        ahead = pointers[uint64(blocks[later])] + uint64(rows[later]) * size
        source = pointers[uint64(blocks[index])] + uint64(rows[index]) * size
        prefetch(ahead)
        if row_bytes == 4:  # The compiler inlines a copy whose size it knows.
            _copy(target, source, uint64(4))
        elif row_bytes == 8:
            _copy(target, source, uint64(8))
        else:
            for line in range(_CACHE_LINE, min(row_bytes + _CACHE_LINE - 1, 4 * _CACHE_LINE), _CACHE_LINE):
                prefetch(ahead + uint64(min(line, row_bytes - 1)))
            _copy(target, source, size)
        target += size


@kernel
def find_runs(pointers: Array, blocks: Array, rows: Array, starts: Array, offsets: Array) -> None:
    """Finds the entries of some rows of a ragged field, whose offsets in each block are at `pointers`.

    It writes where each row's entries start in their block to `starts`, and their offsets once joined to `offsets`.
    """
    offsets[0] = 0
    for index in range(len(rows)):
        address = pointers[blocks[index]] + uint64(8 * rows[index])
        starts[index] = _load(address, starts)
        offsets[index + 1] = offsets[index] + _load(address + uint64(8), starts) - starts[index]


@kernel
def copy_runs(pointers: Array, entry_bytes: int, blocks: Array, starts: Array, offsets: Array, out: Array) -> None:
    """Copies the entries that `find_runs` found into `out`, end to end."""
    for index in range(len(starts)):
        later = min(index + AHEAD, len(starts) - 1)
        prefetch(pointers[blocks[later]] + uint64(starts[later] * entry_bytes))
        source = pointers[blocks[index]] + uint64(starts[index] * entry_bytes)
        size = uint64((offsets[index + 1] - offsets[index]) * entry_bytes)
        _copy(out.ctypes.data + uint64(offsets[index] * entry_bytes), source, size)
