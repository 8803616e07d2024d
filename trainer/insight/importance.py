"""Permutation importance: how much worse a model scores when one feature's values are dealt to other rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from jagline.batches.features.transforms.derived import transform_inputs
from jagline.batches.planning.plan import permutation
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.evaluation.delong import Difference
from jagline.trainer.evaluation.paired import compared_by, difference
from jagline.trainer.explanation.explainer import with_same_ages
from jagline.trainer.insight.record import RunRecord
from jagline.trainer.insight.sample import Sample, sample_of_given_rows, sample_of_held_out_rows
from jagline.trainer.runs.inputs import Data, PathLike
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.workloads.rows.workload import LabelledRows
from jagline.trainer.workloads.stored import is_bundle, open_model

_MOST_SCORES = 2_000_000
_FEWEST_ROWS = 256
_SECONDS = 20.0
_TABLE_SCHEMA = pa.schema(
    {
        "task": pa.string(),
        "feature": pa.string(),
        "importance": pa.float64(),
        "low": pa.float64(),
        "high": pa.float64(),
        "metric": pa.string(),
    }
)


@dataclass
class Importance:
    name: str
    lost: Difference  # in the first metric of `compared_by`; above 0 when the model does worse
    also_lost: float  # in the second


@dataclass
class Importances:
    by_task: list[list[Importance]]  # the largest first; empty for a task with fewer than two rows of a class
    rows: int  # how many were shuffled


def feature_importance(run: PathLike, data: Data = None, allow_custom_head: bool = False) -> pa.Table:
    """Measures how much worse the model does when each feature is shuffled among labelled rows.

    A sequence's columns are shuffled together. Transforms are computed anew, so their worth goes to the columns that
    they read. It scores a sample of up to 65,536 rows, or fewer if those would take over half a minute.

    Args:
        run: A run. With `data`, it may also be a bundle.
        data: Labelled rows that the model has not trained on: files, a URI, an Arrow table, a DataFrame or a list of
            dicts. By default they are the run's validation rows, or else its test rows.
        allow_custom_head: Whether a bundle may import the classes of yours that it names.

    Returns:
        A table with a row per feature, the most important first. `importance` is the AUC lost, or the RMSE or log loss
        added, as the column `metric` says. `low` and `high` are the ends of its 95% interval. With several tasks, the
        column `task` comes first, and each task has its own rows.

    Raises:
        UserError: If the model recommends items, there are no held-out rows to read, `data` lacks a column, or the
            rows hold fewer than two of a class.

    Example:
        ```python
        from jagline.trainer import feature_importance, train

        rows = [{"age": age % 60, "city": "AB"[age % 2], "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/important")
        print(feature_importance("runs/important").to_pylist())
        ```
    """
    sample = _sample_for(run, data, allow_custom_head)
    tasks = sample.model.tasks
    rows = []
    for task, entries in zip(tasks, importances(sample).by_task, strict=True):
        metric = compared_by(task)[0].key
        for entry in entries:
            figures = {"importance": entry.lost.difference, "low": entry.lost.low, "high": entry.lost.high}
            rows.append({"task": task.name, "feature": entry.name, "metric": metric} | figures)
    if not rows:
        raise UserError("Feature importance needs at least two rows of each class. Pass more labelled rows as `data`.")
    table = pa.Table.from_pylist(rows, _TABLE_SCHEMA)
    return table if len(tasks) > 1 else table.drop_columns("task")


def _sample_for(run: PathLike, data: Data, allow_custom_head: bool) -> Sample:
    stored = open_model(run, allow_custom_head=allow_custom_head)
    if not isinstance(stored.workload, LabelledRows):
        raise UserError(
            f"{stored.path} recommends items, and feature importance is for a model that scores rows. "
            "`jagline report` shows what each candidate source is worth."
        )
    if data is not None:
        return sample_of_given_rows(stored, stored.open_rows(data, labelled=True))
    if is_bundle(run):
        raise UserError(f"{stored.path} is a bundle, which holds no rows. Pass labelled rows as `data`.")
    try:
        return sample_of_held_out_rows(RunRecord(run))
    except UserError as error:
        raise UserError(f"{error} Pass labelled rows as `data`.") from None


def importances(sample: Sample) -> Importances:
    """Shuffles each feature in turn, among as many of the sample's rows as there is time for."""
    groups = feature_groups(sample.model.encoder.config)
    count = min(sample.affordable_rows(_SECONDS, len(groups)), max(_MOST_SCORES // len(groups), _FEWEST_ROWS))
    tasks = sample.model.tasks
    # The rows are scored again in the same chunks, so that rounding cannot pass for an effect.
    plain = sample.rescored(count, {})
    by_task: list[list[Importance]] = [[] for _ in tasks]
    for name, columns in groups.items():
        shuffled = sample.rescored(count, shuffled_columns(sample, count, columns))
        for index, task in enumerate(tasks):
            if importance := _importance(name, task, plain.task(index), shuffled.task(index)):
                by_task[index].append(importance)
    return Importances([sorted(entries, key=lambda entry: -entry.lost.difference) for entries in by_task], count)


def feature_groups(config: RunConfig) -> dict[str, list[str]]:
    """Returns the columns to shuffle together, by name: a sequence's, a list's IDs and weights, or one alone."""
    groups = {
        f"{name} (sequence)": [*sequence.columns, *filter(None, [sequence.times])]
        for name, sequence in config.sequences.items()
    }
    in_sequences = {column for columns in groups.values() for column in columns}
    for column, feature in config.features.items():
        if column not in in_sequences:
            groups[column] = [column, *filter(None, [feature.weights])]
    grouped = {column for columns in groups.values() for column in columns}
    only_transformed = {column.name for column in transform_inputs(config)} - grouped
    return groups | {column: [column] for column in sorted(only_transformed)}


def shuffled_columns(sample: Sample, count: int, names: Sequence[str]) -> Columns:
    """Returns these columns of the first `count` rows, dealt to other rows. A history's events keep their ages."""
    config = sample.model.encoder.config
    donors = permutation(count, 1)
    shuffled = {name: sample.columns[name].take(donors) for name in names}
    if config.data.time is not None and config.data.time not in names:
        for times in {sequence.times for sequence in config.sequences.values() if sequence.times} & set(names):
            row_times = sample.columns[config.data.time][:count]
            shuffled[times] = with_same_ages(shuffled[times], row_times.take(donors), row_times)
    return shuffled


def _importance(name: str, task: Task, plain: Outcomes, shuffled: Outcomes) -> Importance | None:
    first, second = compared_by(task)
    lost = difference(task, shuffled, plain) if first.kind.higher_is_better else difference(task, plain, shuffled)
    if lost is None:
        return None
    before = second.kind.goodness(second.measure(task, plain) or 0)
    after = second.kind.goodness(second.measure(task, shuffled) or 0)
    return Importance(name, lost, before - after)
