"""What each column holds, from one bounded pass, with a sample of the rows for closer looks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.ids import real_ids
from jagline.batches.features.registry import feature_of
from jagline.batches.planning.splits import Selection
from jagline.batches.schema.counter import KeyCounter
from jagline.batches.sources.base import Source
from jagline.configs.data import FeatureConfig
from jagline.trainer import text
from jagline.trainer.evaluation.sampling import Reservoir, read_chunks

_COUNTED_KEYS = 24_000_000  # over all columns
_SAMPLED_ROWS = 200_000
_TOP_VALUES = 5


@dataclass
class Values:
    """A column's values, or a list column's entries, as the encoders tell them apart."""

    array: pa.Array
    keys: np.ndarray
    present: np.ndarray  # not null, NaN, empty text or padding
    lengths: np.ndarray | None  # per row of a list column
    is_time: bool = False

    @staticmethod
    def of(column: pa.Array | pa.ChunkedArray, feature: FeatureConfig | None) -> "Values":
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        lengths = None
        if arrays.is_list(array.type):
            array, _, lengths = arrays.ListCutter(None).cut(array)
        keys, present, _ = real_ids(array, feature or FeatureConfig())
        present = np.ones(len(keys), bool) if present is None else present
        return Values(array, keys, present, lengths, _is_time(array.type, feature))

    def amounts(self) -> np.ndarray:
        """Returns the numbers in their own type, or times in seconds."""
        return (arrays.seconds if self.is_time else arrays.numbers)(self.array)[0]

    def numbers(self) -> np.ndarray | None:
        """Returns the values as floats, with NaN for what is missing or infinite, or None if they are text."""
        if arrays.is_text(self.array.type):
            return None
        values = self.amounts().astype(np.float64)
        return np.where(self.present & np.isfinite(values), values, np.nan)

    def spelled(self, amount: float) -> str:
        """Returns one of the `numbers` as text."""
        return spelled_time(amount) if self.is_time else text.spelled(int(amount) if amount.is_integer() else amount)

    def real_lengths(self) -> np.ndarray:
        """Returns how many values are present in each row."""
        if self.lengths is None:
            return self.present.astype(np.int64)
        return np.diff(arrays.offsets_of(self.present)[arrays.offsets_of(self.lengths)])

    def spelling(self, index: int) -> str:
        """Returns the value at this index as text."""
        if self.is_time:  # Python's own times end with the year 9999
            return spelled_time(arrays.seconds(self.array[index : index + 1])[0][0])
        value = self.array[index : index + 1]
        return text.spelled((value.cast(pa.large_binary()) if arrays.is_text(value.type) else value)[0].as_py())


def _is_time(kind: pa.DataType, feature: FeatureConfig | None) -> bool:
    counts_seconds = (
        pa.types.is_integer(kind) and feature and feature.type and feature_of("", feature).value_kind == "time"
    )
    return bool(pa.types.is_timestamp(kind) or counts_seconds)


def spelled_time(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")


class ColumnSurvey:
    """Tallies one column's nulls, lengths, range and distinct values, a chunk at a time."""

    def __init__(self, kind: pa.DataType, feature: FeatureConfig | None, capacity: int) -> None:
        self.kind = kind
        self.feature = feature
        self.is_list = arrays.is_list(kind)
        self._is_time = _is_time(kind.value_type if self.is_list else kind, feature)
        self.rows = 0
        self.nulls = 0
        self.values = 0
        self._capacity = capacity
        self._buffered = 0
        self.lengths: list[int] = []  # the least and the most
        self.extremes: list[Any] = []  # the smallest value and the largest
        self.counter = None if self.is_list and pa.types.is_floating(kind.value_type) else KeyCounter(capacity)

    def add(self, array: pa.Array) -> None:
        values = Values.of(array, self.feature)
        lengths = values.real_lengths()
        self.rows += len(array)
        self.nulls += int(np.count_nonzero(lengths == 0))
        self.values += int(lengths.sum())
        self.lengths = _span(self.lengths, lengths)
        if self.counter is not None:
            self.counter.add(values.keys[values.present])
            self._buffered += len(values.keys)
            if self._buffered > self._capacity:  # with thousands of columns, the counters' own buffers are too large
                self.counter.counts()
                self._buffered = 0
        if not arrays.is_text(values.array.type):
            amounts = values.amounts()[values.present]
            self.extremes = _span(self.extremes, amounts[np.isfinite(amounts)])

    def summary(self, sample: pa.ChunkedArray) -> dict[str, Any]:
        """Returns the column's figures for `inspect`. Its frequent values are spelled as they are in `sample`."""
        extremes = [spelled_time(end) for end in self.extremes] if self._is_time else self.extremes
        return {
            "nulls": self.nulls,
            "null_share": self.nulls / self.rows if self.rows else None,
            "distinct": None if self.counter is None else self.counter.distinct,
            "distinct_exact": self.counter is not None and self.counter.exact,
            "lengths": (
                {"min": self.lengths[0], "mean": self.values / self.rows, "max": self.lengths[1]}
                if self.is_list and self.rows
                else None
            ),
            "min": extremes[0] if extremes else None,
            "max": extremes[1] if extremes else None,
            "top": self._top(sample),
        }

    def _top(self, sample: pa.ChunkedArray) -> list[dict[str, Any]]:
        if self.counter is None:
            return []
        keys, counts = self.counter.counts()
        values = Values.of(sample, self.feature)
        top = []
        for index in np.argsort(-counts, kind="stable")[:_TOP_VALUES]:
            # Only keys are counted. A value that is too rare to be in the sample has no spelling, and goes unlisted.
            holders = (values.keys == keys[index]) & values.present
            if holders.any():
                count = int(counts[index])
                top.append(
                    {"value": values.spelling(int(holders.argmax())), "count": count, "share": count / self.values}
                )
        return top


def _span(span: list[Any], values: np.ndarray) -> list[Any]:
    """Returns the smallest and the largest among an earlier `span` and `values`, or nothing if both are empty."""
    ends = [*span, values.min().item(), values.max().item()] if len(values) else span
    return [min(ends), max(ends)] if ends else []


@dataclass
class Survey:
    source: Source
    rows: int  # that were read
    columns: dict[str, ColumnSurvey]
    sample: pa.Table

    def values(self, column: str) -> Values:
        return Values.of(self.sample[column], self.columns[column].feature)


def survey(source: Source, features: Mapping[str, FeatureConfig], row_limit: int) -> Survey:
    """Surveys every column of `source`, in one pass over at most `row_limit` rows."""
    capacity = min(max(_COUNTED_KEYS // max(len(source.schema), 1), 10_000), 4_000_000)
    by_spelling = {source.find(column): feature for column, feature in features.items()}
    columns = {field.name: ColumnSurvey(field.type, by_spelling.get(field.name), capacity) for field in source.schema}
    if not columns:
        return Survey(source, source.rows, columns, pa.table({}))
    reservoir = Reservoir(source.schema, _SAMPLED_ROWS)
    rows = 0
    for chunk, numbers in read_chunks(Selection.everything(source), list(columns), row_limit):
        for name, column in columns.items():
            column.add(chunk.column(name))
        reservoir.add(chunk, numbers)
        rows += len(numbers)
    return Survey(source, rows, columns, reservoir.table())
