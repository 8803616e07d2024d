"""Makes ranking rows for any users and items, as of just after the log's end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.database import view
from jagline.batches.events.interactions import Ranks, read_interactions, unix_clock_rate
from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.items import ItemTimeline, write_timeline
from jagline.batches.events.ranking.log import RankingLog, user_hashes
from jagline.batches.events.ranking.rows import Candidates, column_names, features
from jagline.batches.events.ranking.users import UserEvents
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig
from jagline.configs.prepare import PrepareConfig

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def ranking_log(log: EventLog, settings: PrepareConfig, needed: Sequence[str]) -> RankingLog:
    """Returns the log with the label that the ranker's rates come from, and with those `needed` columns that it has."""
    source = log.source
    task = settings.task
    if task and not source.find(str(task.label)):
        raise UserError(f"The ranker learned from rates of {task.label!r}, but {source.name} has no such column.")
    built = {settings.user, settings.item, settings.time, task and task.label, *column_names(settings).values()}
    extras = [name for name in needed if name in (settings.context or []) or (task and source.find(name))]
    columns = EventsConfig(user=log.user, item=log.item, time=log.time)
    checked = RankingLog(source, columns, [name for name in extras if name not in built], task)
    if source.rows and checked.timestamps != bool(settings.timestamps):
        kinds = ["plain numbers", "timestamps"]
        raise UserError(
            f"The ranker's log had {kinds[bool(settings.timestamps)]} for times, but {log.time!r} of {source.name} "
            f"holds {kinds[checked.timestamps]}. Give the times in the same form, or ages would be misread."
        )
    return checked


class LatestRows:
    """Makes rows on demand. It holds the items' timeline, and fetches users' events as they are asked for."""

    def __init__(
        self, connection: "DuckDBPyConnection", log: RankingLog, settings: PrepareConfig, scratch: Path
    ) -> None:
        self._database = connection
        self._log = log
        self._settings = settings
        query = "SELECT coalesce(max(time), 0) FROM events WHERE item_key IS NOT NULL"
        last = connection.sql(query).to_arrow_table()[0].to_numpy()
        if settings.clock_rate and last[0] and unix_clock_rate(last[0]) != settings.clock_rate:
            raise UserError(
                f"The ranker's log had Unix times with {settings.clock_rate:,} ticks in a second, but {log.time!r} of "
                f"{log.source.name} ends at {last[0]}. Give the times in the same unit, or ages would be misread."
            )
        self._now = np.nextafter(last, np.inf) if last.dtype.kind == "f" else last + 1
        self._timeline = ItemTimeline(connection, scratch)

    def rows(self, users: pa.Array, owners: np.ndarray, items: pa.Array, chunk_rows: int) -> Iterator[pa.Table]:
        """Yields a row for each of `items`, for the user whose index in `users` is in `owners`.

        The log's other columns take their values from that user's last event.
        """
        log = self._log
        settings = self._settings
        hashes = user_hashes(canonical_keys(users)[0])
        self._database.register("wanted", pa.table({"user_hash": hashes}))
        query = log.sorted_events("user_hash IN (SELECT user_hash FROM wanted) AND item_key IS NOT NULL")
        events = UserEvents(self._database.sql(query).to_arrow_table())
        starts = np.searchsorted(events.hashes, hashes, "left")
        stops = np.searchsorted(events.hashes, hashes, "right")
        keys = canonical_keys(items)[0]
        for first in range(0, len(items), chunk_rows):
            chunk = slice(first, first + chunk_rows)
            row_users = owners[chunk]
            times = self._now.repeat(len(row_users))
            last = pa.array(stops[row_users] - 1, mask=stops[row_users] == starts[row_users])
            columns = {settings.user: users.take(row_users), settings.item: items[chunk]}
            columns[settings.time] = pa.array(times, log.time_type)
            for index, name in enumerate(log.extras):
                if name != log.label:
                    columns[name] = events.columns[f"x{index}"].take(last)
            states = self._timeline.before(*self._timeline.ranges(keys[chunk]), times)
            candidates = Candidates(starts[row_users], stops[row_users], times, keys[chunk], states)
            yield pa.table(columns | features(events, candidates, settings))


@contextmanager
def latest_rows(
    log: RankingLog, settings: PrepareConfig, scratch: Path, ranks: Ranks, memory: int | None
) -> Iterator[LatestRows]:
    """Opens a `LatestRows` over the log, with its working files in `scratch`."""
    timeline = scratch / "timeline.parquet"
    with read_interactions([log], scratch, ranks, memory, items_needed=False) as interactions:
        connection = interactions.connection
        connection.execute("SET preserve_insertion_order = false")
        write_timeline(connection, timeline, settings.task is not None)
        view(connection, "timeline", [timeline])
        yield LatestRows(connection, log, settings, scratch)
