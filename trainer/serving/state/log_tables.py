"""Turns the stored events into tables with the columns and the types of the model's training log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.feather

from jagline.batches.encode.arrays import is_binary, is_list, is_text
from jagline.batches.sources.merging import common_type
from jagline.batches.sources.plain import TIMESTAMP
from jagline.trainer.retrieval.attributes import from_hex
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.histories import Histories
from jagline.trainer.serving.state.records import TYPE, USER, WEIGHT, Event, decoded

_CHUNK_ROWS = 1 << 16


def log_tables(histories: Histories, model: ItemModel, scratch: Path) -> tuple[int, Iterator[pa.Table]]:
    """Returns the number of stored events, and the events as one table or more, ordered by user and time.

    The tables are first written to the folder `scratch`, since a single ID that is no integer makes its column text in
    all of them.
    """
    types: dict[str, pa.DataType] = {}
    paths: list[Path] = []
    rows = 0
    for users, events in _chunks(histories):
        table = _table(users, events, histories, model)
        types = {field.name: _wider_type(types.get(field.name, field.type), field.type) for field in table.schema}
        paths.append(scratch / f"{len(paths)}.arrow")
        pyarrow.feather.write_feather(table, paths[-1])
        rows += len(table)
    return rows, (pyarrow.feather.read_table(path).cast(pa.schema(types), safe=False) for path in paths)


def _chunks(histories: Histories) -> Iterator[tuple[list[str], list[Event]]]:
    """Yields events in chunks, with the user of each. The last chunk may be empty."""
    users: list[str] = []
    events: list[Event] = []
    for user, records in histories.store.users():
        history = decoded(records)
        events += history
        users += [user] * len(history)
        if len(events) >= _CHUNK_ROWS:
            yield users, events
            users = []
            events = []
    yield users, events


def _table(users: list[str], events: list[Event], histories: Histories, model: ItemModel) -> pa.Table:
    names = model.config.events
    columns = {
        str(names.user): _ids(users, histories.user_type),
        str(names.item): _ids([event.item for event in events], _item_kind(model)),
    }
    if names.time:
        times = [event.time for event in events]
        clock = histories.clock
        columns[names.time] = pa.array(times, TIMESTAMP) if clock and clock.timestamps else _numbers(times)
    if names.type:
        target = next(iter(names.target or []), None)
        columns[names.type] = pa.array([event.details.get(TYPE, target) for event in events], pa.large_string())
    if names.weight:
        columns[names.weight] = _numbers([event.details.get(WEIGHT) for event in events])
    for column in model.user_columns:
        values = [event.details.get(USER, {}).get(column.name) for event in events]
        columns[column.name] = model.reader.array(values, column)
    return pa.table(columns)


def _item_kind(model: ItemModel) -> str | None:
    item_type = model.catalogue.items.type
    if is_binary(item_type):
        return "binary"
    return "text" if is_text(item_type) else None


def _ids(names: Sequence[str | None], kind: str | None) -> pa.Array:
    """Returns stored IDs as a column. Unless they are text or binary, it has integers if every ID is written as one."""
    if kind == "binary":
        return pa.array([_bytes(str(name)) for name in names], pa.large_binary())
    text = pa.array(names, pa.large_string())
    if kind == "text":
        return text
    for integer_type in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            integers = text.cast(integer_type)
            if integers.cast(text.type).equals(text):  # "007" must stay text
                return integers
    return text


def _bytes(name: str) -> bytes:
    """Decodes a binary ID from hex. One that was stored before the state knew its type may be any text."""
    found = from_hex(name)
    return found if isinstance(found, bytes) else name.encode()


def _numbers(values: list[Any]) -> pa.Array:
    if any(isinstance(value, float) for value in values):
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    return pa.array(values, pa.int64())


def _wider_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Returns a type that holds the values of both."""
    if is_list(first) and is_list(second):
        return pa.large_list(_wider_type(first.value_type, second.value_type))
    if {first, second} == {pa.int64(), pa.uint64()}:
        return pa.uint64()  # -1 and 2**64 - 1 are one ID
    return common_type(first, second) or pa.large_string()
