"""An entry of `sequences`: parallel lists, as events with the newest first."""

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
    """Each member encodes its own column's entries. `row_time` is the column that event times are relative to."""

    def __init__(self, name: str, config: SequenceConfig, members: Sequence[Feature], row_time: str | None) -> None:
        self.name = name
        self.config = config
        self._row_time = str(row_time)
        self._ids = [member for member in members if member.table]
        self._numbers = [member for member in members if not member.table]
        trimmed = [] if config.keep_padding else self._ids
        self._padded = [member for member in trimmed if member.config.padding_below is not None]
        self._max_length = config.max_length or DEFAULT_MAX_LENGTH

    def inputs(self) -> list[InputColumn]:
        """The raw columns that it reads beyond its members'."""
        event_times = self.config.times
        return [InputColumn(event_times, "time", True), InputColumn(self._row_time, "time")] if event_times else []

    def spec(self, embedding: EmbeddingConfig) -> SequenceSpec:
        tables = tuple(str(member.table) for member in self._ids)
        for table in tables:
            if hash_stacks(embedding.table(table)) > 1:
                raise UserError(f"Table {table!r} serves the sequence {self.name!r}, so its hash_rounds must be 1.")
        ids, numbers = (tuple(member.column for member in members) for members in (self._ids, self._numbers))
        timed = self.config.times is not None
        ordered = self.config.newest != "unknown"
        return SequenceSpec(self.name, ids, tables, numbers, self._max_length, timed, ordered)

    def encode(self, rows: Rows) -> Ragged:
        config = self.config
        members = [*self._ids, *self._numbers]
        cutter = arrays.ListCutter(self._max_length, from_end=config.newest != "first")
        value_columns = [member.column for member in members]
        cuts = {}
        for column, lists in self._without_padding(rows, [*value_columns, *filter(None, [config.times])]).items():
            with reading(column):
                cuts[column] = cutter.cut(lists)
                if not config.ragged:
                    first = next(iter(cuts))
                    check_parallel(cuts[column][2], cuts[first][2], first)
        lengths = np.maximum.reduce([cuts[column][1] for column in value_columns or cuts])
        offsets = arrays.offsets_of(lengths)

        def aligned(values: np.ndarray, kept: np.ndarray, filler: int) -> np.ndarray:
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

        count = int(offsets[-1])
        ids = arrays.side_by_side([events(member, MISSING) for member in self._ids], count, rows.id_type)
        numbers = arrays.side_by_side([events(member, 0) for member in self._numbers], count, np.float32)
        buckets = np.zeros(count, np.uint8)
        if config.times:
            entries, kept, _ = cuts[config.times]
            buckets = aligned(self._time_buckets(rows, entries, kept), kept, 0)
        return Ragged(offsets, {"ids": ids, "numbers": numbers, "time_buckets": buckets})

    def describe(self) -> str:
        config = self.config
        order = f"newest {config.newest}"
        if config.newest == "unknown":
            order = f"newest end unknown (set sequences.{self.name}.newest)"
        return f"up to {config.max_length} events, {order}" + (f", with times from {config.times}" * bool(config.times))

    def _without_padding(self, rows: Rows, columns: list[str]) -> dict[str, pa.Array]:
        """The lists, less the runs at their ends in which every padded column holds padding."""
        lists = {column: rows[column] for column in columns}
        if not self._padded or not all(arrays.is_list(array.type) for array in lists.values()):
            return lists
        parts = {column: arrays.list_parts(array) for column, array in lists.items()}
        lengths = parts[self._padded[0].column][2]
        parallel = np.logical_and.reduce([own == lengths for _, _, own in parts.values()])
        lengths = lengths * parallel  # a row whose lists differ in length stays as it is
        offsets = arrays.offsets_of(lengths)
        real = np.zeros(offsets[-1], bool)
        for member in self._padded:
            entries, starts, _ = parts[member.column]
            with reading(member.column, parts[member.column][2]):
                present = real_ids(entries, member.config)[1]
            if present is None:
                return lists
            real |= present[arrays.ranges(starts, lengths)]
        places = np.append(np.flatnonzero(real), 0)
        first, stop = (np.searchsorted(places[:-1], bounds) for bounds in (offsets[:-1], offsets[1:]))
        kept = np.where(stop > first, places[stop - 1] + 1 - places[first], 0)
        if np.array_equal(kept, lengths):
            return lists
        skipped = np.where(stop > first, places[first] - offsets[:-1], 0)
        for column, (entries, starts, own) in parts.items():
            counts = np.where(parallel, kept, own)
            index = arrays.ranges(starts + skipped, counts)
            lists[column] = pa.LargeListArray.from_arrays(arrays.offsets_of(counts), entries.take(index))
        return lists

    def _time_buckets(self, rows: Rows, entries: pa.Array, lengths: np.ndarray) -> np.ndarray:
        with reading(self._row_time):
            now, known = arrays.seconds(rows[self._row_time])
        with reading(self.config.times, lengths):
            buckets = times.time_buckets(np.repeat(now, lengths), arrays.seconds(entries)[0])
        return buckets if known is None else buckets * np.repeat(known, lengths)
