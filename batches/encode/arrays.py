"""Reads Arrow arrays as NumPy, taking care of slices, null lists, and nulls that would turn integers into floats.

Several functions here return a `present` mask beside the values. It is None when every value is present.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.keys import compiled
from jagline.configs.common.errors import UserError

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Read as seconds, this is the year 5138, and read as milliseconds it is 1973. Any larger integer is therefore a time in
# a finer unit.
_LATEST_SECOND = 10**11


class BadValueError(UserError):
    """Raised by a feature, a transform or a label for a value that it cannot use.

    Give only the problem and the row. jagline adds the column and, where it knows them, the file and the row's number
    in that file. It is a `UserError`, so a command exits with status 2.

    Args:
        problem: What is wrong, and how to put it right, as a sentence that starts in lower case.
        row: The value's index in the array that was being read.
        column: The column's name, if it is not the one that was being read.

    Example:
        ```python
        import numpy as np

        from jagline.batches import BadValueError


        def log_price(prices):
            if (prices <= 0).any():
                raise BadValueError("a price must be above 0.", int(np.argmax(prices <= 0)))
            return np.log(prices)
        ```
    """

    def __init__(self, problem: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.row = row
        self.column = column

    def __str__(self) -> str:
        row = "" if self.row is None else f", row {self.row}"
        return f"Column {self.column!r}{row}: {self.problem}"


class ListParts(NamedTuple):
    """A list column, taken apart."""

    entries: pa.Array
    starts: np.ndarray  # where each row begins in `entries`
    lengths: np.ndarray


class CutLists(NamedTuple):
    """The part of a list column that a `ListCutter` keeps."""

    entries: pa.Array  # the kept entries of all rows, end to end
    kept: np.ndarray  # how many entries each row keeps
    lengths: np.ndarray  # how many entries each row had


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def numbers(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the values in their own dtype, and which of them are present. A missing value reads as 0."""
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64), np.zeros(len(array), bool)
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    elif pa.types.is_timestamp(array.type):
        array = array.cast(pa.int64())
    elif is_text(array.type):
        array = _parsed_numbers(array)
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


def _parsed_numbers(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.float64())
    except pa.ArrowInvalid:
        # Arrow does not say which row failed, so a binary search finds the first one.
        low = 0
        high = len(array)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                array[low:middle].cast(pa.float64())
                low = middle
            except pa.ArrowInvalid:
                high = middle
        raise BadValueError(f"{array[low].as_py()!r:.60} is not a number.", low) from None


def floats(array: pa.Array) -> np.ndarray:
    """Returns the values as floats, with NaN where one is missing. An infinite value is refused."""
    if pa.types.is_floating(array.type) and not array.null_count:
        values = np.asarray(array.to_numpy())
        if np.isfinite(values).all():
            return values
    values, present = numbers(array)
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    elif (infinite := np.isinf(values)).any():
        raise BadValueError("the value is infinite. Make it finite, or null.", int(infinite.argmax()))
    return values if present is None else np.where(present, values, np.nan)


