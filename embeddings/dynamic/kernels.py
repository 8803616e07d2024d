"""Numba twins of the dynamic store's NumPy code. Import this only where `compiled.active()`."""

from typing import Any

import numpy as np
from numba import uint64

from jagline.batches.keys.hashing import GOLDEN
from jagline.batches.keys.kernels import Array, kernel, locate_in_buckets, mix


@kernel
def first_weights(seeds: Array, scale: Any, middle: Any, weights: Array) -> None:
    for row in range(len(seeds)):
        for pair in range(weights.shape[1] // 2):
            bits = mix(seeds[row] + uint64(pair + 1) * GOLDEN)
            weights[row, 2 * pair] = np.float32(np.int32(bits) >> 8) * scale + middle
            weights[row, 2 * pair + 1] = np.float32(np.int32(bits >> uint64(32)) >> 8) * scale + middle


@kernel
def find(wanted: Array, shift: Any, keys: Array, values: Array, used: Array, passed: Array) -> Array:
    """`IdMap.find`."""
    homes = np.empty(len(wanted), np.int64)
    found = np.empty(len(wanted), np.int64)
    for at in range(len(wanted)):
        homes[at] = mix(wanted[at]) >> shift
    locate_in_buckets(wanted, homes, keys, used, passed, found)
    for at in range(len(wanted)):  # without a branch on the data, so that the cache misses overlap
        found[at] = values[uint64(max(found[at], 0))] | (found[at] >> 63)
    return found
