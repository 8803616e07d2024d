"""What was known of an item at any moment. An item's events lie with every user, so this part is DuckDB's."""

from pathlib import Path
from typing import TYPE_CHECKING

from jagline.batches.events.ranking.log import LABEL_MEAN

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

RECENT_EVENTS = 10


def write_timeline(database: "DuckDBPyConnection", path: Path, labelled: bool, rank: int = 0, ranks: int = 1) -> None:
    """For this rank's share of the items, the state of each after every moment at which it had events."""
    mean = f", {LABEL_MEAN.format('item_events')} AS label_mean" if labelled else ""
    database.sql(
        f"""
        SELECT item_key, time, count(*) OVER item_events AS count,
            lag(time, {RECENT_EVENTS - 1}) OVER item_events AS recent_since {mean}
        FROM events WHERE hash(item_key) % {ranks} = {rank}
        WINDOW item_events AS (PARTITION BY item_key ORDER BY time)
        QUALIFY lead(time) OVER item_events IS DISTINCT FROM time
        """
    ).write_parquet(str(path))


def item_states(questions: str) -> str:
    """The query for each (`number`, `item_key`, `time`) of `questions`: its state in `timeline` strictly before."""
    return f"""
        SELECT asked.number, known.* EXCLUDE (item_key) FROM {questions} AS asked
        ASOF LEFT JOIN timeline AS known ON asked.item_key = known.item_key AND asked.time > known.time
    """
