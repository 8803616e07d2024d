"""Numba twins of the encoders' NumPy code. Import this only where `compiled.active()`."""

from typing import Any

import numpy as np
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from jagline.batches.keys.hashing import GOLDEN
from jagline.batches.keys.kernels import AHEAD, Array, kernel, mix, prefetch

_ALL = np.uint64(2**64 - 1)
_ZEROS, _PAST_NINES, _HIGH_BITS = (np.uint64(byte * 0x0101010101010101) for byte in (0x30, 0x76, 0x80))
_MINUS, _ZERO = b"-0"
_TILE_ROWS = 128  # of a transposition, so that the strided side stays in the first cache


@intrinsic
def _load(_: Any, address: Any, like: Any) -> Any:
    """The value at any address, of the type of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_data_type(like.dtype).as_pointer()), align=1)

    return like.dtype(types.uint64, like), generate


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Bytes from one address to another."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, into, out_of, arguments[2], 1)

    return types.void(types.uint64, types.uint64, types.uint64), generate


@kernel
def _low_bytes(count: int) -> Any:
    return _ALL if count >= 8 else (uint64(1) << uint64(8 * count)) - uint64(1)


@kernel
def _integer(data: Array, start: int, length: int) -> tuple[bool, Any]:
    """Whether the text is exactly how a 64-bit integer prints, and that integer's bits."""
    negative = data[start] == _MINUS
    first = start + negative
    digits = length - negative
    value = uint64(0)
    if digits < 1 or digits > 20 or (data[first] == _ZERO and length > 1):
        return False, value
    for at in range(first, first + digits):
        figure = uint64(data[at]) - uint64(_ZERO)
        if figure > uint64(9) or value > (_ALL - figure) // uint64(10):
            return False, value
        value = value * uint64(10) + figure
    if negative:
        return value <= uint64(1) << uint64(63), uint64(0) - value
    return True, value


@kernel
def text_keys(offsets: Array, data: Array, keys: Array, integral: Array) -> Any:
    """`keys._hash_bytes` and `keys._overwrite_integers`, on a little-endian machine. Counts the empty texts.

    It reads whole words, so `data` must go on for eight bytes after the last text.
    """
    empty = np.int64(0)
    longest = np.int64(0)
    first = data.ctypes.data
    for at in range(len(keys)):
        keys[at] = _load(first + uint64(offsets[at]), keys)
    for at in range(len(keys)):  # apart from the scattered reads, so that the compiler can use vector instructions
        length = np.int64(offsets[at + 1] - offsets[at])
        word = keys[at] & _low_bytes(length)
        figures = (word ^ _ZEROS) & _low_bytes(length)
        all_digits = ((figures + _PAST_NINES) | figures) & _HIGH_BITS == uint64(0)
        integral[at] = (length > 0) & (all_digits | (word & uint64(255) == uint64(_MINUS)))  # so far, only perhaps
        keys[at] = mix(word + GOLDEN)
        empty = empty + (length == 0)
        longest = np.maximum(longest, length)
    for at in range(len(keys) if longest > 8 else 0):
        start = np.int64(offsets[at]) + 8
        stop = np.int64(offsets[at + 1])
        salt = GOLDEN
        while start < stop:
            salt += GOLDEN
            keys[at] += mix((_load(first + uint64(start), keys) & _low_bytes(stop - start)) + salt)
            start += 8
    for at in range(len(keys)):
        keys[at] = mix(keys[at] + uint64(offsets[at + 1] - offsets[at]))
    for row in np.flatnonzero(integral):
        integral[row], value = _integer(data, np.int64(offsets[row]), np.int64(offsets[row + 1] - offsets[row]))
        keys[row] = value if integral[row] else keys[row]
    return empty


@kernel
def bucketed(values: Array, edges: Array, out: Array) -> None:
    """`numeric.bucketed`, down a search tree laid out as a heap, which takes no branch on the data."""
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
    for start in range(0, len(values), 512):
        block = values[start : start + 512]
        found = out[start : start + 512]
        found[:] = 1
        level = 1
        while level < size:
            for at in range(len(block)):
                parent = np.uint32(found[at])
                found[at] = 2 * parent + (tree[parent] < block[at])
            level *= 2
        for at in range(len(block)):
            found[at] = found[at] - size - (block[at] != block[at])  # NaN has gone left all the way


