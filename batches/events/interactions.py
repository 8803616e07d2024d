"""A log as every command reads it: copied once by all ranks, sorted by DuckDB, with one catalogue and one split."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa

from jagline.batches.events.database import database, view
from jagline.batches.events.histories import Histories, histories
from jagline.batches.events.log import EventLog
from jagline.batches.events.split import Split, Unit
from jagline.configs.common.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

logger = logging.getLogger("jagline")

_SAMPLED_EVENTS = 1_000_000
# Where fewer of the returning users have two different times, times do not tell their visits apart.
_FEWEST_WITH_TWO_TIMES = 0.1


class Ranks(Protocol):
    """The processes that read a log together."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def cores(self) -> int: ...
    def barrier(self) -> None: ...
    def broadcast(self, decision: Callable[[], Any]) -> Any: ...
    def all_gather(self, value: Any) -> list[Any]: ...


class Interactions:
    """The view `logged` has the events of `log`, and `events` also those of the held-out logs that follow it."""

    def __init__(self, log: EventLog, connection: "DuckDBPyConnection", ranks: Ranks, guests: int) -> None:
        self.log = log
        self.connection = connection
        self.ranks = ranks
        self.events = log.source.rows - guests
        # Facts about the whole log are judged on about a million of its events.
        self._stride = max(-(-self.events // _SAMPLED_EVENTS), 1)

    def histories(self, columns: Sequence[str], buckets: int) -> Iterator[Histories]:
        """This rank's users. They fall into buckets by their keys, and the ranks take the buckets in turn."""
        bucket = f"user_key % {buckets}"
        return histories(self.connection, columns, bucket, f"{bucket} % {self.ranks.size} = {self.ranks.rank}")

    def histories_in_order(self, columns: Sequence[str]) -> Iterator[Histories]:
        """This rank's stretch of the users. Rank after rank, they come in the same order at any world size."""
        rank, size = self.ranks.rank, self.ranks.size
        conditions = ["true"]
        if size > 1 and self.events:
            query = f"SELECT quantile_disc(user_key, {[n / size for n in range(1, size)]}) FROM {self._some_events}"
            bounds = self.ranks.broadcast(lambda: self._one(query))
            if rank > 0:
                conditions.append(f"user_key >= {bounds[rank - 1]}")
            if rank < size - 1:
                conditions.append(f"user_key < {bounds[rank]}")
        return histories(self.connection, columns, "0", " AND ".join(conditions))

    def items(self) -> pa.Table:
        """The log's items in the order of their `item_key`: each as written, with its `events` and first time."""
        query = "SELECT item_key, min(item) AS item, count(*) AS events, min(time) AS since FROM logged GROUP BY 1"
        return self.connection.sql(f"{query} ORDER BY 1").to_arrow_table()

    def split(self, held_out: int, time_ratio: float | None = None, unit: Unit | None = None) -> Split:
        """`held_out` folds: each with `time_ratio` of the events, or else with one `unit` of each user's last ones.

        Unless it is given, the unit is all of a user's events at one time.
        """
        cuts = self.ranks.broadcast(lambda: self._time_cuts(held_out, time_ratio) if time_ratio else [])
        return Split(held_out, tuple(cuts), unit or self.ranks.broadcast(self._unit))

    def users(self, after: float | None = None) -> int:
        """How many users the log has, or how many have an event `after` this time."""
        later = "" if after is None else f"WHERE time > {after!r}"
        return int(self.ranks.broadcast(lambda: self._one(f"SELECT count(DISTINCT user_key) FROM logged {later}")))

    def is_constant_for_users(self, column: str) -> bool:
        """Whether no sampled user has two values in this column of the copy."""
        varying = f"SELECT 1 FROM {self._some_users} GROUP BY user_key HAVING min({column}) <> max({column}) LIMIT 1"
        return not self.connection.sql(varying).fetchall()

    @property
    def _some_events(self) -> str:
        return f"(SELECT * FROM logged WHERE tie % {self._stride} = 0)"

    @property
    def _some_users(self) -> str:
        return f"(SELECT * FROM logged WHERE hash(user_key) % {self._stride} = 0)"

    def _one(self, query: str) -> Any:
        return self.connection.sql(query).fetchall()[0][0]

    def _unit(self) -> Unit:
        users = f"SELECT min(time) < max(time) AS apart FROM {self._some_users} GROUP BY user_key HAVING count(*) > 1"
        share = self._one(f"SELECT avg(apart::INT) FROM ({users})")
        return "item" if share is not None and share < _FEWEST_WITH_TWO_TIMES else "time"

    def _time_cuts(self, folds: int, ratio: float) -> list[float]:
        """The last time of each fold but the latest. Equal times stay together, and no fold is empty."""
        times = np.sort(self.connection.sql(f"SELECT time FROM {self._some_events}").fetchnumpy()["time"])
        cuts = [times[-1].item()]
        for fold in range(1, folds + 1):
            earlier = times[: max(int(len(times) * (1 - fold * ratio)), 1)]
            earlier = earlier[earlier < cuts[0]]
            if not len(earlier):
                raise UserError(
                    f"Cannot split {self.log.source.name} by time: too few different times in {self.log.time!r} come "
                    "before its latest events. Lower data.valid_ratio, or leave data.split unset."
                )
            cuts.insert(0, earlier[-1].item())
        return cuts[:-1]


@contextmanager
def read_interactions(
    logs: Sequence[EventLog | None], scratch: Path, ranks: Ranks, memory: int | None, items_needed: bool = True
) -> Iterator[Interactions]:
    """All ranks call it. The first of `logs` is the log itself, and any others follow it in time.

    `scratch` is a folder that all ranks reach, and that the caller removes. Each rank sorts within `memory` bytes.
    """
    given = {part: log for part, log in enumerate(logs) if log is not None}
    copies = {part: [scratch / f"log-{part}-{rank}.parquet" for rank in range(ranks.size)] for part in given}
    guests = {}
    for part, log in given.items():
        left_out = log.copy_to(copies[part][ranks.rank], part, ranks.rank, ranks.size, items_needed)
        guests[part] = sum(ranks.all_gather(left_out))
        if guests[part] and guests[part] == log.source.rows:
            raise UserError(f"No row of {log.source.name} has a user. Check the column {log.user!r}.")
        if guests[part]:
            logger.info("Left out %s guests' rows of %s, which have no user.", f"{guests[part]:,}", log.source.name)
    files = [path for paths in copies.values() for path in paths]
    with database(files, scratch / f"spill-{ranks.rank}", memory, ranks.cores) as connection:
        view(connection, "logged", copies[0])
        yield Interactions(given[0], connection, ranks, guests[0])
    ranks.barrier()
