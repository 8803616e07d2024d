"""The Numba version of `search.py`. Import this module only if `compiled.active()`."""

import numpy as np
from numba import uint64

from jagline.batches.keys.kernels import Array, kernel

_BLOCK = 256


@kernel
def search_ranges(values: Array, found: Array, lengths: Array, wanted: Array) -> None:
    """Moves each of `found` from the start of its range to the answer. It overwrites `lengths`."""
    searching = np.empty(_BLOCK, np.uint64)
    for first in range(0, len(found), _BLOCK):
        count = uint64(0)
        for row in range(first, min(first + _BLOCK, len(found))):
            searching[count] = row
            count += uint64(lengths[uint64(row)] > 0)
        # A block's searches advance side by side, with no branch, so the processor waits for many cache misses at once.
        while count:
            unfinished = uint64(0)
            for turn in range(count):
                index = searching[turn]
                half = lengths[index] >> 1
                below = values[uint64(found[index] + half)] < wanted[index]
                found[index] += below * (half + 1)
                lengths[index] = (lengths[index] - below) >> 1
                searching[unfinished] = index
                unfinished += uint64(lengths[index] > 0)
            count = unfinished
