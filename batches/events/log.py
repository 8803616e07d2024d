"""A raw log, checked and copied to Parquet in one fixed form, for DuckDB to sort and window.

The copy's columns have names of ours, so no name or value of the user's ever stands in a query.
"""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import BadValueError, is_list, is_text, numbers, parsed_times
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.common.hashing import mix
from jagline.configs.events import EventsConfig

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

DEFAULT_MEMORY = 1 << 30
# Among events of one user and time, the order is a hash: the same on every run, however the rows are stored.
EVENT_ORDER = "time, tie"
_CHUNK_ROWS = 1 << 16


class EventLog:
    """Its copy has `user_key` and `item_key` (canonical keys), `time`, `tie`, `part`, the IDs as given in `user` and
    `item`, and the `extras` as `x0`, `x1` and so on."""

    def __init__(self, source: Source, events: EventsConfig, extras: Sequence[str] = ()) -> None:
        roles = {"user": events.user, "item": events.item, "time": events.time}
        for role, column in roles.items():
            if column is None:
                raise UserError(f"A log needs its {role} column. Name it with --{role}, or with events.{role}.")
        self.source = source
        self.user, self.item, self.time = (source.require(str(column)) for column in roles.values())
        self.extras = list(map(source.require, extras))
        if len({self.user, self.item, self.time}) < 3:
            raise UserError(f"The user, the item and the time must be three different columns of {source.name}.")
        for column in (self.user, self.item, self.time):
            if is_list(source.schema.field(column).type):
                raise UserError(f"Column {column!r} of {source.name} holds lists. A log has one row per event.")

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.source.schema.names if name not in (self.user, self.item, self.time)]

    def copy_to(self, path: Path, part: int = 0, rank: int = 0, ranks: int = 1, items_needed: bool = True) -> None:
        """Writes this rank's share of the row groups. Without `items_needed`, a null item is a user with no event."""
        source, names = self.source, list(dict.fromkeys([self.user, self.item, self.time, *self.extras]))
        empty = self._copied(pa.RecordBatch.from_pylist([], pa.schema(map(source.schema.field, names))), part, True)
        with pq.ParquetWriter(path, empty.schema, use_dictionary=False) as writer:
            for group in source.row_groups[rank::ranks]:
                start = 0
                for chunk in source.read(group, names, _CHUNK_ROWS):
                    try:
                        writer.write_batch(self._copied(chunk, part, items_needed).cast(empty.schema, safe=False))
                    except BadValueError as error:
                        raise located(error, source, group, range(start, start + len(chunk))) from None
                    start += len(chunk)

    def _copied(self, rows: pa.RecordBatch, part: int, items_needed: bool) -> pa.RecordBatch:
        (users, has_user), (items, has_item) = canonical_keys(rows[self.user]), canonical_keys(rows[self.item])
        times, has_time = self._times(rows[self.time])
        eventless = None if items_needed or has_item is None else ~has_item
        for role, column, present in (
            ("user", self.user, has_user),
            ("item", self.item, has_item if items_needed else None),
            ("time", self.time, has_time if eventless is None or has_time is None else has_time | eventless),
        ):
            if present is not None and not present.all():
                problem = f"the event has no {role}. Fill it in, or drop such rows."
                raise BadValueError(problem, int(present.argmin()), column)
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
        try:
            array = parsed_times(array) if is_text(array.type) else array
            if pa.types.is_timestamp(array.type):
                array = array.cast(pa.timestamp("us", array.type.tz), safe=False)
            values, present = numbers(array)
        except BadValueError as error:
            error.column = self.time
            raise
        return values.astype(np.float64 if values.dtype.kind == "f" else np.int64), present


@contextmanager
def database(files: Sequence[Path], spill: Path, memory: int | None, threads: int) -> Iterator["DuckDBPyConnection"]:
    """DuckDB with these copies as the view `events`. Past `memory` bytes it works in the folder `spill`."""
    import duckdb

    limit = memory or DEFAULT_MEMORY
    settings = {
        "memory_limit": f"{limit}B",
        "temp_directory": str(spill),
        "threads": max(min(threads, limit >> 27), 1),  # each needs buffers of its own
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false")
            view(connection, "events", files)
            yield connection
    except duckdb.OutOfMemoryException:
        raise UserError(f"Sorting the log needs more than its {limit >> 20:,} MiB. Raise events.memory.") from None
    except duckdb.IOException as error:
        raise UserError(f"Cannot sort the log in {spill.parent}: {error}") from None


def view(connection: "DuckDBPyConnection", name: str, files: Sequence[Path]) -> None:
    paths = [glob.escape(str(file.resolve())) for file in files]
    connection.read_parquet(paths, union_by_name=True, hive_partitioning=False).create_view(name)


def chunks(connection: "DuckDBPyConnection", query: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
    yield from connection.sql(query, params=list(parameters) or None).to_arrow_reader(_CHUNK_ROWS)
