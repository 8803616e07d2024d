"""The transforms `difference` and `ratio`, which combine two numbers. An undefined result is missing."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import reading
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.configs.run import RunConfig
from jagline.configs.transforms import TransformConfig


class _Arithmetic(Transform):
    """Applies a NumPy `operation` to the two columns of `of`."""

    keys = frozenset[str]()
    arity = (2, 2)
    operation: np.ufunc

    def apply(self, rows: Operands) -> pa.Array:
        operands = []
        for name, column in zip(self.config.of, rows.columns, strict=True):
            with reading(name):
                operands.append(_seconds(column) if self.config.times else arrays.floats(column).astype(np.float64))
        with np.errstate(all="ignore"):
            result = self.operation(*operands)
        return pa.array(result, mask=~np.isfinite(result))


class Difference(_Arithmetic):
    """The first column minus the second. The difference of two times is in seconds."""

    keys = frozenset({"times"})
    operation = np.subtract

    def inputs(self) -> list[InputColumn]:
        return [InputColumn(column, "time" if self.config.times else "number") for column in self.config.of]

    def resolve(self, kinds: Sequence[pa.DataType | None], run: RunConfig) -> TransformConfig:
        """Decides whether the columns are times, unless the config says so."""
        if self.config.times is not None:
            return self.config
        time_features = {column for column, feature in run.features.items() if feature.type == "time"}
        time_columns = {run.data.time, *time_features}
        has_timestamp = any(kind is not None and pa.types.is_timestamp(kind) for kind in kinds)
        return self.config.replace(times=has_timestamp or time_columns.issuperset(self.config.of))


class Ratio(_Arithmetic):
    """The first column divided by the second."""

    operation = np.divide


def _seconds(column: pa.Array) -> np.ndarray:
    """Returns the times as seconds since 1970, with NaN where one is missing."""
    seconds, present = arrays.seconds(column)
    return seconds.astype(np.float64) if present is None else np.where(present, seconds, np.nan)
