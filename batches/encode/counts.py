"""Tallies of the IDs that found no row of their own, and of missing values."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import is_list, is_text


@dataclass
class IdCounts:
    ids: int = 0
    unseen: int = 0
    out_of_range: int = 0
    smallest: int | None = None  # of the integers out of range
    largest: int | None = None
    future: int = 0  # under a column of event times: the events dropped for being later than their row
    rows: int = 0  # this and `missing` are counted only where rows are scored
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
        self.smallest, self.largest = min(extremes, default=None), max(extremes, default=None)


def count_missing(total: dict[str, IdCounts], columns: Mapping[str, pa.Array]) -> None:
    """Null, NaN, empty text and empty lists."""
    for column, array in columns.items():
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        missing = array.null_count
        kind = array.type
        if pa.types.is_floating(kind):
            missing += pc.is_nan(array).true_count
        elif is_list(kind) or is_text(kind):
            missing += pc.equal((pc.list_value_length if is_list(kind) else pc.binary_length)(array), 0).true_count
        total.setdefault(column, IdCounts()).add(IdCounts(rows=len(array), missing=missing))


def add_counts(total: dict[str, IdCounts], more: dict[str, IdCounts]) -> None:
    for column, counts in more.items():
        total.setdefault(column, IdCounts()).add(counts)
