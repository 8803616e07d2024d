"""Whether one column alone knows more about the label than it could have known before the event."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.planning.row_keys import row_keys
from jagline.configs.tasks import TaskConfig
from jagline.trainer import text
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.tasks.metrics.curves import auc

_NEAR_PERFECT_AUC = 0.98
_TELLING_NULL_AUC = 0.9
_FEWEST_OF_A_CLASS = 10
_CHANCE = 1e-6
_BINS = 64
_MOST_NAMED_CLASSES = 3


class _Rule(NamedTuple):
    """The limits within which a group of rows counts as deciding a class."""

    least_share: float  # of the class that the group must hold
    most_exceptions: float  # as a share of those expected by chance


# Honest columns have pure corners too, such as rare amounts or the youngest ages, but small ones. A range is held to
# more, as the tail of any good predictor is nearly pure.
_VALUE_RULE = _Rule(least_share=0.1, most_exceptions=0.01)
_RANGE_RULE = _Rule(least_share=1 / 3, most_exceptions=0.002)


@dataclass(frozen=True)
class Finding:
    test: str  # values, nulls or auc
    reason: str


class _View(NamedTuple):
    """One value for each row: the column's own, or a list's length, first entry or last entry."""

    subject: str  # what a sentence calls it
    values: Values
    ordered: bool


class _DecidingGroup(NamedTuple):
    group: int
    clause: str  # says how pure the group is


def find_leakage(values: Values, labels: np.ndarray, ordered: bool) -> Finding | None:
    """Returns the first sign that the column leaks the label, if there is one.

    `labels` are 1, 0 or NaN, for rows in a random order. `ordered` says whether the values are amounts, and not IDs.
    """
    if not can_judge(labels):
        return None
    known = ~np.isnan(labels)
    positive = labels[known] > 0
    absent_word = "missing" if values.lengths is None else "empty"
    if finding := _null_pattern(values.real_lengths()[known] > 0, positive, absent_word):
        return finding
    for view in _views(values, ordered):
        if finding := _judge(view, known, positive):
            return finding
    return None


def independent_rows(rows: pa.Table, shared: Sequence[str]) -> np.ndarray:
    """Marks one row of each set that agrees in the columns `shared`.

    Rows of one session, or copies, share their label. Among those, any column with many values would seem to know it.
    """
    if not shared or not set(shared) <= set(rows.column_names):
        return np.ones(len(rows), bool)
    marked = np.zeros(len(rows), bool)
    marked[np.unique(row_keys(rows, shared), return_index=True)[1]] = True
    return marked


def two_classes(labels: np.ndarray) -> np.ndarray:
    """Returns labels of any kind as 1, 0 or NaN, split where the two sides are most nearly even."""
    values, counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
    if len(values) < 2 or set(values[:3]) == {0, 1}:
        return labels
    last_low = values[np.abs(counts.cumsum()[:-1] / counts.sum() - 0.5).argmin()]
    return np.where(np.isnan(labels), np.nan, labels > last_low)


def meaning_of_positive(labels: np.ndarray, task: TaskConfig) -> str:
    """Returns a clause on which encoded `labels` count as positive in `two_classes`, or none for a binary task."""
    if task.type == "binary":
        return ""
    if not task.classes:
        return ". Positive means a high value of the label"
    indices = np.unique(labels[two_classes(labels) > 0])
    names = [repr(task.classes[int(index)]) for index in indices]
    listed = " or ".join(names) if len(names) <= _MOST_NAMED_CLASSES else f"a class from {names[0]} to {names[-1]}"
    return f". Positive means {listed}"


def can_judge(labels: np.ndarray) -> bool:
    """Returns whether both classes have enough rows to test for leakage."""
    return all(np.count_nonzero(labels == value) >= _FEWEST_OF_A_CLASS for value in (0, 1))


def _views(values: Values, ordered: bool) -> Iterator[_View]:
    """Yields the ways to look at a column. A history that includes the row's own event has it at one of its ends."""
    if values.lengths is None:
        yield _View("it", values, ordered)
        return
    lengths = values.real_lengths()
    yield _View("its length", Values.of(pa.array(lengths), None), ordered=True)
    if lengths.any():
        real_entries = np.flatnonzero(values.present)
        offsets = offsets_of(lengths)
        for end, positions in (("first", offsets[:-1]), ("last", offsets[1:] - 1)):
            chosen = real_entries[np.clip(positions, 0, len(real_entries) - 1)]
            entries = Values(values.array.take(chosen), values.keys[chosen], lengths > 0, None)
            yield _View(f"its {end} entry", entries, ordered)


