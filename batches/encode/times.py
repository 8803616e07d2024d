"""Turns times into IDs: the calendar parts of a row's time, and the bucket of an event's age."""

import numpy as np

CALENDAR_ROWS = {"hour": 24, "weekday": 7, "day": 31, "month": 12}
BUCKET_BOUNDARIES = np.array(
    [
        *range(5, 61, 5),
        *range(120, 601, 60),
        *range(900, 3601, 300),
        *range(5400, 21601, 1800),
        *range(32400, 86401, 10800),
        *range(172800, 604801, 86400),
        *(1123200, 1641600, 2160000, 2592000, 4320000, 6048000, 7776000, 11664000, 15552000, 31536000),
    ],
    np.int64,
)
"""The boundaries between the buckets of an event's age, in seconds, from 5 seconds to a year."""
NUM_TIME_BUCKETS = len(BUCKET_BOUNDARIES) + 1
"""The rows of a table that embeds the buckets of an event's age. Row 0 is for an event without a time."""

# Every boundary after the first minute is a whole number of minutes. So a look-up table can replace the search: it has
# an entry for each second of the first minute, and then one for each minute.
_OLDEST_AGE = int(BUCKET_BOUNDARIES[-1])
_BY_SECOND = np.searchsorted(BUCKET_BOUNDARIES, np.arange(61)) + 1
_BY_MINUTE = np.searchsorted(BUCKET_BOUNDARIES, np.arange(2, _OLDEST_AGE // 60 + 1) * 60) + 1
_BUCKETS = np.concatenate([_BY_SECOND, _BY_MINUTE]).astype(np.uint8)


def time_buckets(row_times: np.ndarray, event_times: np.ndarray) -> np.ndarray:
    """Returns the bucket of each event's age, which is 1 plus the number of boundaries that are below it.

    An age of over a year counts as a year. An event whose time is not positive gets bucket 0.
    """
    ages = np.clip(row_times - event_times, 0, _OLDEST_AGE).astype(np.int32)
    # The age in minutes is rounded up, and minute 2 has the entry 61. Within the first minute, `ages` is the smaller.
    buckets = _BUCKETS.take(np.minimum(ages, (ages + 59) // 60 + 59))
    buckets *= event_times > 0
    return buckets


def calendar(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the calendar parts that `CALENDAR_ROWS` names, in UTC and counted from 0."""
    days = seconds // 86400
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    return {
        "hour": seconds // 3600 % 24,
        "weekday": (days + 3) % 7,  # Monday is 0, and 1970 began on a Thursday.
        "day": days - months.astype("datetime64[D]").astype(np.int64),
        "month": months.astype(np.int64) % 12,
    }
