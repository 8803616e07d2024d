"""`type: difference` and `type: ratio`, of two numbers. The result is missing where it is undefined."""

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
    keys = frozenset({"times"})
    operation = np.subtract

    def inputs(self) -> list[InputColumn]:
        return [InputColumn(column, "time" if self.config.times else "number") for column in self.config.of]

    def resolve(self, kinds: Sequence[pa.DataType | None], run: RunConfig) -> TransformConfig:
        if self.config.times is not None:
            return self.config
        clocks = {run.data.time, *(column for column, feature in run.features.items() if feature.type == "time")}
        stamped = any(kind is not None and pa.types.is_timestamp(kind) for kind in kinds)
        return self.config.replace(times=stamped or clocks >= set(self.config.of))


class Ratio(_Arithmetic):
    operation = np.divide


def _seconds(column: pa.Array) -> np.ndarray:
    seconds, present = arrays.seconds(column)
    return seconds.astype(np.float64) if present is None else np.where(present, seconds, np.nan)
