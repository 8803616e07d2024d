"""Judges whether equal rows are copies of one another, or equal only because their columns have few values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.planning.plan import permutation
from jagline.batches.planning.row_keys import combined, distinct, value_keys
from jagline.batches.planning.splits import Selection, selected_chunks

_FEWEST_COPIES = 5
_SMALLEST_SHARE = 0.01
# Copies may differ in their labels at most this often, relative to how often any two rows do.
_MOST_DISAGREEMENT = 0.2
_FEWEST_REPEATED = 50
_CHANCE_SHARE = 0.05


def copied_share(rows: pa.Table, others: pa.Table | None, inputs: Sequence[str], labels: Sequence[str]) -> float:
    """Returns the share of `rows` that have a copy among `others`, or without those, earlier among themselves.

    It is 0 if chance explains the matches. Rows that match by chance match nearly as often once each column is
    shuffled, or else they differ in their labels.
    """
    if not inputs or not len(rows):
        return 0.0
    columns = [value_keys(rows[name]) for name in inputs]
    input_keys = combined(columns)
    label_keys = _keys(rows, labels)
    other_inputs = None
    other_labelled = None
    if others is not None:
        other_inputs = combined(value_keys(others[name]) for name in inputs)
        other_labelled = other_inputs ^ _keys(others, labels)
    alike = _matches(input_keys, other_inputs)
    copies = _matches(input_keys ^ label_keys, other_labelled)
    if copies < _FEWEST_COPIES:
        return 0.0
    if others is None and _repeat_in_step(input_keys ^ label_keys):
        return copies / len(rows)
    shuffled_inputs = combined(column[permutation(len(rows), seed)] for seed, column in enumerate(columns))
    shuffled_labels = label_keys[permutation(len(rows), len(columns))]
    beyond_chance = copies >= 2 * _matches(shuffled_inputs, other_inputs) + _SMALLEST_SHARE * len(rows)
    chance_copies = _matches(input_keys ^ shuffled_labels, other_labelled)
    return copies / len(rows) if beyond_chance and _labels_agree(alike, copies, chance_copies) else 0.0


def has_distant_copies(rows: Selection, inputs: Sequence[str], labels: Sequence[str]) -> bool:
    """Returns whether `rows` have copies. It reads all of them, since copies may lie too far apart for a sample."""
    parts = [(_keys(chunk, inputs), _keys(chunk, labels)) for _, chunk in selected_chunks(rows, [*inputs, *labels])]
    input_keys, label_keys = (np.concatenate(column) for column in zip(*parts, strict=True))
    alike = _matches(input_keys)
    if alike < _SMALLEST_SHARE * len(input_keys):
        return False
    copies = _matches(input_keys ^ label_keys)
    chance_copies = _matches(input_keys ^ label_keys[permutation(len(input_keys), 0)])
    return _labels_agree(alike, copies, chance_copies)


def alike_by_chance(rows: pa.Table, inputs: Sequence[str], labels: Sequence[str]) -> bool:
    """Returns whether many rows agree in `inputs` without being copies, so that these cannot identify a row."""
    if not inputs:
        return True
    repeats = _matches(_keys(rows, inputs))
    return repeats > _CHANCE_SHARE * len(rows) and not copied_share(rows, None, inputs, labels)


def _matches(keys: np.ndarray, other_keys: np.ndarray | None = None) -> int:
    """Returns how many keys are among `other_keys`, or without those, how many repeat an earlier key."""
    return len(keys) - len(distinct(keys)) if other_keys is None else int(np.isin(keys, other_keys).sum())


def _labels_agree(alike: int, copies: int, chance_copies: int) -> bool:
    """Returns whether rows with equal inputs differ in their labels far less often than they would by chance.

    `alike` counts the matches in the inputs. `copies` counts those in the labels too, and `chance_copies` does the
    same with the labels shuffled.
    """
    return alike - copies <= _MOST_DISAGREEMENT * (alike - chance_copies)


def _keys(rows: pa.Table | pa.RecordBatch, columns: Sequence[str]) -> np.ndarray:
    return combined([np.zeros(len(rows), np.uint64), *(value_keys(rows[name]) for name in columns)])


def _repeat_in_step(keys: np.ndarray) -> bool:
    """Returns whether far more rows occur two, three or four times than chance allows, as in a doubled file.

    Among independent draws, with f(k) values seen k times, k f(k)^2 is at most (k + 1) f(k - 1) f(k + 1) on average.
    """
    seen = np.bincount(np.unique(keys, return_counts=True)[1], minlength=6).astype(np.float64)
    return any(
        seen[k] >= max(_FEWEST_REPEATED, _CHANCE_SHARE * seen.sum())
        and k * seen[k] ** 2 > 4 * (k + 1) * (seen[k - 1] + 1) * (seen[k + 1] + 1)
        for k in (2, 3, 4)
    )