def seconds(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns times as whole seconds since 1970, and which of them are present.

    It reads timestamps, ISO 8601 text, and integers in seconds, milliseconds, microseconds or nanoseconds.
    """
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
    """Returns text as integers or timestamps. All of it must be in one form."""
    text = array.cast(pa.string())
    if (times := _as_times(text)) is not None:
        return times
    # The row to blame is the first one that cannot be read in the same form as those before it.
    row = bisect_left(range(len(text)), True, key=lambda last: _as_times(text[: last + 1]) is None)
    cell = text[row].as_py()
    raise BadValueError(f"expected times, as seconds since 1970 or in one ISO 8601 form, but found {cell!r:.60}.", row)


def _as_times(text: pa.Array) -> pa.Array | None:
    for kind in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    return None


def entry_indices(array: pa.DictionaryArray) -> np.ndarray:
    """Returns each value's index in the dictionary. A null gets the index just past the dictionary's end."""
    indices = array.indices
    return np.asarray((indices.fill_null(len(array.dictionary)) if indices.null_count else indices).to_numpy())


def list_parts(array: pa.Array) -> ListParts:
    """Takes a list column apart. A null row counts as empty."""
    if array.null_count == len(array) and not is_list(array.type):
        return ListParts(pa.nulls(0), np.zeros(len(array), np.int64), np.zeros(len(array), np.int64))
    if not is_list(array.type):
        raise BadValueError(f"expected lists, but found {array.type}.")
    offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    lengths = np.diff(offsets)
    if array.null_count:
        lengths *= array.is_valid().to_numpy(zero_copy_only=False)
    return ListParts(array.values[offsets[0] : offsets[-1]], offsets[:-1] - offsets[0], lengths)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Returns the running sum of `lengths`, starting at 0, which has one more entry than they do."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns `arange(start, start + length)` for each start and length, joined end to end."""
    offsets = offsets_of(lengths)
    index = np.repeat(starts - offsets[:-1], lengths)
    index += np.arange(offsets[-1])
    return index


def side_by_side(columns: Sequence[np.ndarray], rows: int, dtype: type[np.generic]) -> np.ndarray:
    """Joins arrays of shape [rows] or [rows, n] into one row-major matrix."""
    if all(column.ndim == 1 for column in columns):
        if len(columns) < 2 or not compiled.active():
            return np.ascontiguousarray(np.array(columns, dtype).reshape(len(columns), rows).T)
        from jagline.batches.encode import kernels

        matrix = np.empty((rows, len(columns)), dtype)
        # The kernel converts 64-bit columns as it copies them. NumPy converts any other type first.
        wide_like = np.empty(0, f"{matrix.dtype.kind}8")
        contiguous = [
            np.ascontiguousarray(column, column.dtype if column.dtype == wide_like.dtype else dtype).reshape(rows)
            for column in columns
        ]
        pointers = np.array([column.ctypes.data for column in contiguous], np.uint64)
        has_target_type = np.array([column.dtype == dtype for column in contiguous])
        kernels.columns_to_rows(pointers, has_target_type, wide_like, matrix)
        return matrix
    return np.concatenate([column[:, None] if column.ndim == 1 else column for column in columns], 1, dtype=dtype)


class _CutIndex(NamedTuple):
    """The entries to keep of lists with these starts and lengths."""

    starts: np.ndarray
    lengths: np.ndarray
    kept_entries: np.ndarray


class ListCutter:
    """Keeps the first `limit` entries of each list or, with `from_end`, the last ones in reverse order.

    It remembers the index of the entries that it last kept, so that parallel columns compute it only once.
    """

    def __init__(self, limit: int | None, from_end: bool = False) -> None:
        self._limit = limit
        self._from_end = from_end
        self._last_index: _CutIndex | None = None

    def cut(self, array: pa.Array) -> CutLists:
        entries, starts, lengths = list_parts(array)
        kept = lengths if self._limit is None else np.minimum(lengths, self._limit)
        if not self._from_end and kept.sum() == len(entries):
            return CutLists(entries, kept, lengths)
        index = self._last_index
        if index is None or not (np.array_equal(index.starts, starts) and np.array_equal(index.lengths, lengths)):
            # Counting up from minus a list's last position, and negating that, counts down from its last position.
            kept_entries = -ranges(1 - starts - lengths, kept) if self._from_end else ranges(starts, kept)
            index = _CutIndex(starts, lengths, kept_entries)
            self._last_index = index
        return CutLists(pc.take(entries, index.kept_entries, boundscheck=False), kept, lengths)


def row_of_entry(entry: int | None, lengths: np.ndarray) -> int | None:
    """Returns the row that holds this entry, among lists of these lengths."""
    return None if entry is None else int(np.searchsorted(np.cumsum(lengths), entry, side="right"))
