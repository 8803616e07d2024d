"""Counts the IDs that have no table row of their own, and the missing values, for warnings about the data."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import is_list, is_text


@dataclass
class IdCounts:
    """What the encoder counted in one column.

    Attributes:
        ids: The IDs that were present.
        unseen: The IDs that were not in the vocabulary.
        out_of_range: The IDs that were outside the table's or the feature's range.
        smallest: The smallest integer among those out of range.
        largest: The largest integer among those out of range.
        future: For a column of event times, the events that were dropped for being later than their row.
        rows: The rows that were read. They are counted only when rows are scored.
        missing: The rows among those that had no value.
    """

    ids: int = 0
    unseen: int = 0
    out_of_range: int = 0
    smallest: int | None = None
    largest: int | None = None
    future: int = 0
    rows: int = 0
    missing: int = 0

    def add(self, other: "IdCounts") -> None:
        self.ids += other.ids
        self.unseen += other.unseen
        self.out_of_range += other.out_of_range
        self.future += other.future
        self.rows += other.rows
        self.missing += other.missing
        extremes = [
            value for value in (self.smallest, self.largest, other.smallest, other.largest) if value is not None
        ]
        self.smallest = min(extremes, default=None)
        self.largest = max(extremes, default=None)


def count_missing(total: dict[str, IdCounts], columns: Mapping[str, pa.Array]) -> None:
    """Adds each column's rows and missing values to `total`. Null, NaN, empty text and empty lists are missing."""
    for column, array in columns.items():
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        missing = array.null_count
        kind = array.type
        if pa.types.is_floating(kind):
            missing += pc.is_nan(array).true_count
        elif is_list(kind):
            missing += pc.equal(pc.list_value_length(array), 0).true_count
        elif is_text(kind):
            missing += pc.equal(pc.binary_length(array), 0).true_count
        total.setdefault(column, IdCounts()).add(IdCounts(rows=len(array), missing=missing))


def add_counts(total: dict[str, IdCounts], more: dict[str, IdCounts]) -> None:
    for column, counts in more.items():
        total.setdefault(column, IdCounts()).add(counts)
