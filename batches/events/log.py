"""A raw log, checked and copied to Parquet in one fixed form, for DuckDB to sort and window.

The copy's columns have names of ours, so no name or value of the user's ever stands in a query.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import BadValueError, is_list, numbers
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.common.hashing import mix
from jagline.configs.events import EventsConfig

# A hash shuffles a user's events of one time, so that training learns no order from how the rows are stored.
EVENT_ORDER = "time, tie"
_CHUNK_ROWS = 1 << 16


def role_columns(events: EventsConfig) -> list[str]:
    """The names of the user, item and time columns."""
    roles = {"user": events.user, "item": events.item, "time": events.time}
    for role, column in roles.items():
        if column is None:
            raise UserError(f"A log needs its {role} column. Name it with --{role}, or with events.{role}.")
    return list(map(str, roles.values()))


class EventLog:
    """A source of events, whose columns have been checked.

    Its copy has `user_key` and `item_key` (canonical keys), `time`, `tie`, `part`, the IDs as given in `user` and
    `item`, and the `extras` as `x0`, `x1` and so on.
    """

    def __init__(self, source: Source, events: EventsConfig, extras: Sequence[str] = ()) -> None:
        self.source = source
        self.user, self.item, self.time = map(source.require, role_columns(events))
        self.extras = list(map(source.require, extras))
        if len({self.user, self.item, self.time}) < 3:
            raise UserError(f"The user, the item and the time must be three different columns of {source.name}.")
        for column in (self.user, self.item, self.time):
            if is_list(source.schema.field(column).type):
                raise UserError(f"Column {column!r} of {source.name} holds lists. A log has one row per event.")

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.source.schema.names if name not in (self.user, self.item, self.time)]

    @property
    def time_type(self) -> pa.DataType | None:
        """The type of the times if they are timestamps, and None if they are plain numbers."""
        kind = self.source.schema.field(self.time).type
        return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else None

    def copy_to(self, path: Path, part: int = 0, rank: int = 0, ranks: int = 1, items_needed: bool = True) -> int:
        """Writes this rank's share of the row groups, less the guests' rows, and returns how many those were.

        A guest's row has no user. Without `items_needed`, a row with no item stands for a user with no event.
        """
        source = self.source
        names = list(dict.fromkeys([self.user, self.item, self.time, *self.extras]))
        empty = self._copied(pa.RecordBatch.from_pylist([], pa.schema(map(source.schema.field, names))), part, True)
        guests = 0
        with pq.ParquetWriter(path, empty.schema, use_dictionary=False) as writer:
            for group in source.row_groups[rank::ranks]:
                start = 0
                for chunk in source.read(group, names, _CHUNK_ROWS):
                    row_numbers = np.arange(start, start + len(chunk))
                    start += len(chunk)
                    if (has_user := canonical_keys(chunk[self.user])[1]) is not None:
                        guests += int(np.count_nonzero(~has_user))
                        chunk = chunk.filter(has_user)
                        row_numbers = row_numbers[has_user]
                    try:
                        writer.write_batch(self._copied(chunk, part, items_needed).cast(empty.schema, safe=False))
                    except BadValueError as error:
                        raise located(error, source, group, row_numbers.tolist()) from None
        return guests

    def _copied(self, rows: pa.RecordBatch, part: int, items_needed: bool) -> pa.RecordBatch:
        users, _ = canonical_keys(rows[self.user])
        items, has_item = canonical_keys(rows[self.item])
        times, has_time = self._times(rows[self.time])
        eventless = None if has_item is None else ~has_item
        if items_needed:
            _refuse_missing(has_item, "item", self.item)
        if has_time is not None and eventless is not None:
            has_time = has_time | eventless
        _refuse_missing(has_time, "time", self.time)
        columns = {
            "user_key": users,
            "item_key": pa.array(items, mask=eventless),
            "time": times,
            "tie": mix(mix(users) + items),
            "part": np.full(len(rows), part, np.int8),
            "user": rows[self.user],
            "item": rows[self.item],
        }
        return pa.record_batch(columns | {f"x{index}": rows[name] for index, name in enumerate(self.extras)})

    def _times(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
        """Timestamps become microseconds. Numbers stay as they are, since only their order may have a meaning."""
        values, present = numbers(array.cast(self.time_type, safe=False) if self.time_type else array)
        if values.dtype.kind != "f":
            return values.astype(np.int64), present
        if (infinite := np.isinf(values)).any():
            problem = "the time is infinite. Correct it, or drop such rows."
            raise BadValueError(problem, int(infinite.argmax()), self.time)
        return values.astype(np.float64), present


def _refuse_missing(present: np.ndarray | None, role: str, column: str) -> None:
    if present is not None and not present.all():
        problem = f"the event has no {role}. Fill it in, or drop such rows."
        raise BadValueError(problem, int(present.argmin()), column)
