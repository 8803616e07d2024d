"""How the state writes times. Whatever unit an event comes in, it is stored in one."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.events.interactions import FIRST_PACKED_DATE, LAST_PACKED_DATE, unix_clock_rate
from jagline.batches.sources.contract import converted
from jagline.configs.contract import ColumnRule

Time = int | float

_MICROSECONDS = 10**6
_LARGEST = 2**63


@dataclass(frozen=True)
class Clock:
    """`rate` is the ticks in a second since 1970, or None if times only give an order."""

    rate: int | None
    timestamps: bool = False

    @classmethod
    def of_timestamps(cls) -> Self:
        return cls(_MICROSECONDS, timestamps=True)

    @classmethod
    def shown_by(cls, time: Any) -> Self:
        """The clock of a time as a request gives it."""
        number = _number(time)
        return cls.of_timestamps() if number is None else cls(unix_clock_rate(number))

    def read(self, times: list[Any], column: str, rule: ColumnRule | None) -> list[Time]:
        """A request's times on this clock. `rule` is how the training log spelt dates, if it did."""
        numbers = list(map(_number, times))
        texts = [
            time if number is None and isinstance(time, str) else None
            for time, number in zip(times, numbers, strict=True)
        ]
        dates = [None] * len(times)
        if any(texts):
            rule = (rule or ColumnRule(type="time")).replace(use="time")
            dates = converted(pa.array(texts, pa.string()), column, rule).cast(pa.int64()).to_pylist()
        found = []
        for row, (time, number, date) in enumerate(zip(times, numbers, dates, strict=True)):
            if time is None:
                raise BadValueError("the event has no time. Send it, so that a retry counts once.", row, column)
            if self.rate is None and number is not None:
                found.append(number)
            elif self.rate is None:
                raise BadValueError(f"{time!r:.60} is not a number, as the log's times are.", row, column)
            elif date is not None:
                found.append(self.from_rate(date, _MICROSECONDS))
            elif number is not None and (rate := unix_clock_rate(number)):
                found.append(self.from_rate(number, rate))
            else:
                raise BadValueError(f"{time!r:.60} is not a time. Write ISO 8601, or seconds since 1970.", row, column)
        return found

    def from_rate(self, time: Time, rate: int | None) -> Time:
        """A time that was counted at `rate`. It is an integer wherever it is whole, so that it has one spelling."""
        if rate is None or self.rate is None or rate == self.rate:
            scaled = time
        elif rate < self.rate:
            scaled = time * (self.rate // rate)
        else:
            whole, rest = divmod(time, rate // self.rate)
            scaled = time / (rate // self.rate) if rest else whole
        return round(scaled) if self.timestamps else whole_as_integer(scaled)


def is_packed_date(time: Any) -> bool:
    """Whether it is a number such as 20240131."""
    return FIRST_PACKED_DATE <= (_number(time) or 0) <= LAST_PACKED_DATE


def whole_as_integer(number: Time) -> Time:
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < _LARGEST else number


def _number(time: Any) -> Time | None:
    if isinstance(time, str):
        with suppress(ValueError):
            time = int(time) if time.strip().isdecimal() else float(time)
    is_number = type(time) in (int, float) and abs(time) < _LARGEST and math.isfinite(time)
    return whole_as_integer(time) if is_number else None
