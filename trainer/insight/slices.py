"""Metrics within groups of rows that share a feature's value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jagline.batches.encode.vocabulary import OOV_ROW, Vocabulary
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.evaluation.paired import compared_by
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.insight.record import calibrated_pair

_VALUES = 5
_FEWEST_ROWS = 20
_DATES_FROM_SECONDS = 14 * 86_400
_FEWEST_OF_A_CLASS = 5

Slice = tuple[str, np.ndarray]


def slices_of(values: Values, ordered: bool, vocabulary: Vocabulary | None) -> list[Slice]:
    """Each slice's name and rows: by length, by quartile, by frequent value, or by whether an ID has its own row."""
    if values.lengths is not None:
        return _quartiles(values.real_lengths().astype(np.float64), lambda length: f"{length:.0f}", "length ")
    missing = [("(missing)", ~values.present)]
    keys, firsts, counts = np.unique(values.keys[values.present], return_index=True, return_counts=True)
    if ordered and len(keys) > _VALUES and (numbers := values.numbers()) is not None:
        days = values.is_time and np.nanmax(numbers) - np.nanmin(numbers) > _DATES_FROM_SECONDS
        return _quartiles(numbers, lambda amount: values.spelled(amount)[: 10 if days else None]) + missing
    top = np.argsort(-counts, kind="stable")[:_VALUES]
    places = np.flatnonzero(values.present)
    if counts[top].sum() >= 0.25 * counts.sum():
        named = [(values.spelling(places[firsts[k]]), values.present & (values.keys == keys[k])) for k in top]
        return [*named, ("(other)", values.present & ~np.isin(values.keys, keys[top])), *missing]
    if vocabulary is None:
        return [("(present)", values.present), *missing]
    known = vocabulary.lookup(values.keys) != OOV_ROW
    return [("(known IDs)", values.present & known), ("(rare or new IDs)", values.present & ~known), *missing]


def _quartiles(numbers: np.ndarray, spelled: Callable[[float], str], prefix: str = "") -> list[Slice]:
    present = ~np.isnan(numbers)
    if not present.any():
        return []
    edges = np.unique(np.quantile(numbers[present], [0.25, 0.5, 0.75], method="lower"))
    # A cap that many rows reach, such as a history's longest length, is a slice of its own.
    bins = np.searchsorted(edges, numbers) + ((numbers == edges[-1]) & (edges[-1] == numbers[present].max()))
    slices = []
    for rows in (present & (bins == number) for number in np.unique(bins[present])):
        ends = dict.fromkeys([spelled(numbers[rows].min()), spelled(numbers[rows].max())])
        slices.append((prefix + " to ".join(ends), rows))
    return slices


def slice_metrics(slices: list[Slice], scored: Scored, index: int) -> list[dict[str, Any]]:
    """One task's, for the slices that are large enough to say something, if there are several."""
    found = []
    task = scored.tasks[index]
    spec = compared_by(task)[0]
    for name, chosen in slices:
        if len((rows := scored.task(index, chosen)).labels) >= _FEWEST_ROWS:
            actual, predicted = calibrated_pair(task, rows)
            enough = spec.name != "auc" or min(actual.sum(), (1 - actual).sum()) >= _FEWEST_OF_A_CLASS
            figures = {"rows": len(actual), "actual": actual.mean(), "predicted": predicted.mean()}
            found.append({"name": name, **figures, spec.key: spec.measure(task, rows) if enough else None})
    return found if len(found) > 1 else []
