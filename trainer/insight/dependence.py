"""Partial dependence: the mean score of a sample when every row is given the same value in one column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagline.batches.features.registry import feature_of
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.insight.sample import Sample

_MOST_COLUMNS = 8
_MOST_ROWS = 1024
_SECONDS = 5.0
_QUANTILES = np.linspace(0.02, 0.98, 17)
_MOST_CATEGORIES = 12
_MOST_CLASSES = 4
_SMALLEST_MISSING_SHARE = 0.02


class Category(NamedTuple):
    name: str
    share: float  # of the sample's rows
    means: np.ndarray  # [scores shown]


@dataclass
class Dependence:
    """A number has a curve over its quantiles, and any other column has its most frequent values."""

    column: str
    amounts: np.ndarray  # [points]; times are in seconds
    means: np.ndarray  # [points, scores shown]
    is_time: bool
    categories: list[Category]  # for a number, only the missing value


@dataclass
class Dependences:
    columns: list[Dependence]
    classes: list[str]  # the name of each score shown, if the task has classes
    rows: int  # how many each mean is taken over


def dependences(sample: Sample, task_index: int, ranked_features: Sequence[str]) -> Dependences:
    """Returns the dependence on each of the first few of `ranked_features` that hold one value a row."""
    count = min(sample.affordable_rows(_SECONDS, _MOST_COLUMNS * len(_QUANTILES)), _MOST_ROWS)
    task = sample.model.tasks[task_index]
    span = sample.model.tasks.spans[task_index]
    # Of many classes, those with the highest mean scores are shown.
    shown = np.sort(np.argsort(-sample.scored.scores[:, span].mean(0), kind="stable")[:_MOST_CLASSES])
    columns: list[Dependence] = []
    for name in ranked_features:
        if len(columns) < _MOST_COLUMNS and name in sample.columns:
            dependence = _dependence(sample, name, count, span.start + shown)
            if dependence is not None:
                columns.append(dependence)
    return Dependences(columns, [task.classes[index] for index in shown] if task.classes else [], count)


def _dependence(sample: Sample, column: str, count: int, score_indices: np.ndarray) -> Dependence | None:
    """Returns None for a list, and for a column that has only one value."""
    feature = sample.model.encoder.config.features.get(column)
    values = Values.of(sample.columns[column], feature)
    if values.lengths is not None:
        return None

    def means_with_value_of(row: int) -> np.ndarray:
        same_value = sample.columns[column].take(np.full(count, row))
        return np.asarray(sample.rescored(count, {column: same_value}).scores[:, score_indices].mean(0))

    numbers = values.numbers() if feature is None or feature_of(column, feature).ordered else None
    curve_rows = np.zeros(0, np.int64) if numbers is None else _rows_at_quantiles(numbers)
    categories = []
    if len(curve_rows) <= 2:  # Two values, as of a flag, read better as a table.
        curve_rows = curve_rows[:0]
        for row, share in _rows_of_frequent_values(values):
            categories.append(Category(values.spelling(row), share, means_with_value_of(row)))
        categories.sort(key=lambda category: -category.means[0])
    missing_share = 1 - float(values.present.mean())
    if missing_share >= _SMALLEST_MISSING_SHARE:
        categories.append(Category("(missing)", missing_share, means_with_value_of(int(values.present.argmin()))))
    if len(curve_rows) + len(categories) < 2:
        return None
    amounts = np.zeros(0) if numbers is None else numbers[curve_rows]
    means = np.array([means_with_value_of(row) for row in curve_rows.tolist()])
    return Dependence(column, amounts, means, values.is_time, categories)


def _rows_at_quantiles(numbers: np.ndarray) -> np.ndarray:
    """Returns rows whose numbers rise and are spread as all the numbers are.

    If most rows share a value, as with many zeros, the quantiles of the distinct values fill in the rest of the range.
    """
    rows = np.flatnonzero(~np.isnan(numbers))
    if not len(rows):
        return rows
    distinct, first_rows = np.unique(numbers[rows], return_index=True)
    amounts = np.unique(np.quantile(numbers[rows], _QUANTILES, method="nearest"))
    if len(amounts) < len(_QUANTILES) / 2:
        amounts = np.union1d(amounts, np.quantile(distinct, _QUANTILES[:-1:2], method="nearest"))
    return np.asarray(rows[first_rows[np.searchsorted(distinct, amounts)]])


def _rows_of_frequent_values(values: Values) -> list[tuple[int, float]]:
    """Returns a row that holds each of the most frequent values, with the share of all rows that do."""
    rows = np.flatnonzero(values.present)
    _, first_rows, counts = np.unique(values.keys[rows], return_index=True, return_counts=True)
    frequent = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    return [(int(rows[first_rows[index]]), counts[index] / len(values.keys)) for index in frequent]
