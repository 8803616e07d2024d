"""What is known about a column's values in each part of a source, without reading them.

A part is a file or a row group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class Bounds:
    """For each part, no value lies below `low` or above `high`. A bound that is unknown is null."""

    low: pa.Array
    high: pa.Array
    complete: np.ndarray  # whether the part is known to have no missing value

    @staticmethod
    def of_constants(values: pa.Array) -> "Bounds":
        """Returns the bounds of parts that each hold a single value, as the folders of a partition do."""
        return Bounds(values, values, values.is_valid().to_numpy(zero_copy_only=False))

    @property
    def constant(self) -> np.ndarray:
        """For each part, whether all its rows are known to hold the value `low`."""
        return np.asarray(self.complete & pc.equal(self.low, self.high).fill_null(False).to_numpy(zero_copy_only=False))

    def take(self, parts: Sequence[int]) -> "Bounds":
        indices = np.array(parts, np.int64)
        return Bounds(self.low.take(indices), self.high.take(indices), self.complete[indices])
