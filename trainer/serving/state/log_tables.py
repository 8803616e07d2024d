"""The stored events as tables with the columns and the types of the model's training log."""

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

_ROWS = 1 << 16


def log_tables(histories: Histories, model: ItemModel, scratch: Path) -> tuple[int, Iterator[pa.Table]]:
    """How many events there are, and those as one table or more, by user and time.

    The tables wait in the folder `scratch`, since one ID that is no integer changes the type of all.
    """
    types: dict[str, pa.DataType] = {}
    paths: list[Path] = []
    rows = 0
    for users, events in _chunks(histories):
        table = _table(users, events, histories, model)
        types = {field.name: _common(types.get(field.name, field.type), field.type) for field in table.schema}
        paths.append(scratch / f"{len(paths)}.arrow")
        pyarrow.feather.write_feather(table, paths[-1])
        rows += len(table)
    return rows, (pyarrow.feather.read_table(path).cast(pa.schema(types), safe=False) for path in paths)


def _chunks(histories: Histories) -> Iterator[tuple[list[str], list[Event]]]:
    """The last one may be empty."""
    users: list[str] = []
    events: list[Event] = []
    for user, records in histories.store.users():
        history = decoded(records)
        events += history
        users += [user] * len(history)
        if len(events) >= _ROWS:
            yield users, events
            users = []
            events = []
    yield users, events


def _table(users: list[str], events: list[Event], histories: Histories, model: ItemModel) -> pa.Table:
    names = model.config.events
    item_type = model.catalogue.items.type
    item_kind = "binary" if is_binary(item_type) else "text" if is_text(item_type) else None
    columns = {
        str(names.user): _ids(users, histories.user_type),
        str(names.item): _ids([event.item for event in events], item_kind),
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


def _ids(names: Sequence[str | None], kind: str | None) -> pa.Array:
    """Unless they are known to be text, IDs are integers if all are spelt as those."""
    if kind == "binary":
        return pa.array([_bytes(str(name)) for name in names], pa.large_binary())
    text = pa.array(names, pa.large_string())
    for integers in (pa.int64(), pa.uint64()) if kind != "text" else ():
        with suppress(pa.ArrowInvalid):
            if (found := text.cast(integers)).cast(text.type).equals(text):
                return found
    return text


def _bytes(name: str) -> bytes:
    """An ID that was stored before the state knew of binary ones may be any text."""
    found = from_hex(name)
    return found if isinstance(found, bytes) else name.encode()


def _numbers(values: list[Any]) -> pa.Array:
    if any(isinstance(value, float) for value in values):
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    return pa.array(values, pa.int64())


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if is_list(first) and is_list(second):
        return pa.large_list(_common(first.value_type, second.value_type))
    if {first, second} == {pa.int64(), pa.uint64()}:
        return pa.uint64()  # -1 and 2**64 - 1 are one ID
    return common_type(first, second) or pa.large_string()
