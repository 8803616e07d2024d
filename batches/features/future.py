"""Drops the events of a history that are later than their row, which no model could know when it predicts."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.rows import reading
from jagline.configs.data import SequenceConfig


def future_events(columns: Mapping[str, pa.Array], times: str, row_time: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns which entries of the column `times` are later than their row, and how many entries each row has."""
    with reading(row_time):
        row_seconds, known = arrays.seconds(columns[row_time])
    with reading(times):
        entries, lengths, _ = arrays.ListCutter(None).cut(columns[times])
    with reading(times, lengths):
        event_seconds = arrays.seconds(entries)[0]
    # A row without a time of its own loses no event.
    known = row_seconds > 0 if known is None else known & (row_seconds > 0)
    latest_allowed = np.where(known, row_seconds, np.iinfo(np.int64).max)
    return event_seconds > np.repeat(latest_allowed, lengths), lengths


def without_future(
    columns: Mapping[str, pa.Array], sequence: SequenceConfig, row_time: str
) -> tuple[dict[str, pa.Array], int]:
    """Returns the sequence's columns without their future events, if there are any, and how many events those were."""
    is_late, time_lengths = future_events(columns, str(sequence.times), row_time)
    if not is_late.any():
        return {}, 0
    changed = {}
    time_offsets = arrays.offsets_of(time_lengths)
    for name in [*sequence.columns, str(sequence.times)]:
        with reading(name):
            entries, lengths, _ = arrays.ListCutter(None).cut(columns[name])
        offsets = arrays.offsets_of(lengths)
        dropped = is_late
        if not np.array_equal(lengths, time_lengths):
            # A list that is longer or shorter than its list of times lines up with it at the newest end.
            shared = np.minimum(lengths, time_lengths)
            if sequence.newest == "first":
                starts = offsets[:-1]
                time_starts = time_offsets[:-1]
            else:
                starts = offsets[1:] - shared
                time_starts = time_offsets[1:] - shared
            dropped = np.zeros(len(entries), bool)
            dropped[arrays.ranges(starts, shared)] = is_late[arrays.ranges(time_starts, shared)]
        changed[name] = pa.LargeListArray.from_arrays(arrays.offsets_of(~dropped)[offsets], entries.filter(~dropped))
    return changed, int(is_late.sum())
