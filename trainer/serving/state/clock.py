"""Converts events' times to the one unit in which a state stores them."""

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
_INT64_LIMIT = 2**63


@dataclass(frozen=True)
class Clock:
    """The unit of a state's times.

    Attributes:
        rate: The ticks in a second, counted since 1970. It is None if times are plain numbers that only give an order.
        timestamps: Whether the log's column has timestamps, rather than numbers.
    """

    rate: int | None
    timestamps: bool = False

    @classmethod
    def of_timestamps(cls) -> Self:
        return cls(_MICROSECONDS, timestamps=True)

    @classmethod
    def guessed_from(cls, time: Any) -> Self:
        """Guesses the clock from one time of a request: text is a timestamp, and a number's size shows its unit."""
        number = _number(time)
        return cls.of_timestamps() if number is None else cls(unix_clock_rate(number))

    def read(self, times: list[Any], column: str, rule: ColumnRule | None) -> list[Time]:
        """Converts a request's times to this clock. `rule` says how the training log wrote dates, if it had any."""
        numbers = list(map(_number, times))
        dates = _parse_dates(times, numbers, column, rule)
        result = []
        for row, (time, number, date) in enumerate(zip(times, numbers, dates, strict=True)):
            if time is None:
                raise BadValueError("the event has no time. Send it, so that a retry counts once.", row, column)
            if self.rate is None:
                if number is None:
                    raise BadValueError(f"{time!r:.60} is not a number, as the log's times are.", row, column)
                result.append(number)
            elif date is not None:
                result.append(self.from_rate(date, _MICROSECONDS))
            elif number is not None and (rate := unix_clock_rate(number)):
                result.append(self.from_rate(number, rate))
            else:
                raise BadValueError(f"{time!r:.60} is not a time. Write ISO 8601, or seconds since 1970.", row, column)
        return result

    def from_rate(self, time: Time, rate: int | None) -> Time:
        """Converts a time that was counted at `rate`. A whole result is an integer, so that it has one spelling."""
        if rate is None or self.rate is None or rate == self.rate:
            scaled = time
        elif rate < self.rate:
            scaled = time * (self.rate // rate)
        else:
            whole, rest = divmod(time, rate // self.rate)
            scaled = time / (rate // self.rate) if rest else whole
        return round(scaled) if self.timestamps else whole_as_integer(scaled)


def is_packed_date(time: Any) -> bool:
    """Returns whether `time` is a date written as a number, such as 20240131."""
    return FIRST_PACKED_DATE <= (_number(time) or 0) <= LAST_PACKED_DATE


def whole_as_integer(number: Time) -> Time:
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < _INT64_LIMIT else number


def _parse_dates(times: list[Any], numbers: list[Time | None], column: str, rule: ColumnRule | None) -> list[Any]:
    """Returns the microseconds since 1970 of each time that is text and no number, and None for the others."""
    texts = [
        time if number is None and isinstance(time, str) else None for time, number in zip(times, numbers, strict=True)
    ]
    if not any(texts):
        return [None] * len(times)
    rule = (rule or ColumnRule(type="time")).replace(use="time")
    return list(converted(pa.array(texts, pa.string()), column, rule).cast(pa.int64()).to_pylist())


def _number(time: Any) -> Time | None:
    """Returns `time` as a finite number within int64's range, or None if it is no such number or text of one."""
    if isinstance(time, str):
        with suppress(ValueError):
            time = int(time) if time.strip().isdecimal() else float(time)
    is_number = type(time) in (int, float) and abs(time) < _INT64_LIMIT and math.isfinite(time)
    return whole_as_integer(time) if is_number else None
