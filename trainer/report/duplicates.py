"""Whether rows are copies of one another, and not just alike for want of distinct values."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.transforms.cross import joint_keys
from jagline.batches.planning.plan import permutation
from jagline.configs.common.hashing import mix

_FEWEST_COPIES, _SMALLEST_SHARE = 5, 0.01
_MOST_DISAGREEMENT = 0.2  # as a share of that between any two rows


def copied_share(rows: pa.Table, others: pa.Table | None, inputs: Sequence[str], labels: Sequence[str]) -> float:
    """The share of `rows` that have a copy among `others`, or earlier among themselves. 0 if chance explains them.

    Rows that match by chance match nearly as often once each column is shuffled, or else they differ in their labels.
    """
    if not inputs or not len(rows):
        return 0.0

    def matched(ours: np.ndarray, theirs: np.ndarray | None) -> int:
        return len(ours) - len(np.unique(ours)) if theirs is None else int(np.isin(ours, theirs).sum())

    columns = [_hashes(rows[name]) for name in inputs]
    ours, own_labels = (
        _combined(columns),
        _combined([np.zeros(len(rows), np.uint64), *(_hashes(rows[n]) for n in labels)]),
    )
    theirs = labelled = None
    if others is not None:
        theirs = _combined(_hashes(others[name]) for name in inputs)
        labelled = theirs ^ _combined([np.zeros(len(others), np.uint64), *(_hashes(others[n]) for n in labels)])
    alike, copies = matched(ours, theirs), matched(ours ^ own_labels, labelled)
    if copies < _FEWEST_COPIES:
        return 0.0
    shuffled = _combined(column[permutation(len(rows), seed)] for seed, column in enumerate(columns))
    # With the labels shuffled, as many rows would agree as do by chance.
    agreeing = matched(ours ^ own_labels[permutation(len(rows), len(columns))], labelled)
    by_chance = matched(shuffled, theirs)
    evident = copies >= 2 * by_chance + _SMALLEST_SHARE * len(rows)
    return copies / len(rows) if evident and alike - copies <= _MOST_DISAGREEMENT * (alike - agreeing) else 0.0


def _combined(columns: Iterable[np.ndarray]) -> np.ndarray:
    first, *rest = columns
    for column in rest:
        first = mix(first) + column
    return first


def _hashes(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    if not arrays.is_list(array.type):
        return joint_keys([array])
    entries, lengths, _ = arrays.ListCutter(None).cut(array)
    places = pa.array(arrays.ranges(np.zeros_like(lengths), lengths))
    sums = np.concatenate([np.zeros(1, np.uint64), joint_keys([entries, places]).cumsum()])
    return np.diff(sums[arrays.offsets_of(lengths)])
