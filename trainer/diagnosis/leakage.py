"""Whether one column alone knows more about the label than it could have known before the event."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.planning.row_keys import row_keys
from jagline.trainer import text
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.tasks.metrics.curves import auc

_NEAR_PERFECT_AUC = 0.98
_TELLING_NULL_AUC = 0.9
_FEWEST_OF_A_CLASS = 10
_CHANCE = 1e-6
_BINS = 64
# (the least share of its class that a group must hold, the most exceptions as a share of those expected by chance).
# Honest columns have pure corners too, such as rare amounts or the youngest ages, but small ones. A range is held to
# more, as the tail of any good predictor is nearly pure.
_VALUE_RULE = 0.1, 0.01
_RANGE_RULE = 1 / 3, 0.002


@dataclass(frozen=True)
class Finding:
    test: str  # values, nulls or auc
    reason: str


def find_leakage(values: Values, labels: np.ndarray, ordered: bool) -> Finding | None:
    """`labels` are 1, 0 or NaN for rows in a random order. `ordered`: whether the values are amounts, and not IDs."""
    known = ~np.isnan(labels)
    positive = labels[known] > 0
    if not can_judge(labels):
        return None
    word = "missing" if values.lengths is None else "empty"
    views = (_judge(what, view, known, positive, amounts) for what, view, amounts in _views(values, ordered))
    return _null_pattern(values.real_lengths()[known] > 0, positive, word) or next(filter(None, views), None)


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
    """Labels of any kind as 1, 0 or NaN: split where the two sides are most nearly even."""
    values, counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
    if len(values) < 2 or set(values[:3]) == {0, 1}:
        return labels
    last_low = values[np.abs(counts.cumsum()[:-1] / counts.sum() - 0.5).argmin()]
    return np.where(np.isnan(labels), np.nan, labels > last_low)


def can_judge(labels: np.ndarray) -> bool:
    return all(np.count_nonzero(labels == value) >= _FEWEST_OF_A_CLASS for value in (0, 1))


def _views(values: Values, ordered: bool) -> Iterator[tuple[str, Values, bool]]:
    """One value per row. A history that includes the row's own event has it at one of its ends."""
    if values.lengths is None:
        yield "it", values, ordered
        return
    yield "its length", Values.of(pa.array(lengths := values.real_lengths()), None), True
    if lengths.any():
        real = np.flatnonzero(values.present)
        offsets = offsets_of(lengths)
        for end, places in (("first", offsets[:-1]), ("last", offsets[1:] - 1)):
            chosen = real[np.clip(places, 0, len(real) - 1)]
            yield f"its {end} entry", Values(values.array.take(chosen), values.keys[chosen], lengths > 0, None), ordered


def _null_pattern(present: np.ndarray, positive: np.ndarray, word: str) -> Finding | None:
    rows = np.bincount(present, minlength=2)
    if not rows.all():
        return None
    positives = np.bincount(present, positive, 2)
    if found := _deciding(rows, positives, positive, _VALUE_RULE):
        return Finding("nulls", f"where it is {'not ' * found[0]}{word}, {found[1]}")
    if abs((auc(positive, present) or 0.5) - 0.5) >= _TELLING_NULL_AUC - 0.5:
        rates = [text.percent(rate) for rate in positives / rows]
        return Finding("nulls", f"{rates[0]} of rows are positive where it is {word}, and {rates[1]} elsewhere")
    return None


def _judge(what: str, values: Values, known: np.ndarray, positive: np.ndarray, ordered: bool) -> Finding | None:
    present = values.present[known]
    places = np.flatnonzero(known & values.present)
    if not len(places):
        return None
    _, firsts, codes = np.unique(values.keys[places], return_index=True, return_inverse=True)
    if found := _deciding(np.bincount(codes), np.bincount(codes, positive[present]), positive, _VALUE_RULE):
        return Finding("values", f"where {what} is {values.spelling(places[firsts[found[0]]])}, {found[1]}")
    groups = np.full(len(positive), len(firsts))
    groups[present] = codes
    best = _held_out_auc(groups, positive)
    numbers = values.numbers() if ordered else None
    if numbers is not None and (finite := ~np.isnan(numbers := numbers[known])).any():
        amounts, codes = np.unique(numbers[finite], return_inverse=True)
        tallies = np.bincount(codes), np.bincount(codes, positive[finite])
        for side, step in (("at most", 1), ("at least", -1)):
            rows, positives = (tally[::step].cumsum()[::step] for tally in tallies)
            if found := _deciding(rows, positives, positive, _RANGE_RULE):
                return Finding("values", f"where {what} is {side} {values.spelled(amounts[found[0]])}, {found[1]}")
        count = min(_BINS, len(numbers) // 20)
        edges = np.quantile(numbers[finite], np.arange(1, count + 1) / count)
        bins = np.where(finite, np.searchsorted(edges, numbers), _BINS)
        rising = auc(positive, np.where(finite, numbers, np.median(numbers[finite]))) or 0.5
        best = max(best, _held_out_auc(bins, positive), rising, 1 - rising)
    if best >= _NEAR_PERFECT_AUC:
        return Finding("auc", f"{what} alone reaches an AUC of {best:.3f} on held-out rows")
    return None


def _deciding(
    rows: np.ndarray, positives: np.ndarray, positive: np.ndarray, rule: tuple[float, float]
) -> tuple[int, str] | None:
    """Of groups with these rows and positives, the one that decides most of a class, and a clause that says so."""
    best = None
    classes = ("positive", positives, positive.sum()), ("negative", rows - positives, (~positive).sum())
    for word, members, total in classes:
        rate = total / len(positive)
        log_chance = members * math.log(rate)
        decides = (members >= rule[0] * total) & (rows - members <= rule[1] * rows * (1 - rate))
        shares = np.where(decides & (log_chance < math.log(_CHANCE)), members / total, 0)
        if shares[place := int(shares.argmax())] > (best[0] if best else 0):
            clause = (
                f"{text.percent(members[place] / rows[place])} of {rows[place]:,} rows are {word} "
                f"({text.percent(rate)} overall), which is {text.percent(shares[place])} of all {word} rows"
            )
            best = shares[place], place, clause
    return best and best[1:]


def _held_out_auc(groups: np.ndarray, positive: np.ndarray) -> float:
    """Each half of the rows, scored by its groups' positive rates in the other half."""
    halves = np.arange(len(groups)) % 2 == 0
    results = []
    for learn in (halves, ~halves):
        rows, positives = (np.bincount(groups[learn], weights, groups.max() + 1) for weights in (None, positive[learn]))
        rates = (positives + positive[learn].mean()) / (rows + 1)
        results.append(auc(positive[~learn], rates[groups[~learn]]) or 0.5)
    return sum(results) / 2
