"""`serve --events`: a log goes into the state, in bounded memory."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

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
from jagline.trainer.serving.state.ids import spelt
from jagline.trainer.serving.state.records import details_of, encoded

logger = logging.getLogger("jagline")

_EVENTS_PER_WRITE = 1 << 13  # other servers' writes wait for one of these
_SORT_MEMORY = 512 << 20


def load_log(events: Data, histories: Histories, model: ItemModel) -> None:
    """Adds the events that the state lacks, less those of erased users. The whole log is checked first.

    A load that was interrupted is completed by the next, and a log that has been loaded is not read again.
    """
    config = model.config
    log = open_log(events, config, LogRules.stored_in(config), model.encoder.user_columns)
    roles = log.user, log.item, log.time, log.type, log.weight
    what = [digest_of(files_of({"log": log.source})), roles, log.extras, histories.limit]
    marker = f"loaded:{checksum(json.dumps(what).encode())}"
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
    histories.store.settle(marker, "whole")
    logger.info("The state has gained %s events.", f"{added:,}")


def _add_all(interactions: Interactions, histories: Histories, model: ItemModel) -> int:
    log = interactions.log
    on_clock = _time_reader(interactions, histories)
    histories.settle_user_type(_user_type(log))
    binary_items = is_binary(model.catalogue.items.type)
    extras = [f"x{index}" for index in range(len(log.extras))]
    kinds = [name for name, column in (("type", log.type), ("weight", log.weight)) if column]
    grouped = ", ".join(['"user"', "item", "time", *kinds, *extras])
    # In the order of the stored names, each write touches few pages of SQLite's tree.
    query = f"""
        SELECT {grouped}, count(*) AS copies FROM logged
        WHERE item_key IS NOT NULL GROUP BY {grouped} ORDER BY "user"::VARCHAR
    """
    added = 0
    for chunk in chunks(interactions.connection, query):
        for start in range(0, len(chunk), _EVENTS_PER_WRITE):
            rows = chunk.slice(start, _EVENTS_PER_WRITE)
            features = dict(zip(model.encoder.user_columns, (rows[extra] for extra in extras), strict=True))
            weights = rows["weight"].to_numpy(zero_copy_only=False) if log.weight else None
            all_details = details_of(len(rows), rows["type"] if log.type else None, weights, features)
            columns = [rows[name].to_pylist() for name in ("user", "item", "time", "copies")]
            records: dict[Any, list[tuple[float, bytes]]] = defaultdict(list)
            for user, item, time, copies, details in zip(*columns, all_details, strict=True):
                name = str(spelt(item, binary_items))
                moment = on_clock(time)
                # Without times, a logged event is older than any that is posted.
                for copy in range(min(copies, histories.limit)):
                    records[user].append((float(moment or 0), encoded(name, moment, copy, details)))
            by_name = {str(spelt(user)): events for user, events in records.items()}
            added += histories.store.add(by_name, histories.limit, skip_erased=True)
    return added


def _time_reader(interactions: Interactions, histories: Histories) -> Callable[[Time], Time | None]:
    """From the times of the log's copy to those of the state."""
    log = interactions.log
    if log.time is None:
        return lambda _: None
    log_clock = _clock_of(interactions)
    clock = histories.settle_clock(log_clock)
    if (clock.rate is None and log_clock.timestamps) or (clock.rate and log_clock.rate is None):
        kinds = ("clock times", "plain numbers") if clock.rate else ("plain numbers", "clock times")
        raise UserError(
            f"The times in {histories.store.name} are {kinds[0]}, and those of {log.source.name} are {kinds[1]}, so "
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
    return "binary" if is_binary(kind) else "text" if is_text(kind) else "integer"
