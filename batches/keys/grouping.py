"""Groups equal integers, which the loader and the table updates both do at every step."""

from typing import NamedTuple

import numpy as np

from jagline.batches.keys import compiled


class Groups(NamedTuple):
    order: np.ndarray  # the indices that sort the values, stably
    distinct: np.ndarray  # the distinct values, ascending
    starts: np.ndarray  # where each distinct value begins in `order`


def group(values: np.ndarray) -> Groups:
    """Groups non-negative integers by value."""
    index_bits = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + index_bits < 64:
        # Sorting values that have their index packed into the low bits is several times faster than argsort.
        packed = np.left_shift(values, index_bits, dtype=np.int64)
        packed |= np.arange(len(values))
        packed.sort()
        order = packed & ((1 << index_bits) - 1)
        ordered = packed >> index_bits
    else:
        order = np.argsort(values, kind="stable")
        ordered = values[order]
    starts = run_starts(ordered)
    return Groups(order, ordered.take(starts), starts)


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Returns the index at which each run of equal values begins."""
    is_start = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)


def factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct 64-bit keys in order of first appearance, and the inverse indices."""
    if compiled.active():
        from jagline.batches.keys import kernels

        bits = np.ascontiguousarray(keys).view(np.uint64)
        distinct = np.empty_like(bits)
        inverse = np.empty(len(keys), np.int32)
        count = kernels.factorize(bits, empty_slots(len(keys)), distinct, inverse)
        return distinct[:count].view(keys.dtype), inverse
    import pyarrow as pa

    coded = pa.array(keys).dictionary_encode()
    return coded.dictionary.to_numpy().copy(), coded.indices.to_numpy().copy()


def empty_slots(key_count: int) -> np.ndarray:
    """Returns an empty open-addressing table, which this many keys fill to between a sixth and a third."""
    return np.zeros(1 << (3 * key_count).bit_length(), np.int32)
