"""Which integer columns are codes, judged by what their order says about the labels."""

import math
from collections.abc import Iterable, Mapping, Sequence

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
# Codes that were handed out in turn have neighbours that are a little alike.
_SMOOTH_SHARE = 0.15
_SMOOTH_STEPS = 0.4  # the squared step between neighbours' mean labels, as a share of that between any two values'
_ERRATIC_COUNTS = 0.5
_MOST_ROWS = 100_000
_MOST_VALUES = 10_000_000
_MOST_CLASSES = 4


def find_codes(plan: DataPlan, columns: Sequence[str], tasks: Mapping[str, TaskConfig]) -> set[str]:
    """The codes among these columns of whole numbers, judged on a sample of the training rows."""
    if not columns or not tasks:
        return set()
    limit = min(_MOST_ROWS, max(_MOST_VALUES // len(columns), 4096))
    labels = [label_of(name, task) for name, task in tasks.items()]
    parts = []
    try:
        for rows, _ in training_columns(plan, [*columns, *(str(task.label) for task in tasks.values())], limit):
            encoded = [label.encode(rows[str(label.config.label)]) for label in labels]
            parts.append(np.stack([*(arrays.floats(rows[column]) for column in columns), *encoded]).astype(np.float64))
    except BadValueError:  # training names its file and row
        return set()
    if not parts:
        return set()
    sample = np.concatenate(parts, 1)
    targets = []
    for task, own in zip(tasks.values(), sample[len(columns) :], strict=True):
        classes = range(min(len(task.classes or ()), _MOST_CLASSES))
        targets += [np.where(np.isnan(own), np.nan, own == index) for index in classes] or [own]
    return {column for column, values in zip(columns, sample, strict=False) if is_code(values, targets)}


def is_code(values: np.ndarray, targets: Iterable[np.ndarray]) -> bool:
    """`targets` are labels as numbers, for the same rows. NaN is missing in both.

    Neighbouring amounts have like labels, and like frequencies. A code shows itself by values that differ in one of the
    two and have no order. A column that shows nothing stays a number, as its order may matter beside another column.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < _FEWEST_VALUES or 2 * counts[0] > counts.sum():  # mostly nothing, and at times an amount
        return False
    if _thins_out(distinct, counts):
        return False
    effects = [_effects(values, target) for target in targets]
    if telling := [ordered for differ, ordered in effects if differ]:
        return not any(telling)
    return not any(ordered for _, ordered in effects) and _is_erratic(distinct, counts)


def _effects(values: np.ndarray, target: np.ndarray) -> tuple[bool, bool]:
    """Whether the values' mean labels differ, and whether neighbours' agree. A random-effects analysis of variance."""
    known = ~(np.isnan(values) | np.isnan(target))
    _, codes, rows = np.unique(values[known], return_inverse=True, return_counts=True)
    if len(rows) < _FEWEST_VALUES or not (deviation := target[known].std()):
        return False, False
    means = np.bincount(codes, (target[known] - target[known].mean()) / deviation) / rows
    excess = rows @ means**2 - (len(rows) - 1)
    variance = max(excess / (rows.sum() - rows @ rows / rows.sum()), 1e-9)  # of the values' true means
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
    well_known = variance * weights.sum()  # how many values have the rows to show an order, if there were one
    differ = excess > (_DEVIATIONS + 1) * math.sqrt(2 * len(rows)) and well_known >= _FEWEST_VALUES / 2
    return bool(differ), bool(ordered or (differ and close_neighbours))


def _thins_out(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the values are spread as counts are: in steps of one, and ever rarer above the most frequent."""
    if distinct[0] < -1 or counts[:-1][np.diff(distinct) == 1].sum() < 0.8 * counts.sum():
        return False
    tail = np.log(counts[counts.argmax() :])
    if len(tail) < _FEWEST_VALUES / 2 or tail[len(tail) // 2 :].mean() > tail[0] - math.log(5):
        return False
    return bool(np.corrcoef(np.log1p(np.arange(len(tail))), tail)[0, 1] < -0.7)


def _is_erratic(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether most values are far more or less frequent than the next. Round amounts are a minority."""
    larger = np.maximum(counts[1:], counts[:-1])
    smaller = np.minimum(counts[1:], counts[:-1])
    judged = (larger >= 30) & (np.diff(distinct) == 1)
    return bool(judged.sum() >= _FEWEST_VALUES and (larger > 2 * smaller)[judged].mean() > _ERRATIC_COUNTS)
