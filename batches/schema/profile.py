"""One streaming pass over the training rows: counts, samples, nulls and list lengths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError, ListCutter
from jagline.batches.encode.ids import real_ids
from jagline.batches.features.labels.profile import LabelProfile
from jagline.batches.features.registry import feature_of
from jagline.batches.planning.plan import DataPlan, RowRange
from jagline.batches.planning.reading import RowGroupReader, located
from jagline.batches.schema.counter import KeyCounter
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.configs.common.hashing import salted, uniform
from jagline.configs.data import FeatureConfig

_SAMPLED_ROWS = 200_000
_SAMPLED_LISTS = 4096
_SAMPLED_ENTRIES = 4096
_SAMPLE_SALT = 11


class ColumnProfile:
    """`capacity` bounds the distinct IDs counted; 0 counts none. For a list column, values are its entries."""

    def __init__(self, kind: pa.DataType, feature: FeatureConfig, capacity: int) -> None:
        self.is_list = arrays.is_list(kind)
        self.value_type = kind.value_type if self.is_list else kind
        self.rows = self.values = self.missing = 0
        self.minimum, self.maximum = np.inf, -np.inf
        self.whole = True
        self.rising = self.falling = 0  # neighbouring values, within a list or from row to row
        self.shortest, self.longest = np.inf, 0  # of the lists that are not empty
        self.length_signature = 0  # equal for two columns whose lengths agree in every row
        self.counter = KeyCounter(capacity) if capacity else None
        self._kind, self._feature = kind, feature
        typed = feature_of("column", feature) if feature.type else None
        self._numeric = not arrays.is_text(self.value_type) or (typed is not None and typed.value_kind == "number")
        self._holds_ids = typed is not None and typed.table is not None
        self._samples_text = not self._numeric and typed is not None and typed.ordered
        self._samples: list[pa.Array] = []

    def add(self, array: pa.Array, row_ids: np.ndarray, draws: np.ndarray) -> None:
        """`draws` is uniform in [0, all rows) per row, and decides which rows are sampled."""
        self.rows += len(array)
        entries, lengths = array, None
        if self.is_list:
            entries, lengths, _ = ListCutter(None).cut(array)
            self.shortest = min(self.shortest, lengths[lengths > 0].min(initial=1 << 62))
            self.longest = max(self.longest, int(lengths.max(initial=0)))
            signature = (salted(row_ids, _SAMPLE_SALT + 1) * lengths.astype(np.uint64)).sum()
            self.length_signature = (self.length_signature + int(signature)) % 2**64
        try:
            present = self._add_numbers(entries, lengths) if self._numeric else None
            if self.counter is not None and (self.whole or self._holds_ids):
                keys, present, _ = real_ids(entries, self._feature)
                self.counter.add(keys.copy() if present is None else keys[present])
        except BadValueError as error:
            error.row = error.row if lengths is None else arrays.row_of_entry(error.row, lengths)
            raise
        found = len(entries) if present is None else int(np.count_nonzero(present))
        self.values += found
        self.missing += len(entries) - found
        if self._numeric or self._samples_text:
            sample = array.filter(draws < (_SAMPLED_LISTS if self.is_list else _SAMPLED_ROWS))
            if self._samples_text:
                self._samples.append(sample.cast(self._kind))
            elif self.is_list:
                values, kept, _ = ListCutter(_SAMPLED_ENTRIES).cut(sample)
                self._samples.append(pa.LargeListArray.from_arrays(arrays.offsets_of(kept), _as_floats(values)))
            else:
                self._samples.append(_as_floats(sample))

    def sample(self) -> pa.Array:
        """Rows drawn evenly from the column: numbers as float64, and text as it is."""
        return pa.concat_arrays(self._samples)

    def sampled_values(self) -> np.ndarray:
        sample = self.sample()
        values = arrays.floats(sample.flatten() if self.is_list else sample)
        return np.asarray(values[~np.isnan(values)])

    def _add_numbers(self, entries: pa.Array, lengths: np.ndarray | None) -> np.ndarray | None:
        values, present = arrays.numbers(entries)
        if values.dtype.kind == "f":
            arrays.floats(entries)  # refuses infinity
            self.whole = self.whole and bool((values == np.trunc(values)).all())
        if len(found := values if present is None else values[present]):
            self.minimum, self.maximum = min(self.minimum, found.min().item()), max(self.maximum, found.max().item())
        neighbours = np.ones(max(len(values) - 1, 0), bool) if present is None else present[1:] & present[:-1]
        if lengths is not None:
            ends = np.cumsum(lengths[lengths > 0])[:-1]
            neighbours[ends - 1] = False
            neighbours &= (values[1:] > 0) & (values[:-1] > 0)  # padding says nothing of the order
        self.rising += int(np.count_nonzero((values[1:] > values[:-1]) & neighbours))
        self.falling += int(np.count_nonzero((values[1:] < values[:-1]) & neighbours))
        return present


def _as_floats(values: pa.Array) -> pa.Array:
    return pa.array(arrays.floats(values).astype(np.float64))


@dataclass
class Profile:
    rows: int
    columns: dict[str, ColumnProfile]
    labels: dict[str, LabelProfile]


def read_profile(plan: DataPlan, columns: Mapping[str, ColumnProfile], labels: list[str], row_limit: int) -> Profile:
    """Fills `columns` from the plan's rows, or from about `row_limit` of them, spread over its row groups."""
    source = plan.selection.source
    profile = Profile(0, dict(columns), {label: LabelProfile() for label in labels})
    names = {name: source.require(name) for name in [*columns, *labels]}
    for row_range, rows, kept in selected_rows(plan, list(names.values()), row_limit):
        row_ids = kept + row_range.first_row_id
        draws = uniform(row_ids, _SAMPLE_SALT) * min(plan.rows, row_limit)
        for name, spelling in names.items():
            try:
                if name in columns:
                    columns[name].add(rows.column(spelling), row_ids, draws)
                if name in profile.labels:
                    profile.labels[name].add(rows.column(spelling))
            except BadValueError as error:
                error.column = name
                raise located(error, source, row_range.row_group, (kept + row_range.start).tolist()) from None
        profile.rows += len(kept)
    return profile


def selected_rows(
    plan: DataPlan, columns: list[str], row_limit: int
) -> Iterator[tuple[RowRange, pa.RecordBatch, np.ndarray]]:
    """Each microshard's selected rows, with their places in it."""
    selection, row_ranges = plan.selection, plan.row_ranges
    if plan.rows > row_limit:
        leases = DataPlan(selection, min(plan.window_rows, row_limit), shuffle=True).leases(0)
        row_ranges = sorted(
            (row_range for lease in leases if lease.start < row_limit for row_range in lease.row_ranges),
            key=lambda row_range: row_range.first_row_id,
        )
    columns = list(dict.fromkeys([*columns, *filter(None, [selection.column])]))
    for row_group, group_ranges in groupby(row_ranges, lambda row_range: row_range.row_group):
        reader = RowGroupReader(selection.source, row_group, columns, plan.range_rows)
        try:
            for row_range in group_ranges:
                rows = reader.read(row_range.start, row_range.rows)
                mask = selection.mask(row_range.first_row_id, rows)
                yield (
                    (row_range, rows, np.arange(row_range.rows))
                    if mask is None
                    else (row_range, rows.filter(mask), np.flatnonzero(mask))
                )
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise
