"""Reads the rows of `POST /events`, under the names and the rules of the model's training log."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.events.opening import LogRules
from jagline.trainer.bundles.rows import check_rows, column_values, key_names
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.clock import Clock, Time
from jagline.trainer.serving.state.ids import check_length, spelt, user_spelt
from jagline.trainer.serving.state.records import details_of

_LARGEST_DETAILS = 16 << 10


class PostedEvents:
    """Parallel lists, with an entry for each row. A guest's user is None, and without a time column `times` is empty.

    Raises `UserError` for any row that a log could not have.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]], model: ItemModel, binary_users: bool) -> None:
        check_rows(rows)
        self._rows = rows
        self._model = model
        events = model.config.events
        self.users = self._users(str(events.user), binary_users)
        self.items = self._items(str(events.item))
        self.times = self._values(events.time) if events.time else []
        features = {}
        for column in model.user_columns:
            values = column_values(rows, column.name, model.columns) or [None] * len(rows)
            features[column.name] = model.reader.array(values, column)
        self.details = details_of(len(rows), features)
        for row, details in enumerate(self.details):
            if details and len(orjson.dumps(details)) > _LARGEST_DETAILS:
                raise BadValueError(
                    f"the event takes over {_LARGEST_DETAILS:,} bytes.", row, next(iter(features), None)
                )

    def clock(self) -> Clock:
        """The clock for a state that has none yet."""
        rule = LogRules.stored_in(self._model.config).time
        return Clock.of_timestamps() if rule and rule.type == "time" else Clock.shown_by(self.times[0])

    def times_on(self, clock: Clock) -> list[Time]:
        config = self._model.config
        return clock.read(self.times, str(config.events.time), LogRules.stored_in(config).time)

    def _values(self, column: str) -> list[Any]:
        if (values := column_values(self._rows, column, self._model.columns)) is None:
            raise BadValueError(f"no row has it. The rows have {', '.join(key_names(self._rows)):.200}.", None, column)
        return values

    def _users(self, column: str, binary: bool) -> list[str | None]:
        users = []
        for row, value in enumerate(self._values(column)):
            try:
                if value is None and not column_values([self._rows[row]], column, ()):
                    raise BadValueError("the event names no user. For a guest's, write null.")
                users.append(user_spelt(value, binary))
            except BadValueError as error:
                raise BadValueError(error.problem, row, column) from None
        return users

    def _items(self, column: str) -> list[str]:
        return item_names(self._model.item_ids(self._values(column)), self._model)


def item_names(items: pa.Array, model: ItemModel) -> list[str]:
    """Items that the model has read, as the state spells them."""
    binary = model.catalogue.items.type in (pa.binary(), pa.large_binary())
    names = []
    for row, item in enumerate(items.to_pylist()):
        try:
            if (name := spelt(item, binary)) is None:
                raise BadValueError("the row names no item.")
            names.append(check_length(name))
        except BadValueError as error:
            raise BadValueError(error.problem, row, model.inventory.item_column) from None
    return names
