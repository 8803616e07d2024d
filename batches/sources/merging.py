"""Finds one schema for files whose columns differ in order, case, nullability or width."""

from collections.abc import Iterable

import pyarrow as pa

_TEXT = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Returns the plain type that can hold the values of both types, or None if there is none."""
    pair = (first, second)
    if first == second:
        return first
    if all(kind in _TEXT for kind in pair):
        return pa.large_string()
    if all(kind in _TEXT + _BYTES for kind in pair):
        return pa.large_binary()
    if not all(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_() for kind in pair):
        return None
    if any(pa.types.is_floating(kind) for kind in pair):
        return pa.float64()
    if pa.types.is_signed_integer(first) == pa.types.is_signed_integer(second) or pa.bool_() in pair:
        return max(pair, key=lambda kind: kind.bit_width)
    return pa.int64()


def spellings(names: Iterable[str], known: dict[str, str]) -> dict[str, str]:
    """Maps each of a file's column names to the spelling that the first file with that column has.

    `known` collects these spellings by their case-folded form, and is passed again for each file.
    """
    names = list(names)
    folded: dict[str, list[str]] = {}
    for name in names:
        folded.setdefault(name.casefold(), []).append(name)
    return {
        name: known.setdefault(name.casefold(), name) if len(folded[name.casefold()]) == 1 else name for name in names
    }
