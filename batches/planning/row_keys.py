"""Hashes a row's values in some columns to one 64-bit key. Stored splits depend on these exact keys."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.keys.grouping import run_starts
from jagline.batches.keys.hashing import GOLDEN, mix


def value_keys(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns a key for each value or list. A missing value is a value like any other."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not arrays.is_list(array.type):
        keys, present = canonical_keys(array)
        return keys if present is None else np.where(present, keys, GOLDEN)
    entries, lengths, _ = arrays.ListCutter(None).cut(array)
    positions = arrays.ranges(np.zeros_like(lengths), lengths).astype(np.uint64)
    # A list's key is the sum of its entries' keys, each hashed with its position in the list.
    sums = np.concatenate([np.zeros(1, np.uint64), combined([value_keys(entries), positions]).cumsum()])
    return np.diff(sums[arrays.offsets_of(lengths)])


def combined(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns one key for each row of these columns of keys, of which there must be at least one."""
    first, *others = columns
    joint = mix(first + GOLDEN)
    for keys in others:
        joint = mix(joint + GOLDEN + keys)
    return joint


def row_keys(rows: pa.Table | pa.RecordBatch, columns: Iterable[str]) -> np.ndarray:
    return combined(value_keys(rows[name]) for name in columns)


def distinct(keys: np.ndarray) -> np.ndarray:
    """Returns the different keys, sorted. `np.unique` takes several times as long, as it hashes them first."""
    ordered = np.sort(keys)
    return np.asarray(ordered[run_starts(ordered)])
