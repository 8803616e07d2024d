"""`serve --events`: loads a log into the state, in bounded memory."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from jagline.batches.encode.arrays import is_binary, is_text
from jagline.batches.events.database import chunks
from jagline.batches.events.interactions import Interactions, read_interactions, unix_clock_rate
from jagline.batches.events.log import EventLog
from jagline.batches.events.opening import LogRules, open_log
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.runs.files import checksum
from jagline.trainer.runs.inputs import Data, digest_of, files_of
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runtime.alone import Alone
from jagline.trainer.serving.state.clock import Clock, Time
from jagline.trainer.serving.state.histories import Histories
from jagline.trainer.serving.state.ids import id_text
from jagline.trainer.serving.state.records import details_of, encoded
from jagline.trainer.serving.state.store import Records

logger = logging.getLogger("jagline")

_EVENTS_PER_WRITE = 1 << 13  # other servers' writes wait while one such batch is written
_SORT_MEMORY = 512 << 20


def load_log(events: Data, histories: Histories, model: ItemModel) -> None:
    """Adds the log's events that the state lacks, except those of erased users. The whole log is checked first.

    A load that was interrupted is completed by the next, and a log that has been loaded is not read again.
    """
    config = model.config
    log = open_log(events, config, LogRules.stored_in(config), model.encoder.user_columns)
    marker = _loaded_marker(log, histories.limit)
    if histories.store.setting(marker):
        logger.info("The state has the events of %s already.", log.source.name)
        return
    if not log.source.rows:
        return
    logger.info("Loading the %s events of %s.", f"{log.source.rows:,}", log.source.name)
    with (
        shared_scratch(Alone(), None) as scratch,
        read_interactions([log], scratch, Alone(), _SORT_MEMORY, items_needed=False) as interactions,
    ):
        added = _add_all(interactions, histories, model)
    histories.store.set_once(marker, "whole")
    logger.info("The state has gained %s events.", f"{added:,}")


def _loaded_marker(log: EventLog, history_limit: int) -> str:
    """Returns the name of the setting which records that these files have been loaded, with these columns."""
    roles = [log.user, log.item, log.time, log.type, log.weight]
    identity = [digest_of(files_of({"log": log.source})), roles, log.extras, history_limit]
    return f"loaded:{checksum(json.dumps(identity).encode())}"


def _add_all(interactions: Interactions, histories: Histories, model: ItemModel) -> int:
    """Stores the log's events, and returns how many were new."""
    log = interactions.log
    to_state_time = _time_reader(interactions, histories)
    histories.set_user_type_once(_user_type(log))
    added = 0
    for chunk in chunks(interactions.connection, _distinct_events_query(log)):
        for start in range(0, len(chunk), _EVENTS_PER_WRITE):
            records = _records(chunk.slice(start, _EVENTS_PER_WRITE), log, model, to_state_time, histories.limit)
            added += histories.store.add(records, histories.limit, skip_erased=True)
    return added


def _feature_columns(log: EventLog) -> list[str]:
    """Returns the names that the users' features have in the database's copy of the log."""
    return [f"x{index}" for index in range(len(log.extras))]


def _distinct_events_query(log: EventLog) -> str:
    """Returns the SQL that lists each distinct event once, with the number of its `copies`."""
    optional = [name for name, column in (("type", log.type), ("weight", log.weight)) if column]
    columns = ", ".join(['"user"', "item", "time", *optional, *_feature_columns(log)])
    # The state keys users by their text. In that order, each write touches few pages of SQLite's tree.
    return f"""
        SELECT {columns}, count(*) AS copies FROM logged
        WHERE item_key IS NOT NULL GROUP BY {columns} ORDER BY "user"::VARCHAR
    """


def _records(
    rows: pa.RecordBatch, log: EventLog, model: ItemModel, to_state_time: Callable[[Time], Time | None], limit: int
) -> Records:
    """Encodes rows of `_distinct_events_query` for the store."""
    binary_items = is_binary(model.catalogue.items.type)
    features = dict(zip(model.encoder.user_columns, (rows[name] for name in _feature_columns(log)), strict=True))
    types = rows["type"] if log.type else None
    weights = rows["weight"].to_numpy(zero_copy_only=False) if log.weight else None
    all_details = details_of(len(rows), types, weights, features)
    columns = [rows[name].to_pylist() for name in ("user", "item", "time", "copies")]
    by_user: dict[Any, list[tuple[float, bytes]]] = defaultdict(list)
    for user, item, time, copies, details in zip(*columns, all_details, strict=True):
        name = str(id_text(item, binary_items))
        moment = to_state_time(time)
        position = float(moment or 0)  # without times, a logged event is older than any that is posted
        for copy in range(min(copies, limit)):
            by_user[user].append((position, encoded(name, moment, copy, details)))
    return {str(id_text(user)): events for user, events in by_user.items()}


def _time_reader(interactions: Interactions, histories: Histories) -> Callable[[Time], Time | None]:
    """Returns a function that converts the log's times to the state's clock."""
    log = interactions.log
    if log.time is None:
        return lambda _: None
    log_clock = _clock_of(interactions)
    clock = histories.set_clock_once(log_clock)
    if (clock.rate is None and log_clock.timestamps) or (clock.rate and log_clock.rate is None):
        state_kind = "clock times" if clock.rate else "plain numbers"
        log_kind = "plain numbers" if clock.rate else "clock times"
        raise UserError(
            f"The times in {histories.store.name} are {state_kind}, and those of {log.source.name} are {log_kind}, so "
            "their events have no common order. Choose another --state."
        )
    return lambda time: clock.from_rate(time, log_clock.rate)


def _clock_of(interactions: Interactions) -> Clock:
    if interactions.log.time_type is not None:
        return Clock.of_timestamps()
    # Numbers such as 20240131 are clock times too, but no unit converts to them.
    return Clock(interactions.clock_rate() if unix_clock_rate(interactions.latest_time()) else None)


def _user_type(log: EventLog) -> str:
    kind = log.source.schema.field(log.user).type
    if is_binary(kind):
        return "binary"
    return "text" if is_text(kind) else "integer"
