"""Binary searches, each within a range of its own. Short ranges make them far cheaper than `np.searchsorted`."""

import numpy as np

from jagline.batches.keys import compiled


def search_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the position of the first value of at least `wanted` in each sorted `values[start:stop]`, or `stop`."""
    found = starts.astype(np.int64)
    if compiled.active():
        from jagline.batches.events.ranking import kernels

        kernels.search_ranges(values, found, stops - starts, wanted)
        return found
    for bit in reversed(range(int((stops - starts).max(initial=0)).bit_length())):
        rows = np.flatnonzero(stops - found >= 1 << bit)
        found[rows] += (values[found[rows] + (1 << bit) - 1] < wanted[rows]) << bit
    return found
