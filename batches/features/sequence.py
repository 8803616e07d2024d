"""Encodes an entry of `sequences`: parallel list columns become events, with the newest first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays, times
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.ids import MISSING, real_ids
from jagline.batches.features.base import Feature
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import Rows, check_parallel, reading
from jagline.configs.common.errors import UserError
from jagline.configs.data import SequenceConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import SequenceSpec, hash_stacks

DEFAULT_MAX_LENGTH = 256


class EventSequence:
    """Lines up the lists of several features, its members, each of which encodes the entries of its own column.

    `row_time` names the column with each row's own time, from which the ages of its events are counted.
    """

    def __init__(self, name: str, config: SequenceConfig, members: Sequence[Feature], row_time: str | None) -> None:
        self.name = name
        self.config = config
        self._row_time = str(row_time)
        self._ids = [member for member in members if member.table]
        self._numbers = [member for member in members if not member.table]
        # These members' padding is cut from both ends of the lists.
        self._padded = [
            member for member in self._ids if member.config.padding_below is not None and not config.keep_padding
        ]
        self._max_length = config.max_length or DEFAULT_MAX_LENGTH

    def inputs(self) -> list[InputColumn]:
        """Returns the columns of times that the sequence reads besides its members' columns."""
        if not self.config.times:
            return []
        return [InputColumn(self.config.times, "time", listed=True), InputColumn(self._row_time, "time")]

    def spec(self, embedding: EmbeddingConfig) -> SequenceSpec:
        tables = tuple(str(member.table) for member in self._ids)
        for table in tables:
            if hash_stacks(embedding.table(table)) > 1:
                raise UserError(f"Table {table!r} serves the sequence {self.name!r}, so its hash_rounds must be 1.")
        return SequenceSpec(
            name=self.name,
            id_columns=tuple(member.column for member in self._ids),
            tables=tables,
            number_columns=tuple(member.column for member in self._numbers),
            max_length=self._max_length,
            timed=self.config.times is not None,
            ordered=self.config.newest != "unknown",
        )

    def encode(self, rows: Rows) -> Ragged:
        config = self.config
        value_columns = [member.column for member in [*self._ids, *self._numbers]]
        cuts = self._cut_lists(rows, [*value_columns, config.times] if config.times else value_columns)
        lengths = np.maximum.reduce([cuts[column].kept for column in value_columns or cuts])
        offsets = arrays.offsets_of(lengths)

        def aligned(values: np.ndarray, kept: np.ndarray, filler: int) -> np.ndarray:
            """Pads or cuts each row's entries to its number of events. They differ only in a ragged sequence."""
            if np.array_equal(kept, lengths):
                return values
            shared = np.minimum(kept, lengths)
            result = np.full(offsets[-1], filler, values.dtype)
            result[arrays.ranges(offsets[:-1], shared)] = values[arrays.ranges(arrays.offsets_of(kept)[:-1], shared)]
            return result

        def events(member: Feature, filler: int) -> np.ndarray:
            entries, kept, _ = cuts[member.column]
            with reading(member.column, kept):
                return aligned(member.encode_events(entries, kept, rows), kept, filler)

        event_count = int(offsets[-1])
        ids = arrays.side_by_side([events(member, MISSING) for member in self._ids], event_count, rows.id_type)
        numbers = arrays.side_by_side([events(member, 0) for member in self._numbers], event_count, np.float32)
        buckets = np.zeros(event_count, np.uint8)
        if config.times:
            entries, kept, _ = cuts[config.times]
            buckets = aligned(self._time_buckets(rows, entries, kept), kept, 0)
        return Ragged(offsets, {"ids": ids, "numbers": numbers, "time_buckets": buckets})

    def describe(self) -> str:
        config = self.config
        order = f"newest {config.newest}"
        if config.newest == "unknown":
            order = f"newest end unknown (set sequences.{self.name}.newest)"
        with_times = f", with times from {config.times}" if config.times else ""
        return f"up to {config.max_length} events, {order}{with_times}"

    def _cut_lists(self, rows: Rows, columns: list[str]) -> dict[str, arrays.CutLists]:
        """Returns each column's newest entries, with the newest first."""
        cutter = arrays.ListCutter(self._max_length, from_end=self.config.newest != "first")
        first_column = columns[0]
        cuts = {}
        for column, lists in self._without_padding(rows, columns).items():
            with reading(column):
                cuts[column] = cutter.cut(lists)
                if not self.config.ragged:
                    check_parallel(cuts[column].lengths, cuts[first_column].lengths, first_column)
        return cuts

    def _without_padding(self, rows: Rows, columns: list[str]) -> dict[str, pa.Array]:
        """Returns the lists without the leading and trailing events in which every padded column holds padding."""
        lists = {column: rows[column] for column in columns}
        if not self._padded or not all(arrays.is_list(array.type) for array in lists.values()):
            return lists
        parts = {column: arrays.list_parts(array) for column, array in lists.items()}
        lengths = parts[self._padded[0].column].lengths
        # A row whose lists differ in length is left as it is.
        is_parallel = np.logical_and.reduce([part.lengths == lengths for part in parts.values()])
        lengths = np.where(is_parallel, lengths, 0)
        offsets = arrays.offsets_of(lengths)
        is_real = np.zeros(offsets[-1], bool)
        for member in self._padded:
            part = parts[member.column]
            with reading(member.column, part.lengths):
                present = real_ids(part.entries, member.config).present
            if present is None:
                return lists
            is_real |= present[arrays.ranges(part.starts, lengths)]
        # Each row's real events are `real_events[first:stop]`. The extra entry keeps an empty range's indices valid.
        real_events = np.append(np.flatnonzero(is_real), 0)
        first = np.searchsorted(real_events[:-1], offsets[:-1])
        stop = np.searchsorted(real_events[:-1], offsets[1:])
        kept = np.where(stop > first, real_events[stop - 1] + 1 - real_events[first], 0)
        if np.array_equal(kept, lengths):
            return lists
        leading_padding = np.where(stop > first, real_events[first] - offsets[:-1], 0)
        for column, part in parts.items():
            counts = np.where(is_parallel, kept, part.lengths)
            index = arrays.ranges(part.starts + leading_padding, counts)
            lists[column] = pa.LargeListArray.from_arrays(arrays.offsets_of(counts), part.entries.take(index))
        return lists

    def _time_buckets(self, rows: Rows, entries: pa.Array, lengths: np.ndarray) -> np.ndarray:
        """Returns the bucket of each event's age, or 0 where the event or its row has no time."""
        with reading(self._row_time):
            row_seconds, known = arrays.seconds(rows[self._row_time])
        with reading(self.config.times, lengths):
            buckets = times.time_buckets(np.repeat(row_seconds, lengths), arrays.seconds(entries)[0])
        return buckets if known is None else buckets * np.repeat(known, lengths)
