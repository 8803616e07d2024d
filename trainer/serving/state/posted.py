"""Reads the rows of `POST /events`, under the names and the rules of the model's training log."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_binary
from jagline.batches.events.log import event_weights
from jagline.batches.events.opening import LogRules
from jagline.batches.events.request import type_text
from jagline.batches.events.traits import LogTraits
from jagline.batches.features.rows import reading
from jagline.batches.sources.contract import converted
from jagline.batches.sources.objects import from_objects
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule
from jagline.trainer.bundles.rows import check_rows, column_values, key_names
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.clock import Clock, Time, is_packed_date
from jagline.trainer.serving.state.ids import check_length, id_text, user_id_text
from jagline.trainer.serving.state.records import details_of

_MAX_DETAILS_BYTES = 16 << 10
_WEIGHT_RULE = ColumnRule(type="float", use="number")


class PostedEvents:
    """The events of one request, as parallel lists with an entry for each row.

    A guest's user is None. If the log has no time column, `times` is empty. The constructor raises `UserError` for any
    row that a log could not have.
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
        self.details = details_of(len(rows), self._types(events.type), self._weights(events.weight), features)
        for row, details in enumerate(self.details):
            if details and len(orjson.dumps(details)) > _MAX_DETAILS_BYTES:
                raise UserError(f"Row {row} is over the limit of {_MAX_DETAILS_BYTES:,} bytes for an event.")

    def clock(self) -> Clock:
        """Returns the clock for a state that has none yet."""
        traits = self._model.encoder.traits
        rule = LogRules.stored_in(self._model.config).time
        if traits.timestamps or (rule and rule.type == "time"):
            return Clock.of_timestamps()
        # Two kinds of model cannot tell: an older one, which stored no traits of its log, and one whose times are
        # dates such as 20240131, for which it has stored the rate of seconds.
        if traits == LogTraits() or is_packed_date(self.times[0]):
            return Clock.guessed_from(self.times[0])
        return Clock(traits.clock_rate)

    def times_on(self, clock: Clock) -> list[Time]:
        config = self._model.config
        return clock.read(self.times, str(config.events.time), LogRules.stored_in(config).time)

    def _values(self, column: str) -> list[Any]:
        values = column_values(self._rows, column, self._model.columns)
        if values is None:
            raise BadValueError(f"no row has it. The rows have {', '.join(key_names(self._rows)):.200}.", None, column)
        return values

    def _users(self, column: str, binary: bool) -> list[str | None]:
        users = []
        for row, value in enumerate(self._values(column)):
            try:
                if value is None and not column_values([self._rows[row]], column, ()):
                    raise BadValueError("the event names no user. For a guest's, write null.")
                users.append(user_id_text(value, binary))
            except BadValueError as error:
                raise BadValueError(error.problem, row, column) from None
        return users

    def _types(self, column: str | None) -> pa.Array | None:
        if column is None:
            return None
        types = self._values(column)
        for row, kind in enumerate(types):
            if isinstance(kind, list | dict):
                raise BadValueError(f"{kind!r:.60} is not a single type.", row, column)
        return pa.array(map(type_text, types), pa.large_string())

    def _weights(self, column: str | None) -> np.ndarray | None:
        """Returns the events' weights. An event may leave its weight out, and then gets the typical one."""
        if column is None:
            return None
        weights = column_values(self._rows, column, self._model.columns) or [None] * len(self._rows)
        with reading(column):
            return event_weights(converted(from_objects(weights, _WEIGHT_RULE), column, _WEIGHT_RULE), column)

    def _items(self, column: str) -> list[str]:
        return item_names(self._model.item_ids(self._values(column)), self._model)


def item_names(items: pa.Array, model: ItemModel) -> list[str]:
    """Returns the text under which the state stores each of these items, which the model has read."""
    binary = is_binary(model.catalogue.items.type)
    names = []
    for row, item in enumerate(items.to_pylist()):
        try:
            name = id_text(item, binary)
            if name is None:
                raise BadValueError("the row names no item.")
            names.append(check_length(name))
        except BadValueError as error:
            raise BadValueError(error.problem, row, model.inventory.item_column) from None
    return names
