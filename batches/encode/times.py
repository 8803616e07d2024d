"""Times as IDs: calendar features of a row's time, and the age of an event in buckets."""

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
NUM_TIME_BUCKETS = len(BUCKET_BOUNDARIES) + 1

# Every boundary is a multiple of 5 seconds and, from the second minute on, of 60: two small arrays replace a search.
_LAST_GAP = int(BUCKET_BOUNDARIES[-1])
_BY_SECOND = np.searchsorted(BUCKET_BOUNDARIES, np.arange(61)) + 1
_BY_MINUTE = np.minimum(np.searchsorted(BUCKET_BOUNDARIES, np.arange(2, _LAST_GAP // 60 + 1) * 60), 62) + 1
_BUCKETS = np.concatenate([_BY_SECOND, _BY_MINUTE]).astype(np.uint8)


def time_buckets(row_times: np.ndarray, event_times: np.ndarray) -> np.ndarray:
    """1 plus the boundaries strictly below each event's age, at most 63; 0 where the event has no positive time."""
    gaps = np.clip(row_times - event_times, 0, _LAST_GAP).astype(np.int32)
    buckets = _BUCKETS.take(np.minimum(gaps, (gaps + 59) // 60 + 59))
    buckets *= event_times > 0
    return buckets


def calendar(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """The parts named in `CALENDAR_ROWS`, in UTC and counted from 0."""
    days = seconds // 86400
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    return {
        "hour": seconds // 3600 % 24,
        "weekday": (days + 3) % 7,
        "day": days - months.astype("datetime64[D]").astype(np.int64),
        "month": months.astype(np.int64) % 12,
    }
