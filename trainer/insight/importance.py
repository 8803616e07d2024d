"""Permutation importance: how much worse a model scores when one feature's values are dealt to other rows."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.transforms.derived import transform_inputs
from jagline.batches.planning.plan import permutation
from jagline.batches.sources.base import RowGroup, Source, SourceFile
from jagline.configs.run import RunConfig
from jagline.trainer.evaluation.delong import Difference
from jagline.trainer.evaluation.paired import compared_by, difference
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.insight.record import RunRecord

_FEWEST_ROWS = 256
_MOST_SCORES = 2_000_000
_SAMPLE_SECONDS = 10.0
_IMPORTANCE_SECONDS = 20.0


@dataclass
class Importance:
    name: str
    lost: Difference  # in the first metric of `compared_by`; above 0 when the model does worse
    also_lost: float  # in the second


def feature_groups(config: RunConfig) -> list[tuple[str, list[str]]]:
    """The columns that only make sense together: a sequence's, or a list's IDs and weights."""
    groups = [
        (f"{name} (sequence)", [*sequence.columns, *filter(None, [sequence.times])])
        for name, sequence in config.sequences.items()
    ]
    members = {column for _, columns in groups for column in columns}
    groups += [
        (column, [column, *filter(None, [feature.weights])])
        for column, feature in config.features.items()
        if column not in members
    ]
    others = {column.name for column in transform_inputs(config)} - {name for _, columns in groups for name in columns}
    return groups + [(column, [column]) for column in sorted(others)]


class Permuted(Source):
    """The same rows once per group, each time with that group's columns shuffled, so one pass scores them all."""

    def __init__(self, rows: pa.Table, groups: Sequence[list[str]], config: RunConfig) -> None:
        """`rows` has its columns under the config's names."""
        self.name = "the sampled rows"
        self.skipped = {}
        self.schema = rows.schema
        self.files = [SourceFile(self.name, len(rows) * len(groups), "")]
        self.row_groups = [RowGroup(0, number, number * len(rows), len(rows)) for number in range(len(groups))]
        self._columns = {name: rows[name].combine_chunks() for name in rows.column_names}
        self._groups = groups
        self._config = config
        self._row_bytes = rows.nbytes / len(rows)
        self._donors = permutation(len(rows), 1)

    def read(self, part: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        group = self._groups[part.index]
        clock = self._config.data.time
        found = self._columns | {name: self._columns[name].take(self._donors) for name in group}
        # The model sees an event's age, which must not change just because the event or the row's time has moved.
        for times in {sequence.times for sequence in self._config.sequences.values() if sequence.times}:
            if clock is not None and (times in group) != (clock in group):
                now = arrays.seconds(self._columns[clock])[0]
                found[times] = _shifted(found[times], (now - now[self._donors]) * (1 if times in group else -1))
        rows = pa.record_batch({name: found[name] for name in columns})
        return (rows.slice(start, chunk_rows) for start in range(0, len(rows), chunk_rows))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return float(self._row_bytes)


def _shifted(times: pa.Array, shifts: np.ndarray) -> pa.Array:
    entries, _, lengths = arrays.ListCutter(None).cut(times)
    seconds = arrays.seconds(entries)[0]
    moved = np.where(seconds > 0, seconds + np.repeat(shifts, lengths), seconds)
    return pa.LargeListArray.from_arrays(arrays.offsets_of(lengths), pa.array(moved))


def rescore(record: RunRecord, rows: pa.Table) -> tuple[Scored, list[list[Importance]], int]:
    """The scores of as many leading rows as there is time for, each task's importances, and the rows behind those."""
    config = record.config
    groups = feature_groups(record.config)

    def score(count: int, shuffled: Sequence[list[str]] = ([],)) -> tuple[Scored, float]:
        start = time.perf_counter()
        scored = record.score(Permuted(rows[:count], shuffled, config))
        return scored, len(scored.rows) / (time.perf_counter() - start)

    def affordable(count: float) -> int:
        # A power of two, so that noise in the timing rarely changes the page.
        return min(max(1 << int(np.log2(max(count, 1))), _FEWEST_ROWS), len(rows))

    score(1)  # loads the model
    plain, rate = score(affordable(score(_FEWEST_ROWS)[1] * _SAMPLE_SECONDS))
    count = min(affordable(min(rate * _IMPORTANCE_SECONDS, _MOST_SCORES) / len(groups)), len(plain.rows))
    shuffled = score(count, [columns for _, columns in groups])[0]
    by_task = []
    for index, task in enumerate(record.tasks):
        before = plain.task(index, slice(count))
        (first, second) = compared_by(task)
        found = []
        for number, (name, _) in enumerate(groups):
            after = shuffled.task(index, slice(number * count, (number + 1) * count))
            if lost := difference(task, *((after, before) if first.kind.higher_is_better else (before, after))):
                good, bad = (second.kind.goodness(second.measure(task, rows) or 0) for rows in (before, after))
                found.append(Importance(name, lost, good - bad))
        by_task.append(sorted(found, key=lambda entry: -entry.lost.difference))
    return plain, by_task, count
