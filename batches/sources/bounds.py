"""What is known of a column's values in each file or row group, without reading them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class Bounds:
    """No value of a part lies below `low` or above `high`. Either is null where it is unknown."""

    low: pa.Array
    high: pa.Array
    complete: np.ndarray  # whether the part is known to have no missing value

    @staticmethod
    def of_constants(values: pa.Array) -> "Bounds":
        """For parts that each hold one value, as the folders of a partition do."""
        return Bounds(values, values, values.is_valid().to_numpy(zero_copy_only=False))

    @property
    def constant(self) -> np.ndarray:
        """Whether all rows of the part hold `low`."""
        return np.asarray(self.complete & pc.equal(self.low, self.high).fill_null(False).to_numpy(zero_copy_only=False))

    def take(self, parts: Sequence[int]) -> "Bounds":
        indices = np.array(parts, np.int64)
        return Bounds(self.low.take(indices), self.high.take(indices), self.complete[indices])
