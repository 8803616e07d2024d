"""Drops the events of a history that are later than their row, which no model could know when it predicts."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.rows import reading
from jagline.configs.data import SequenceConfig


def future_events(columns: Mapping[str, pa.Array], times: str, row_time: str) -> tuple[np.ndarray, np.ndarray]:
    """Which entries of the column `times` are later than their row's time, and how many entries each row has."""
    with reading(row_time):
        now, known = arrays.seconds(columns[row_time])
    with reading(times):
        entries, lengths, _ = arrays.ListCutter(None).cut(columns[times])
    with reading(times, lengths):
        seconds = arrays.seconds(entries)[0]
    known = now > 0 if known is None else known & (now > 0)
    return seconds > np.repeat(np.where(known, now, np.iinfo(np.int64).max), lengths), lengths


def without_future(
    columns: Mapping[str, pa.Array], sequence: SequenceConfig, row_time: str
) -> tuple[dict[str, pa.Array], int]:
    """The sequence's columns that change, and the number of events dropped."""
    late, lengths = future_events(columns, str(sequence.times), row_time)
    if not late.any():
        return {}, 0
    changed = {}
    offsets = arrays.offsets_of(lengths)
    for name in [*sequence.columns, str(sequence.times)]:
        with reading(name):
            entries, own, _ = arrays.ListCutter(None).cut(columns[name])
        own_offsets = arrays.offsets_of(own)
        dropped = late
        if not np.array_equal(own, lengths):  # ragged lists line up at their newest end
            shared = np.minimum(own, lengths)
            from_end = sequence.newest != "first"
            ours = arrays.ranges(own_offsets[:-1] + (own - shared) * from_end, shared)
            dropped = np.zeros(len(entries), bool)
            dropped[ours] = late[arrays.ranges(offsets[:-1] + (lengths - shared) * from_end, shared)]
        changed[name] = pa.LargeListArray.from_arrays(
            arrays.offsets_of(~dropped)[own_offsets], entries.filter(~dropped)
        )
    return changed, int(late.sum())
