"""Numba versions of the dynamic store's NumPy code. Import this module only if `compiled.active()`."""

from typing import Any

import numpy as np
from numba import uint64

from jagline.batches.keys.hashing import GOLDEN
from jagline.batches.keys.kernels import Array, kernel, locate_in_buckets, mix


@kernel
def first_weights(seeds: Array, scale: Any, middle: Any, weights: Array) -> None:
    """Writes each new row's initial weights. It is the compiled form of `DynamicStore._first_weights`."""
    for row in range(len(seeds)):
        for pair in range(weights.shape[1] // 2):
            bits = mix(seeds[row] + uint64(pair + 1) * GOLDEN)
            weights[row, 2 * pair] = np.float32(np.int32(bits) >> 8) * scale + middle
            weights[row, 2 * pair + 1] = np.float32(np.int32(bits >> uint64(32)) >> 8) * scale + middle


@kernel
def find(wanted: Array, shift: Any, keys: Array, values: Array, used: Array, passed: Array) -> Array:
    """Returns each wanted key's value, or -1. It is the compiled form of `IdMap.find`."""
    homes = np.empty(len(wanted), np.int64)
    result = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        homes[i] = mix(wanted[i]) >> shift
    locate_in_buckets(wanted, homes, keys, used, passed, result)
    # The shift turns a cell of -1 into a value of -1 without a branch, so that the cache misses overlap.
    for i in range(len(wanted)):
        result[i] = values[uint64(max(result[i], 0))] | (result[i] >> 63)
    return result
