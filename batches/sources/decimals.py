"""Converts decimals to plain types.

Warehouses store both prices and long IDs as wide decimals, so the values decide.
"""

from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

_EXACT_FLOATS = 2**53


def declared_type(kind: pa.DataType) -> pa.DataType | None:
    """Returns the plain type for a decimal type, or None if it is so wide that the values must decide."""
    digits = kind.precision - kind.scale
    if kind.scale <= 0:
        return pa.int64() if digits <= 18 else None
    return pa.float64() if digits <= 15 else None


@dataclass
class DecimalSurvey:
    """Gathers the range of a decimal column over any number of arrays, and whether all its values are whole."""

    scale: int = 0
    low: Decimal = Decimal(0)
    high: Decimal = Decimal(0)
    whole: bool = True

    def add_range(self, scale: int, low: Decimal, high: Decimal) -> None:
        self.scale = max(self.scale, scale)
        self.low = min(self.low, low)
        self.high = max(self.high, high)

    def add(self, array: pa.Array) -> None:
        array = _widened(array)
        bounds = pc.min_max(array).as_py()
        self.add_range(array.type.scale, bounds["min"] or Decimal(0), bounds["max"] or Decimal(0))
        if self.whole and array.type.scale > 0:
            try:
                array.cast(pa.decimal256(76, 0))
            except pa.ArrowInvalid:
                self.whole = False

    @property
    def small(self) -> bool:
        """Whether float64 can hold every whole number in the range exactly."""
        return self.low >= -_EXACT_FLOATS and self.high <= _EXACT_FLOATS

    @property
    def type(self) -> pa.DataType:
        if self.scale > 0 and (self.small or not self.whole):
            return pa.float64()
        if self.low >= -(2**63) and self.high < 2**63:
            return pa.int64()
        return pa.uint64() if self.low >= 0 and self.high < 2**64 else pa.string()


def plain_decimals(array: pa.Array, target: pa.DataType | None) -> pa.Array:
    """Casts decimals to `target` or, if that is None, to the type that their values call for."""
    target = target or declared_type(array.type)
    if target is None:
        survey = DecimalSurvey()
        survey.add(array)
        target = survey.type
    array = _widened(array)
    if pa.types.is_floating(target):
        # Arrow's direct cast can be off by one bit, and then 1.10 is not the float 1.1.
        return array.cast(pa.string()).cast(target)
    return array.cast(target) if array.type.scale == 0 else array.cast(pa.decimal256(76, 0)).cast(target)


def _widened(array: pa.Array) -> pa.Array:
    return array.cast(pa.decimal128(38, array.type.scale)) if array.type.bit_width < 128 else array