@kernel
def standardised(values: Array, mean: float, deviation: float, limit: float, out: Array) -> None:
    for at in range(len(values)):
        value = (np.float64(values[at]) - mean) / deviation
        out[at] = min(max(value, -limit), limit) if value == value else 0.0


@kernel
def columns_to_rows(pointers: Array, narrow: Array, like: Array, out: Array) -> None:
    """The columns at `pointers` hold the type of `like` or, where `narrow`, that of `out`."""
    for start in range(0, len(out), _TILE_ROWS):
        rows = min(_TILE_ROWS, len(out) - start)
        for column in range(len(pointers)):
            size = uint64(out.itemsize if narrow[column] else like.itemsize)
            first = pointers[column] + uint64(start) * size
            for line in range(
                0, _TILE_ROWS * np.int64(size), 64
            ):  # there are too many streams for the processor to see
                prefetch(first + uint64(_TILE_ROWS) * size + uint64(line))
            for row in range(rows):
                address = first + uint64(row) * size
                out[uint64(start + row), column] = _load(address, out) if narrow[column] else _load(address, like)


@kernel
def present_by_column(matrix: Array, columns: Array, values: Array, lengths: Array) -> Any:
    """Writes these columns' IDs end to end without the negative ones, and returns their number."""
    rows = len(matrix)
    signs = 0
    for start in range(0, rows, _TILE_ROWS):
        for turn in range(len(columns)):
            column = uint64(columns[turn])
            first = uint64(turn * rows)
            for row in range(start, min(start + _TILE_ROWS, rows)):
                value = values[first + uint64(row)] = matrix[uint64(row), column]
                signs |= value
    if signs >= 0:
        lengths[:] = 1
        return len(lengths)
    count = uint64(0)
    for at in range(len(lengths)):
        values[count], lengths[at] = values[at], values[at] >= 0
        count += uint64(lengths[at])
    return np.int64(count)


@kernel
def count_other_than(ids: Array, missing: Any) -> int:
    count = 0
    for at in range(len(ids)):
        count += ids[at] != missing
    return count


@kernel
def copy_rows(pointers: Array, row_bytes: int, blocks: Array, rows: Array, out: Array) -> None:
    """Row `rows[i]` of the array at `pointers[blocks[i]]`, for each `i`."""
    size = uint64(row_bytes)
    count = len(rows)
    target = out.ctypes.data
    for at in range(count):
        later = uint64(min(at + (AHEAD if row_bytes > 8 else 4 * AHEAD), count - 1))
        ahead = pointers[uint64(blocks[later])] + uint64(rows[later]) * size
        source = pointers[uint64(blocks[at])] + uint64(rows[at]) * size
        prefetch(ahead)
        if row_bytes == 4:  # a size that the compiler knows needs no call
            _copy(target, source, uint64(4))
        elif row_bytes == 8:
            _copy(target, source, uint64(8))
        else:
            for line in range(64, min(row_bytes + 63, 256), 64):
                prefetch(ahead + uint64(min(line, row_bytes - 1)))
            _copy(target, source, size)
        target += size


@kernel
def find_runs(pointers: Array, blocks: Array, rows: Array, starts: Array, offsets: Array) -> None:
    """From the blocks' offsets at `pointers`: where these rows' entries start, and their offsets once end to end."""
    offsets[0] = 0
    for at in range(len(rows)):
        address = pointers[blocks[at]] + uint64(8 * rows[at])
        starts[at] = _load(address, starts)
        offsets[at + 1] = offsets[at] + _load(address + uint64(8), starts) - starts[at]


@kernel
def copy_runs(pointers: Array, entry_bytes: int, blocks: Array, starts: Array, offsets: Array, out: Array) -> None:
    for at in range(len(starts)):
        later = min(at + AHEAD, len(starts) - 1)
        prefetch(pointers[blocks[later]] + uint64(starts[later] * entry_bytes))
        source = pointers[blocks[at]] + uint64(starts[at] * entry_bytes)
        size = uint64((offsets[at + 1] - offsets[at]) * entry_bytes)
        _copy(out.ctypes.data + uint64(offsets[at] * entry_bytes), source, size)
