"""Fills in the values that rows bring themselves for keys that a side table lacks, such as the brand of a new item."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list, list_parts, offsets_of, ranges, seconds
from jagline.batches.sources.merging import common_type
from jagline.batches.sources.plain import TIMESTAMP, with_values


def filled(stored: pa.Array, given: pa.Array, unknown: np.ndarray) -> pa.Array:
    """Returns `stored`, with the values of `given` wherever the key is `unknown`."""
    index = np.arange(len(stored)) + np.where(unknown, len(stored), 0)
    return pa.concat_arrays(_in_common_type(stored, given)).take(index)


def per_key(given: pa.Array, keys: pa.Array) -> pa.Array:
    """Returns one entry of `given` for each key, where both are lists that run parallel. An empty list gives nulls."""
    entries, starts, lengths = list_parts(given)
    _, _, key_counts = list_parts(keys)
    differs = (lengths > 0) & (lengths != key_counts)
    if differs.any():
        row = int(differs.argmax())
        raise BadValueError(f"the list has {lengths[row]} entries, but its keys have {key_counts[row]}.", row)
    index = np.full(key_counts.sum(), -1)
    index[ranges(offsets_of(key_counts)[:-1], lengths)] = ranges(starts, lengths)
    return entries.take(pa.array(index, mask=index < 0))


def _in_common_type(stored: pa.Array, given: pa.Array) -> list[pa.Array]:
    if stored.type == given.type or pa.types.is_null(given.type):
        return [stored, given.cast(stored.type)]
    if is_list(stored.type) != is_list(given.type):
        raise BadValueError(f"expected {stored.type}, as in the side table, but found {given.type}.")
    if is_list(stored.type):
        return list(map(with_values, (stored, given), _in_common_type(stored.flatten(), given.flatten())))
    if TIMESTAMP in (stored.type, given.type):
        times = map(seconds, (stored, given))
        return [
            pa.array(since_1970 * 10**6, TIMESTAMP, mask=None if present is None else ~present)
            for since_1970, present in times
        ]
    if kind := common_type(stored.type, given.type):
        return [array.cast(kind, safe=False) for array in (stored, given)]
    # Integers are compared with text as their digits, since both are the same ID.
    arrays = (array.cast(pa.int8()) if array.type == pa.bool_() else array for array in (stored, given))
    return [
        (array if array.type in ("binary", "large_binary") else array.cast(pa.string())).cast(pa.large_binary())
        for array in arrays
    ]
