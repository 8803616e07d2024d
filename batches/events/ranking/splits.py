"""Which events train, validate and test."""

from typing import TYPE_CHECKING

import numpy as np

from jagline.batches.events.ranking.users import UserEvents
from jagline.configs.common.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SPLITS = ("train", "valid", "test")


def by_last_events(events: UserEvents, by_event: bool) -> np.ndarray:
    """Each event's index in `SPLITS`. A user's last request tests, the one before validates, and the first trains."""
    positions = np.arange(len(events))
    requests = positions if by_event else np.cumsum(events.moment_starts == positions)
    later = requests[events.user_stops - 1] - requests
    return np.where(requests == requests[events.user_starts], 0, np.maximum(2 - later, 0))


def time_cuts(database: "DuckDBPyConnection", ratio: float, column: str) -> np.ndarray:
    """The last time that trains and the last that validates, so that about `ratio` of the events follow each."""
    database.execute(
        "CREATE TEMP VIEW moments AS SELECT time, sum(count(*)) OVER (ORDER BY time DESC) AS from_here "
        "FROM events GROUP BY time"
    )
    cuts = [database.sql("SELECT max(time), count(*) FROM events").fetchall()[0][0]]
    for held_out in (ratio, 2 * ratio):
        query = (
            "SELECT coalesce(max(time) FILTER (from_here > $share * (SELECT count(*) FROM events)), min(time)) "
            "FROM moments WHERE time < $next"
        )
        cuts.append(database.sql(query, params={"share": held_out, "next": cuts[-1]}).fetchall()[0][0])
        if cuts[-1] is None:
            raise UserError(
                f"Cannot split the log by time: too few different times in {column!r} come before its latest events. "
                "Lower data.valid_ratio, or leave data.split unset."
            )
    return np.array(cuts[:0:-1])
