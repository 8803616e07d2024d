"""Numba twins of the encoders' NumPy code. Import this only where `compiled.active()`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from jagline.configs.common.hashing import GOLDEN
from jagline.configs.common.kernels import AHEAD, Array, kernel, mix, prefetch

_ALL = np.uint64(2**64 - 1)
_ZEROS, _PAST_NINES, _HIGH_BITS = (np.uint64(byte * 0x0101010101010101) for byte in (0x30, 0x76, 0x80))
_TILE_ROWS = 128  # of a transposition, so that the strided side stays in the first cache


@intrinsic
def _load(_: Any, data: Any, start: Any) -> Any:
    """Eight bytes from any address, as a little-endian machine reads them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.load(builder.bitcast(builder.gep(first, [arguments[1]]), ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, types.int64), generate


@kernel
def _low_bytes(count: int) -> Any:
    return _ALL if count >= 8 else (uint64(1) << uint64(8 * count)) - uint64(1)


@kernel
def _integer(data: Array, start: int, length: int) -> tuple[bool, Any]:
    """Whether the text is exactly how a 64-bit integer prints, and that integer's bits."""
    negative = data[start] == 45
    first, digits, value = start + negative, length - negative, uint64(0)
    if digits < 1 or digits > 20 or (data[first] == 48 and length > 1):
        return False, value
    for at in range(first, first + digits):
        figure = uint64(data[at]) - uint64(48)
        if figure > uint64(9) or value > (_ALL - figure) // uint64(10):
            return False, value
        value = value * uint64(10) + figure
    if negative:
        return value <= uint64(1) << uint64(63), uint64(0) - value
    return True, value


@kernel
def text_keys(offsets: Array, data: Array, keys: Array, integral: Array) -> None:
    """`keys._hash_bytes` and `keys._overwrite_integers`. `data` has eight bytes to spare after the last text."""
    for at in range(len(keys)):
        start, length = np.int64(offsets[at]), np.int64(offsets[at + 1] - offsets[at])
        word = _load(data, start) & _low_bytes(length)
        total, salt = mix(word + GOLDEN), GOLDEN
        for done in range(8, length, 8):
            salt += GOLDEN
            total += mix((_load(data, start + done) & _low_bytes(length - done)) + salt)
        keys[at], integral[at] = mix(total + uint64(length)), False
        figures = (word ^ _ZEROS) & _low_bytes(length)
        all_digits = ((figures + _PAST_NINES) | figures) & _HIGH_BITS == 0
        if length and (all_digits or word & uint64(255) == 45):
            exact, value = _integer(data, start, length)
            if exact:
                keys[at], integral[at] = value, True


@kernel
def bucketed(values: Array, edges: Array, out: Array) -> None:
    """`numeric.bucketed`. `edges` is padded with infinity to a power of two. All values take each halving together."""
    for start in range(0, len(values), 512):
        block, found = values[start : start + 512], out[start : start + 512]
        found[:] = 0
        step = len(edges) // 2
        while step:
            for at in range(len(block)):
                found[at] += step * (edges[uint64(found[at] + step - 1)] < block[at])
            step //= 2
        for at in range(len(block)):
            found[at] = found[at] if block[at] == block[at] else -1


@kernel
def standardised(values: Array, mean: float, deviation: float, limit: float, out: Array) -> None:
    for at in range(len(values)):
        value = (np.float64(values[at]) - mean) / deviation
        out[at] = min(max(value, -limit), limit) if value == value else 0.0


@kernel
def columns_to_rows(columns: Array, out: Array) -> None:
    for start in range(0, len(out), _TILE_ROWS):
        tile = out[start : start + _TILE_ROWS]
        for column in range(len(columns)):
            values = columns[column, start : start + _TILE_ROWS]
            for row in range(len(tile)):
                tile[row, column] = values[row]


@kernel
def present_by_column(matrix: Array, columns: Array, values: Array, lengths: Array) -> Any:
    """Writes these columns' IDs end to end without the negative ones, and returns their number."""
    rows, lowest = len(matrix), 0
    for start in range(0, rows, _TILE_ROWS):
        tile = matrix[start : start + _TILE_ROWS]
        for turn in range(len(columns)):
            column, target = uint64(columns[turn]), values[turn * rows + start :]
            for row in range(len(tile)):
                target[row] = tile[row, column]
    for at in range(len(lengths)):
        lengths[at] = values[at] >= 0
        lowest |= values[at]
    if lowest >= 0:
        return len(lengths)
    count = uint64(0)
    for at in range(len(lengths)):
        values[count] = values[at]
        count += uint64(lengths[at])
    return np.int64(count)


@kernel
def take_rows(words: Array, width: int, rows: Array, out: Array) -> None:
    """`take` along the first axis of a matrix given flat, as `width` 32-bit words a row."""
    size = uint64(width)
    for at in range(len(rows)):
        ahead = uint64(rows[min(at + AHEAD, len(rows) - 1)]) * size
        for word in range(0, min(width, 64), 16):
            prefetch(words, ahead + uint64(word))
        prefetch(words, ahead + size - uint64(1))
        _copy(out, uint64(at) * size, words, uint64(rows[at]) * size, size)


@intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]`, without the cost of making two slices."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (
            builder.gep(
                context.make_array(signature.args[at])(context, builder, arguments[at]).data, [arguments[at + 1]]
            )
            for at in (0, 2)
        )
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], source.dtype.bitwidth // 8)

    return types.void(target, types.uint64, source, types.uint64, types.uint64), generate
