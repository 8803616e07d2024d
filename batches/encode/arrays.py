"""Arrow arrays as NumPy, around the traps: slices, nulls that turn integers into floats, null lists."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.keys import compiled
from jagline.configs.common.errors import UserError

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# As seconds this is the year 5138, and as milliseconds 1973: larger integers must be of a finer unit.
_LATEST_SECOND = 10**11


class BadValueError(UserError):
    """A value that its feature cannot take. Each layer that it passes adds what it knows about the place."""

    def __init__(self, problem: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.row = row
        self.column = column

    def __str__(self) -> str:
        return f"Column {self.column!r}{'' if self.row is None else f', row {self.row}'}: {self.problem}"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def numbers(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values in their own dtype, and which are present (None: all). Absent ones read 0."""
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64), np.zeros(len(array), bool)
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    elif pa.types.is_timestamp(array.type):
        array = array.cast(pa.int64())
    elif is_text(array.type):
        array = _parsed(array)
    elif not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise BadValueError(f"expected single values, but found {array.type}.")
    present = None
    if array.null_count:
        present = array.is_valid().to_numpy(zero_copy_only=False)
        array = array.fill_null(0)
    values = array.to_numpy()
    if values.dtype.kind == "f" and (absent := np.isnan(values)).any():
        present = ~absent if present is None else present & ~absent
        values = np.where(absent, 0, values)
    return values, present


def _parsed(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.float64())
    except pa.ArrowInvalid:
        low, high = 0, len(array)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                array[low:middle].cast(pa.float64())
                low = middle
            except pa.ArrowInvalid:
                high = middle
        raise BadValueError(f"{array[low].as_py()!r:.60} is not a number.", low) from None


def floats(array: pa.Array) -> np.ndarray:
    """The values as floats, with NaN where one is missing."""
    if pa.types.is_floating(array.type) and not array.null_count and np.isfinite(plain := array.to_numpy()).all():
        return np.asarray(plain)
    values, present = numbers(array)
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    elif (infinite := np.isinf(values)).any():
        raise BadValueError("the value is infinite. Make it finite, or null.", int(infinite.argmax()))
    return values if present is None else np.where(present, values, np.nan)


def seconds(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Times as whole seconds since 1970, from timestamps, ISO text, or integers of any usual unit."""
    if is_text(array.type):
        array = parsed_times(array)
    values, present = numbers(array)
    if pa.types.is_timestamp(array.type):
        return values // _TICKS_PER_SECOND[array.type.unit], present
    values = values.astype(np.int64, copy=False)
    while len(values) and values.max() >= _LATEST_SECOND:
        values = np.where(values >= _LATEST_SECOND, values // 1000, values)
    return values, present


def parsed_times(array: pa.Array) -> pa.Array:
    text = array.cast(pa.string())
    if (times := _as_times(text)) is not None:
        return times
    row = bisect_left(range(len(text)), True, key=lambda last: _as_times(text[: last + 1]) is None)
    found = text[row].as_py()
    raise BadValueError(f"expected times, as seconds since 1970 or in one ISO 8601 form, but found {found!r:.60}.", row)


def _as_times(text: pa.Array) -> pa.Array | None:
    for kind in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    return None


def entry_indices(array: pa.DictionaryArray) -> np.ndarray:
    """Each value's index in the dictionary, and for a null the index just past its end."""
    indices = array.indices
    return np.asarray((indices.fill_null(len(array.dictionary)) if indices.null_count else indices).to_numpy())


def list_parts(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """A list column's entries, with each row's start in them and its length. A null row is empty."""
    if array.null_count == len(array) and not is_list(array.type):
        return pa.nulls(0), np.zeros(len(array), np.int64), np.zeros(len(array), np.int64)
    if not is_list(array.type):
        raise BadValueError(f"expected lists, but found {array.type}.")
    offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    lengths = np.diff(offsets)
    if array.null_count:
        lengths *= array.is_valid().to_numpy(zero_copy_only=False)
    return array.values[offsets[0] : offsets[-1]], offsets[:-1] - offsets[0], lengths


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    index = np.repeat(starts - offsets[:-1], lengths)
    index += np.arange(offsets[-1])
    return index


def side_by_side(columns: Sequence[np.ndarray], rows: int, dtype: type[np.generic]) -> np.ndarray:
    """Arrays of [rows] or [rows, n] as one row-major matrix."""
    if all(column.ndim == 1 for column in columns):
        if len(columns) < 2 or not compiled.active():
            return np.ascontiguousarray(np.array(columns, dtype).reshape(len(columns), rows).T)
        from jagline.batches.encode import kernels

        matrix = np.empty((rows, len(columns)), dtype)
        wide = np.empty(0, f"{matrix.dtype.kind}8")
        held = [np.ascontiguousarray(c, c.dtype if c.dtype == wide.dtype else dtype).reshape(rows) for c in columns]
        pointers = np.array([column.ctypes.data for column in held], np.uint64)
        kernels.columns_to_rows(pointers, np.array([column.dtype == dtype for column in held]), wide, matrix)
        return matrix
    return np.concatenate([column[:, None] if column.ndim == 1 else column for column in columns], 1, dtype=dtype)


class ListCutter:
    """Keeps the first entries of each list, or the last ones reversed. Parallel columns reuse one index."""

    def __init__(self, limit: int | None, from_end: bool = False) -> None:
        self._limit = limit
        self._from_end = from_end
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def cut(self, array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The kept entries end to end, how many each row kept, and how many it had."""
        entries, starts, lengths = list_parts(array)
        kept = lengths if self._limit is None else np.minimum(lengths, self._limit)
        if not self._from_end and kept.sum() == len(entries):
            return entries, kept, lengths
        if self._last is None or not (np.array_equal(self._last[0], starts) and np.array_equal(self._last[1], lengths)):
            index = -ranges(1 - starts - lengths, kept) if self._from_end else ranges(starts, kept)
            self._last = starts, lengths, index
        return pc.take(entries, self._last[2], boundscheck=False), kept, lengths


def row_of_entry(entry: int | None, lengths: np.ndarray) -> int | None:
    return None if entry is None else int(np.searchsorted(np.cumsum(lengths), entry, side="right"))
