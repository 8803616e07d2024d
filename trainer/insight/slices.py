"""Metrics within groups of rows that share a feature's value."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagline.batches.encode.vocabulary import OOV_ROW, Vocabulary
from jagline.batches.features.registry import feature_of
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.evaluation.paired import compared_by
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.insight.sample import Sample
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes

_MOST_FEATURES = 30
_NAMED_VALUES = 5
_SMALLEST_NAMED_SHARE = 0.25
_FEWEST_ROWS = 20
_DATES_FROM_SECONDS = 14 * 86_400
_FEWEST_OF_A_CLASS = 5


class Slice(NamedTuple):
    name: str
    rows: np.ndarray  # a mask


def calibrated_pair(task: Task, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """Returns two figures per row whose means should agree: label and score, or being right and the top score."""
    if task.score_kind == "classes":
        return (rows.scores.argmax(1) == rows.labels).astype(np.float64), rows.scores.max(1)
    return rows.labels, rows.score


def metrics_by_slice(
    sample: Sample, task_index: int, ranked_features: Sequence[str]
) -> dict[str, list[dict[str, Any]]]:
    """Returns the slices' metrics, for the first of `ranked_features` that have several slices."""
    encoder = sample.model.encoder
    config = encoder.config
    first_columns = {f"{name} (sequence)": sequence.columns[0] for name, sequence in config.sequences.items()}
    by_feature = {}
    for name in ranked_features:
        column = first_columns.get(name, name)
        if column not in config.features:
            continue
        feature = feature_of(column, config.features[column])
        if feature.fixed_length is not None:
            continue
        vocabulary = encoder.statistics.vocabularies.get(feature.table or column)
        slices = slices_of(Values.of(sample.columns[column], feature.config), feature.ordered, vocabulary)
        metrics = _slice_metrics(slices, sample.scored, task_index)
        if len(metrics) > 1:
            by_feature[name] = metrics
        if len(by_feature) == _MOST_FEATURES:
            break
    return by_feature


def slices_of(values: Values, ordered: bool, vocabulary: Vocabulary | None) -> list[Slice]:
    """Slices rows by a list's length, by quartile, by frequent value, or by whether an ID is in the vocabulary."""
    if values.lengths is not None:
        return _quartiles(values.real_lengths().astype(np.float64), lambda length: f"{length:.0f}", "length ")
    missing = Slice("(missing)", ~values.present)
    keys, first_rows, counts = np.unique(values.keys[values.present], return_index=True, return_counts=True)
    numbers = values.numbers() if ordered and len(keys) > _NAMED_VALUES else None
    if numbers is not None:
        only_dates = values.is_time and np.nanmax(numbers) - np.nanmin(numbers) > _DATES_FROM_SECONDS
        characters = len("2000-01-01") if only_dates else None
        return [*_quartiles(numbers, lambda amount: values.spelled(amount)[:characters]), missing]
    frequent = np.argsort(-counts, kind="stable")[:_NAMED_VALUES]
    if counts[frequent].sum() >= _SMALLEST_NAMED_SHARE * counts.sum():
        examples = np.flatnonzero(values.present)[first_rows[frequent]]
        named = [Slice(values.spelling(row), values.present & (values.keys == values.keys[row])) for row in examples]
        return [*named, Slice("(other)", values.present & ~np.isin(values.keys, keys[frequent])), missing]
    if vocabulary is None:
        return [Slice("(present)", values.present), missing]
    known = vocabulary.lookup(values.keys) != OOV_ROW
    return [Slice("(known IDs)", values.present & known), Slice("(rare or new IDs)", values.present & ~known), missing]


def _quartiles(numbers: np.ndarray, spelled: Callable[[float], str], prefix: str = "") -> list[Slice]:
    present = ~np.isnan(numbers)
    if not present.any():
        return []
    edges = np.unique(np.quantile(numbers[present], [0.25, 0.5, 0.75], method="lower"))
    bins = np.searchsorted(edges, numbers)
    # A cap that many rows reach, such as a history's longest length, is a slice of its own.
    if edges[-1] == numbers[present].max():
        bins[numbers == edges[-1]] += 1
    slices = []
    for number in np.unique(bins[present]):
        rows = present & (bins == number)
        ends = dict.fromkeys([spelled(numbers[rows].min()), spelled(numbers[rows].max())])
        slices.append(Slice(prefix + " to ".join(ends), rows))
    return slices


def _slice_metrics(slices: list[Slice], scored: Scored, task_index: int) -> list[dict[str, Any]]:
    """Returns one task's metrics for each slice that is large enough to say something."""
    task = scored.tasks[task_index]
    spec = compared_by(task)[0]
    metrics = []
    for name, chosen in slices:
        rows = scored.task(task_index, chosen)
        if len(rows.labels) < _FEWEST_ROWS:
            continue
        actual, predicted = calibrated_pair(task, rows)
        measurable = spec.name != "auc" or min(actual.sum(), (1 - actual).sum()) >= _FEWEST_OF_A_CLASS
        figures = {"rows": len(actual), "actual": actual.mean(), "predicted": predicted.mean()}
        metrics.append({"name": name, **figures, spec.key: spec.measure(task, rows) if measurable else None})
    return metrics