def _null_pattern(present: np.ndarray, positive: np.ndarray, absent_word: str) -> Finding | None:
    """Tests whether merely having a value tells the label."""
    rows = np.bincount(present, minlength=2)
    if not rows.all():
        return None
    positives = np.bincount(present, positive, 2)
    if deciding := _deciding_group(rows, positives, positive, _VALUE_RULE):
        state = f"not {absent_word}" if deciding.group else absent_word
        return Finding("nulls", f"where it is {state}, {deciding.clause}")
    if abs((auc(positive, present) or 0.5) - 0.5) >= _TELLING_NULL_AUC - 0.5:
        if_absent, if_present = (text.percent(rate) for rate in positives / rows)
        return Finding(
            "nulls", f"{if_absent} of rows are positive where it is {absent_word}, and {if_present} elsewhere"
        )
    return None


def _judge(view: _View, known: np.ndarray, positive: np.ndarray) -> Finding | None:
    """Tests for a deciding value, then for a deciding range, and then for a near-perfect AUC."""
    values = view.values
    present = values.present[known]
    rows = np.flatnonzero(known & values.present)
    if not len(rows):
        return None
    _, first_rows, codes = np.unique(values.keys[rows], return_index=True, return_inverse=True)
    if deciding := _deciding_group(np.bincount(codes), np.bincount(codes, positive[present]), positive, _VALUE_RULE):
        value = values.spelling(rows[first_rows[deciding.group]])
        return Finding("values", f"where {view.subject} is {value}, {deciding.clause}")
    groups = np.full(len(positive), len(first_rows))  # The last group holds the rows without a value.
    groups[present] = codes
    best_auc = _held_out_auc(groups, positive)
    numbers = values.numbers() if view.ordered else None
    if numbers is not None and not np.isnan(numbers[known]).all():
        if finding := _deciding_range(view, numbers[known], positive):
            return finding
        best_auc = max(best_auc, _auc_of_numbers(numbers[known], positive))
    if best_auc >= _NEAR_PERFECT_AUC:
        return Finding("auc", f"{view.subject} alone reaches an AUC of {best_auc:.3f} on held-out rows")
    return None


def _deciding_range(view: _View, numbers: np.ndarray, positive: np.ndarray) -> Finding | None:
    finite = ~np.isnan(numbers)
    amounts, codes = np.unique(numbers[finite], return_inverse=True)
    rows_by_amount = np.bincount(codes)
    positives_by_amount = np.bincount(codes, positive[finite])
    for side, direction in (("at most", 1), ("at least", -1)):
        rows = rows_by_amount[::direction].cumsum()[::direction]
        positives = positives_by_amount[::direction].cumsum()[::direction]
        if deciding := _deciding_group(rows, positives, positive, _RANGE_RULE):
            bound = view.values.spelled(amounts[deciding.group])
            return Finding("values", f"where {view.subject} is {side} {bound}, {deciding.clause}")
    return None


def _auc_of_numbers(numbers: np.ndarray, positive: np.ndarray) -> float:
    """Returns the best AUC among the numbers rising, the numbers falling, and their bins' positive rates."""
    finite = ~np.isnan(numbers)
    count = min(_BINS, len(numbers) // 20)
    edges = np.quantile(numbers[finite], np.arange(1, count + 1) / count)
    bins = np.where(finite, np.searchsorted(edges, numbers), _BINS)
    rising = auc(positive, np.where(finite, numbers, np.median(numbers[finite]))) or 0.5
    return max(_held_out_auc(bins, positive), rising, 1 - rising)


def _deciding_group(
    rows: np.ndarray, positives: np.ndarray, positive: np.ndarray, rule: _Rule
) -> _DecidingGroup | None:
    """Returns the group that decides the largest share of a class, given each group's counts of rows and positives."""
    best = None
    best_share = 0.0
    members_by_class = {"positive": positives, "negative": rows - positives}
    totals = {"positive": positive.sum(), "negative": (~positive).sum()}
    for word, members in members_by_class.items():
        total = totals[word]
        rate = total / len(positive)
        is_large = members >= rule.least_share * total
        is_pure = rows - members <= rule.most_exceptions * rows * (1 - rate)
        is_beyond_chance = members * math.log(rate) < math.log(_CHANCE)
        shares = np.where(is_large & is_pure & is_beyond_chance, members / total, 0)
        group = int(shares.argmax())
        if shares[group] > best_share:
            best_share = shares[group]
            clause = (
                f"{text.percent(members[group] / rows[group])} of {rows[group]:,} rows are {word} "
                f"({text.percent(rate)} overall), which is {text.percent(best_share)} of all {word} rows"
            )
            best = _DecidingGroup(group, clause)
    return best


def _held_out_auc(groups: np.ndarray, positive: np.ndarray) -> float:
    """Returns the mean AUC of the two halves of the rows, each scored by its groups' positive rates in the other."""
    is_even = np.arange(len(groups)) % 2 == 0
    results = []
    for learned in (is_even, ~is_even):
        rows = np.bincount(groups[learned], minlength=groups.max() + 1)
        positives = np.bincount(groups[learned], positive[learned], minlength=groups.max() + 1)
        rates = (positives + positive[learned].mean()) / (rows + 1)
        results.append(auc(positive[~learned], rates[groups[~learned]]) or 0.5)
    return sum(results) / 2
