"""Grouping equal integers, which the loader and the table updates both do at every step."""

import numpy as np

from jagline.batches.keys import compiled


def group(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For non-negative integers: their stable sorting order, the distinct ones, and where each starts in that order."""
    shift = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + shift < 64:
        # A plain sort of values that carry their own place is several times faster than argsort.
        packed = np.left_shift(values, shift, dtype=np.int64)
        packed |= np.arange(len(values))
        packed.sort()
        order = packed & ((1 << shift) - 1)
        ordered = packed >> shift
    else:
        order = np.argsort(values, kind="stable")
        ordered = values[order]
    starts = run_starts(ordered)
    return order, ordered.take(starts), starts


def run_starts(ordered: np.ndarray) -> np.ndarray:
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return np.flatnonzero(first)


def factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For 64-bit integers: the distinct ones in the order in which they first appear, and the inverse indices."""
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


def empty_slots(keys: int) -> np.ndarray:
    """An open-addressing table that this many keys fill to between a sixth and a third."""
    return np.zeros(1 << (3 * keys).bit_length(), np.int32)
