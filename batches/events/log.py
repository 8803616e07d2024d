"""Checks a raw log, and copies it to Parquet in one fixed form for DuckDB to sort.

The copy's columns have fixed names, so no name or value from the user's data ever appears in a query.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import BadValueError, floats, is_list, numbers
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.rows import reading
from jagline.batches.keys.hashing import mix
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig

# A hash shuffles a user's events of one time, so that training learns no order from how the rows are stored.
EVENT_ORDER = "time, tie"
_CHUNK_ROWS = 1 << 16
_LARGEST_WEIGHT = 1e30


class RoleColumns(NamedTuple):
    user: str
    item: str
    time: str | None  # A log need not have times.


def role_columns(events: EventsConfig) -> RoleColumns:
    """Returns the names of the user, item and time columns, and raises `UserError` if a required one is unset."""
    for role, column in {"user": events.user, "item": events.item}.items():
        if column is None:
            raise UserError(f"A log needs its {role} column. Name it with --{role}, or with events.{role}.")
    return RoleColumns(str(events.user), str(events.item), events.time)


class EventLog:
    """A source of events, whose columns have been checked.

    Its copy has `user_key` and `item_key` (canonical keys), `time`, `tie`, `part`, the IDs as given in `user` and
    `item`, and the `extras` as `x0`, `x1` and so on. Without a time column, every time is 0. With a type or a weight
    it also has `type`, `type_key`, `weight` and `is_target`, which marks the events that are to be predicted.
    """

    def __init__(self, source: Source, events: EventsConfig, extras: Sequence[str] = ()) -> None:
        self.source = source
        user, item, time = role_columns(events)
        self.user = source.require(user)
        self.item = source.require(item)
        self.time = time and source.require(time)
        self.type = events.type and source.require(events.type)
        self.weight = events.weight and source.require(events.weight)
        self.extras = list(map(source.require, extras))
        self.targets = events.target or []
        self._roles = [name for name in (self.user, self.item, self.time, self.type, self.weight) if name]
        if twice := [name for name in self._roles if self._roles.count(name) > 1]:
            raise UserError(
                f"The user, item, time, type and weight must be different columns of {source.name}, but {twice[0]!r} "
                "is named twice."
            )
        for column in self._roles:
            if is_list(source.schema.field(column).type):
                raise UserError(f"Column {column!r} of {source.name} holds lists. A log has one row per event.")

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.source.schema.names if name not in self._roles]

    @property
    def event_columns(self) -> list[str]:
        """The copy's columns that tell one kind of event from another, if the log has kinds."""
        return ["type_key", "weight", "is_target"] if self.type or self.weight else []

    @property
    def time_type(self) -> pa.DataType | None:
        """The type of the times if they are timestamps, and None if they are plain numbers."""
        if self.time is None:
            return None
        kind = self.source.schema.field(self.time).type
        return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else None

    def copy_to(self, path: Path, part: int = 0, rank: int = 0, ranks: int = 1, items_needed: bool = True) -> int:
        """Writes this rank's share of the row groups, and returns how many guests' rows it has left out.

        A guest's row has no user. Unless `items_needed`, a row with no item stands for a user with no event.
        """
        source = self.source
        names = list(dict.fromkeys([*self._roles, *self.extras]))
        no_rows = pa.RecordBatch.from_pylist([], pa.schema(map(source.schema.field, names)))
        schema = self._copied(no_rows, part, items_needed=True).schema
        guests = 0
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for group in source.row_groups[rank::ranks]:
                start = 0
                for chunk in source.read(group, names, _CHUNK_ROWS):
                    row_numbers = np.arange(start, start + len(chunk))
                    start += len(chunk)
                    _, has_user = canonical_keys(chunk[self.user])
                    if has_user is not None:
                        guests += int(np.count_nonzero(~has_user))
                        chunk = chunk.filter(has_user)
                        row_numbers = row_numbers[has_user]
                    try:
                        writer.write_batch(self._copied(chunk, part, items_needed).cast(schema, safe=False))
                    except BadValueError as error:
                        raise located(error, source, group, row_numbers.tolist()) from None
        return guests

    def _copied(self, rows: pa.RecordBatch, part: int, items_needed: bool) -> pa.RecordBatch:
        users, _ = canonical_keys(rows[self.user])
        items, has_item = canonical_keys(rows[self.item])
        times, has_time = self._times(rows[self.time]) if self.time else (np.zeros(len(rows), np.int64), None)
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
        if self.event_columns:
            columns |= self._type_and_weight_columns(rows)
        if self.type:  # A view and a purchase of one item are two events, and not one that was logged twice.
            columns["tie"] = mix(columns["tie"] + columns["type_key"].view(np.uint64))
        return pa.record_batch(columns | {f"x{index}": rows[name] for index, name in enumerate(self.extras)})

    def _type_and_weight_columns(self, rows: pa.RecordBatch) -> dict[str, Any]:
        types = rows[self.type] if self.type else pa.nulls(len(rows), pa.large_string())
        keys = type_keys(types)
        weights = np.full(len(rows), np.nan, np.float32)
        if self.weight:
            weights = event_weights(rows[self.weight], self.weight)
        is_target = ~(weights <= 0)  # Unlike `weights > 0`, this is true for a missing weight.
        if self.type:
            is_target &= np.isin(keys, type_keys(self.targets))
        return {"type": types.cast(pa.large_string()), "type_key": keys, "weight": weights, "is_target": is_target}

    def _times(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the times and which are present. Timestamps become microseconds, and numbers keep their unit."""
        values, present = numbers(array.cast(self.time_type, safe=False) if self.time_type else array)
        if values.dtype.kind != "f":
            return values.astype(np.int64), present
        infinite = np.isinf(values)
        if infinite.any():
            problem = "the time is infinite. Correct it, or drop such rows."
            raise BadValueError(problem, int(infinite.argmax()), self.time)
        return values.astype(np.float64), present


def event_weights(array: pa.Array, column: str) -> np.ndarray:
    """Returns the weights as float32, with NaN for a missing one."""
    with reading(column):
        return np.clip(floats(array), -_LARGEST_WEIGHT, _LARGEST_WEIGHT).astype(np.float32)


def type_keys(types: pa.Array | Sequence[str]) -> np.ndarray:
    """Returns a key for each event type, ignoring case and surrounding blanks. A missing type has the key 0."""
    types = types if isinstance(types, pa.Array) else pa.array(types, pa.large_string())
    keys, present = canonical_keys(pc.utf8_lower(pc.utf8_trim_whitespace(types.cast(pa.large_string()))))
    return np.where(True if present is None else present, mix(keys + np.uint64(1)), 0).astype(np.uint64).view(np.int64)


def _refuse_missing(present: np.ndarray | None, role: str, column: str | None) -> None:
    if present is not None and not present.all():
        problem = f"the event has no {role}. Fill it in, or drop such rows."
        raise BadValueError(problem, int(present.argmin()), column)
