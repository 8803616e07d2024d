"""Tells integer codes from amounts, by whether the order of their values says anything about the labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.labels.registry import label_of
from jagline.batches.planning.plan import DataPlan
from jagline.batches.schema.profiling import training_columns
from jagline.configs.tasks import TaskConfig

# With fewer values, order and chance look alike, and reading the column both ways costs nothing.
_FEWEST_VALUES = 20
_DEVIATIONS = 3.0
# An order must explain this share of the variance, since codes that were assigned in turn have a slight order too.
_SMOOTH_SHARE = 0.15
# In an ordered column, the squared difference between neighbours' mean labels is below this share of that between any
# two values.
_SMOOTH_STEPS = 0.4
_ERRATIC_COUNTS = 0.5
_MOST_ROWS = 100_000
_MOST_VALUES = 10_000_000
_MOST_CLASSES = 4


class _Effects(NamedTuple):
    differ: bool  # whether the values' mean labels differ beyond chance
    ordered: bool  # whether neighbouring values have similar mean labels


def find_codes(plan: DataPlan, columns: Sequence[str], tasks: Mapping[str, TaskConfig]) -> set[str]:
    """Returns those of these integer columns that hold codes, judged on a sample of the training rows."""
    if not columns or not tasks:
        return set()
    limit = min(_MOST_ROWS, max(_MOST_VALUES // len(columns), 4096))
    labels = [label_of(name, task) for name, task in tasks.items()]
    parts = []
    try:
        for rows, _ in training_columns(plan, [*columns, *(str(task.label) for task in tasks.values())], limit):
            encoded = [label.encode(rows[str(label.config.label)]) for label in labels]
            parts.append(np.stack([*(arrays.floats(rows[column]) for column in columns), *encoded]).astype(np.float64))
    except BadValueError:  # Training will report the value, with its file and row.
        return set()
    if not parts:
        return set()
    sample = np.concatenate(parts, 1)
    targets = []
    for task, target in zip(tasks.values(), sample[len(columns) :], strict=True):
        if task.classes:
            classes = range(min(len(task.classes), _MOST_CLASSES))
            targets += [np.where(np.isnan(target), np.nan, target == index) for index in classes]
        else:
            targets.append(target)
    return {column for column, values in zip(columns, sample, strict=False) if is_code(values, targets)}


def is_code(values: np.ndarray, targets: Iterable[np.ndarray]) -> bool:
    """Returns whether the integer `values` are codes. `targets` are the same rows' labels, and NaN means missing.

    Neighbouring amounts have similar labels and similar frequencies, whereas codes differ in one of the two without
    any order. A column that shows neither stays a number, since its order may matter together with another column.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    # If most rows have the smallest value, the column is an amount that is usually zero.
    if len(distinct) < _FEWEST_VALUES or 2 * counts[0] > counts.sum():
        return False
    if _thins_out(distinct, counts):
        return False
    effects = [_effects(values, target) for target in targets]
    if informative := [effect for effect in effects if effect.differ]:
        return not any(effect.ordered for effect in informative)
    return not any(effect.ordered for effect in effects) and _is_erratic(distinct, counts)


def _effects(values: np.ndarray, target: np.ndarray) -> _Effects:
    """Tests how the label depends on the values, by a random-effects analysis of variance."""
    known = ~(np.isnan(values) | np.isnan(target))
    _, codes, rows = np.unique(values[known], return_inverse=True, return_counts=True)
    deviation = target[known].std() if len(rows) >= _FEWEST_VALUES else 0
    if not deviation:
        return _Effects(differ=False, ordered=False)
    means = np.bincount(codes, (target[known] - target[known].mean()) / deviation) / rows
    excess = rows @ means**2 - (len(rows) - 1)
    variance = max(excess / (rows.sum() - rows @ rows / rows.sum()), 1e-9)  # the variance of the values' true means
    weights = 1 / (variance + 1 / rows)
    means -= weights @ means / weights.sum()
    # A few dozen values are too few for the bins below to show a curve, but each is still close to the next.
    noise = 1 / rows[1:] + 1 / rows[:-1]
    steps = np.average(np.diff(means) ** 2 - noise, weights=(2 * variance + noise) ** -2.0)
    close_neighbours = steps < _SMOOTH_STEPS * 2 * variance
    ordered = False
    for count in (2, 4, 8, 32):
        if len(rows) >= 3 * count:
            bins = ((weights.cumsum() - weights / 2) * count / weights.sum()).astype(np.int64)
            shared = np.bincount(bins, weights * means) ** 2 / np.maximum(np.bincount(bins, weights), 1e-300)
            between = shared.sum() - (count - 1)
            beyond_chance = between > _DEVIATIONS * math.sqrt(2 * (count - 1)) + _DEVIATIONS
            ordered |= beyond_chance and between / weights.sum() > _SMOOTH_SHARE * variance
    # This is how many values have enough rows to show an order, if there were one.
    well_known = variance * weights.sum()
    differ = excess > (_DEVIATIONS + 1) * math.sqrt(2 * len(rows)) and well_known >= _FEWEST_VALUES / 2
    return _Effects(bool(differ), bool(ordered or (differ and close_neighbours)))


def _thins_out(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether the values look like counts: in steps of one, and ever rarer above the most frequent."""
    if distinct[0] < -1 or counts[:-1][np.diff(distinct) == 1].sum() < 0.8 * counts.sum():
        return False
    tail = np.log(counts[counts.argmax() :])
    if len(tail) < _FEWEST_VALUES / 2 or tail[len(tail) // 2 :].mean() > tail[0] - math.log(5):
        return False
    return bool(np.corrcoef(np.log1p(np.arange(len(tail))), tail)[0, 1] < -0.7)


def _is_erratic(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether most values are far more or less frequent than the next. Among amounts, only round ones are."""
    larger = np.maximum(counts[1:], counts[:-1])
    smaller = np.minimum(counts[1:], counts[:-1])
    judged = (larger >= 30) & (np.diff(distinct) == 1)
    return bool(judged.sum() >= _FEWEST_VALUES and (larger > 2 * smaller)[judged].mean() > _ERRATIC_COUNTS)
