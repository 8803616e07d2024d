"""Whether rows are copies of one another, and not just alike for want of distinct values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.planning.plan import permutation
from jagline.batches.planning.row_keys import combined, distinct, value_keys
from jagline.batches.planning.splits import Selection, selected_chunks

_FEWEST_COPIES = 5
_SMALLEST_SHARE = 0.01
_MOST_DISAGREEMENT = 0.2  # as a share of that between any two rows
_FEWEST_REPEATED = 50
_CHANCE_SHARE = 0.05


def copied_share(rows: pa.Table, others: pa.Table | None, inputs: Sequence[str], labels: Sequence[str]) -> float:
    """The share of `rows` that have a copy among `others`, or earlier among themselves. 0 if chance explains them.

    Rows that match by chance match nearly as often once each column is shuffled, or else they differ in their labels.
    """
    if not inputs or not len(rows):
        return 0.0

    def matched(ours: np.ndarray, theirs: np.ndarray | None) -> int:
        return len(ours) - len(distinct(ours)) if theirs is None else int(np.isin(ours, theirs).sum())

    columns = [value_keys(rows[name]) for name in inputs]
    ours = combined(columns)
    label_keys = _keys(rows, labels)
    theirs = labelled = None
    if others is not None:
        theirs = combined(value_keys(others[name]) for name in inputs)
        labelled = theirs ^ _keys(others, labels)
    alike = matched(ours, theirs)
    copies = matched(ours ^ label_keys, labelled)
    if copies < _FEWEST_COPIES:
        return 0.0
    if others is None and _repeat_in_step(ours ^ label_keys):
        return copies / len(rows)
    shuffled = combined(column[permutation(len(rows), seed)] for seed, column in enumerate(columns))
    # With the labels shuffled, as many rows would agree as do by chance.
    agreeing = matched(ours ^ label_keys[permutation(len(rows), len(columns))], labelled)
    by_chance = matched(shuffled, theirs)
    evident = copies >= 2 * by_chance + _SMALLEST_SHARE * len(rows)
    return copies / len(rows) if evident and alike - copies <= _MOST_DISAGREEMENT * (alike - agreeing) else 0.0


def has_distant_copies(rows: Selection, inputs: Sequence[str], labels: Sequence[str]) -> bool:
    """Reads all of `rows`, for copies that lie too far apart to meet in a sample."""
    parts = [(_keys(chunk, inputs), _keys(chunk, labels)) for _, chunk in selected_chunks(rows, [*inputs, *labels])]
    keys, label_keys = (np.concatenate(column) for column in zip(*parts, strict=True))
    alike = len(keys) - len(distinct(keys))
    if alike < _SMALLEST_SHARE * len(keys):
        return False
    copies = len(keys) - len(distinct(keys ^ label_keys))
    agreeing = len(keys) - len(distinct(keys ^ label_keys[permutation(len(keys), 0)]))
    return alike - copies <= _MOST_DISAGREEMENT * (alike - agreeing)


def alike_by_chance(rows: pa.Table, inputs: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether many rows agree in `inputs` without being copies, so that those columns tell no row from another."""
    if not inputs:
        return True
    repeats = len(rows) - len(distinct(_keys(rows, inputs)))
    return repeats > _CHANCE_SHARE * len(rows) and not copied_share(rows, None, inputs, labels)


def _keys(rows: pa.Table | pa.RecordBatch, columns: Sequence[str]) -> np.ndarray:
    return combined([np.zeros(len(rows), np.uint64), *(value_keys(rows[name]) for name in columns)])


def _repeat_in_step(keys: np.ndarray) -> bool:
    """Whether far more rows occur two, three or four times than independent draws allow, as in a doubled file.

    Among independent draws, with f(k) values seen k times, k f(k)^2 is at most (k + 1) f(k - 1) f(k + 1) on average.
    """
    seen = np.bincount(np.unique(keys, return_counts=True)[1], minlength=6).astype(np.float64)
    return any(
        seen[k] >= max(_FEWEST_REPEATED, _CHANCE_SHARE * seen.sum())
        and k * seen[k] ** 2 > 4 * (k + 1) * (seen[k - 1] + 1) * (seen[k + 1] + 1)
        for k in (2, 3, 4)
    )
