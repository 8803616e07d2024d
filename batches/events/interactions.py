"""A log as every command reads it: copied once by all ranks, sorted by DuckDB, with one catalogue and one split."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
import pyarrow as pa

from jagline.batches.events.database import database, view
from jagline.batches.events.histories import Histories, histories
from jagline.batches.events.log import EventLog
from jagline.batches.events.split import Split, Unit
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

logger = logging.getLogger("jagline")

_SAMPLED_EVENTS = 1_000_000
_TIME_RATIO = 0.1
_WANTED_HELD_OUT = 1000
_FIRST_SECOND = 10**8  # This is in 1973. Smaller numbers are taken to count events or days.
FIRST_PACKED_DATE = 19000101
LAST_PACKED_DATE = 21001231
# If a smaller share of the returning users has two different times, the log counts as having no order.
_FEWEST_WITH_TWO_TIMES = 0.1
_FEWEST_RANKER_EVENTS = 1000
_RANKER_REQUESTS = 25_000
_MOST_RANKER_UNITS = 100  # for one user
RANKER_USERS = 0.6  # the largest share of the users whose last events a ranker learns from


class Overlap(NamedTuple):
    """How a held-out log overlaps the logs before it, as shares of its events."""

    repeated: float  # the events that an earlier log has too
    before_user: float  # the other events that precede one of their user's events in an earlier log
    before_log: float  # the events that precede the training log's last event, if times are clock times


def unix_clock_rate(time: float) -> int | None:
    """Returns the ticks per second, from 1 to a billion, at which this is a plausible Unix time, or None."""
    rates = (1000**power for power in range(4))
    return next((rate for rate in rates if _FIRST_SECOND <= time / rate < 1000 * _FIRST_SECOND), None)


def last_tick(second: int, rate: int) -> int:
    """Returns the last time within this second, on a clock with `rate` ticks per second."""
    return (second + 1) * rate - 1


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
    def share(self, folder: Path) -> None: ...


class Interactions:
    """A log, and any held-out logs that follow it, open in DuckDB.

    The view `logged` has the events of `log`, and the view `events` has those of all the logs.
    """

    def __init__(self, logs: dict[int, EventLog], connection: "DuckDBPyConnection", ranks: Ranks, guests: int) -> None:
        self._logs = logs
        self._clock_rates: dict[int, int | None] = {}  # These are cached, since finding one reads all times.
        self.log = logs[0]
        self.connection = connection
        self.ranks = ranks
        self.events = self.log.source.rows - guests
        # Facts about the whole log are judged on about a million of its events.
        self._stride = max(-(-self.events // _SAMPLED_EVENTS), 1)

    def histories(self, columns: Sequence[str], buckets: int) -> Iterator[Histories]:
        """Yields this rank's users. They fall into buckets by their keys, and the ranks take the buckets in turn."""
        bucket = f"user_key % {buckets}"
        columns = [*self.log.event_columns, *columns]
        return histories(self.connection, columns, bucket, f"{bucket} % {self.ranks.size} = {self.ranks.rank}")

    def histories_in_order(self, columns: Sequence[str]) -> Iterator[Histories]:
        """Yields this rank's range of the users. Rank after rank, their order is the same at any world size."""
        rank = self.ranks.rank
        size = self.ranks.size
        conditions = ["true"]
        if size > 1 and self.events:
            query = f"SELECT quantile_disc(user_key, {[n / size for n in range(1, size)]}) FROM {self.some_events}"
            bounds = self.ranks.broadcast(lambda: self._scalar(query))
            if rank > 0:
                conditions.append(f"user_key >= {bounds[rank - 1]}")
            if rank < size - 1:
                conditions.append(f"user_key < {bounds[rank]}")
        return histories(self.connection, [*self.log.event_columns, *columns], "0", " AND ".join(conditions))

    def items(self) -> pa.Table:
        """Returns the log's items, sorted by `item_key`, with their ID as written, `events` and first time, `since`."""
        query = "SELECT item_key, min(item) AS item, count(*) AS events, min(time) AS since FROM logged GROUP BY 1"
        return self.connection.sql(f"{query} ORDER BY 1").to_arrow_table()

    def split(self, held_out: int, data: DataConfig, unit: Unit | None = None) -> Split:
        """Returns the split into `held_out` folds that `data` asks for. The default is by time, given clock times.

        The default `unit` is that of the log. With the unit `event`, a split by time is made only on request.
        """
        if data.split not in (None, "last", "random", "time"):
            raise UserError(
                f"data.split={data.split} does not apply to a log. Leave it unset, or set it to time or last."
            )
        if data.split == "time" and not data.split_inferred and self.log.time is None:
            raise UserError("data.split=time needs the log's time column. Name it with --time.")
        cuts = self.ranks.broadcast(lambda: self._chosen_cuts(held_out, data, unit != "event"))
        return Split(held_out, tuple(cuts), unit or self.unit)

    def ranker_split(self, validation: Split | None, data: DataConfig, mean_units: float) -> Split | None:
        """Returns a split that keeps some of the training events from the sources, for a ranker to learn from.

        It follows the same rule as `validation`. Where that holds out users' last events, it prefers other users, so
        that a short history loses only one. It returns None for a log that is too small to teach a ranker.
        """
        if self.events < _FEWEST_RANKER_EVENTS:
            return None
        if validation is None:
            cuts = self.split(1, data.replace(valid_ratio=None, split_after=None)).cuts
        else:
            cuts = tuple(self.ranks.broadcast(lambda: self._earlier_cuts(validation.cuts)))
        if cuts:
            users = max(self.users(cuts[0]), 1)
            most_units = min(max(_RANKER_REQUESTS // 2 // users, 2), _MOST_RANKER_UNITS)
            return Split(1, cuts, self.unit, min(_RANKER_REQUESTS / users, 1.0), most_units)
        users = self.users()
        most_units = min(max(_RANKER_REQUESTS // users, 8), _MOST_RANKER_UNITS)
        requests_per_user = 1 if self.unit == "item" else min(max(mean_units / 10, 1), most_units)
        share = min(_RANKER_REQUESTS / users / requests_per_user, RANKER_USERS)
        return Split(1, (), self.unit, share, most_units, other_users=True)

    def _earlier_cuts(self, later: Sequence[float]) -> list[float]:
        """Returns a cut before the last tenth of the events up to the first `later` cut, if enough precede it."""
        if not later:
            return []
        earlier = f"SELECT time FROM {self.some_events} WHERE time <= {later[0]!r}"
        query = f"SELECT quantile_disc(time, {1 - _TIME_RATIO}) FROM ({earlier})"
        cut = self._scalar(f"SELECT max(time) FROM ({earlier}) WHERE time < ({query})")
        return [cut] if cut is not None and self.leaves_enough_to_train(cut) else []

    @cached_property
    def unit(self) -> Unit:
        """What is held out as one: a basket or, if times give no order, an item. All ranks must read it together."""
        return cast(Unit, self.ranks.broadcast(self._find_unit))

    def clock_rate(self, part: int = 0) -> int | None:
        """Returns the ticks per second of a log's times, or None if they only give an order."""
        if part not in self._clock_rates:
            self._clock_rates[part] = self._find_clock_rate(part)
        return self._clock_rates[part]

    def _find_clock_rate(self, part: int) -> int | None:
        if self._logs[part].time_type is not None:
            return 10**6
        times = f"SELECT approx_quantile(time::DOUBLE, 0.02), max(time) FROM events WHERE part = {part}"
        early, latest = self.connection.sql(times).fetchall()[0]
        # A date written as YYYYMMDD needs no unit.
        if early is not None and FIRST_PACKED_DATE <= early <= latest <= LAST_PACKED_DATE:
            return 1
        return unix_clock_rate(early or 0)

    def share_after(self, time: float) -> float:
        """Returns the share of the log's events that are later than `time`."""
        return float(self._scalar(f"SELECT avg((time > {time!r})::INT) FROM {self.some_events}") or 0)

    def latest_time(self) -> float:
        return cast(float, self._scalar("SELECT max(time) FROM logged"))

    def overlap(self, part: int) -> Overlap:
        """Measures how the held-out log `part` overlaps the events before it."""
        rates = {number: self.clock_rate(number) for number in self._logs}
        seconds = " ".join(f"WHEN {number} THEN time / {rate or 1}" for number, rate in rates.items())
        sampled = f"hash(user_key) % {self._stride} = 0"
        query = f"""
            WITH timed AS (
                    SELECT user_key, item_key, part, CASE part {seconds} END AS time FROM events WHERE {sampled}
                ),
                earlier AS (SELECT DISTINCT user_key, item_key, time, true AS again FROM timed WHERE part < {part}),
                ends AS (SELECT user_key, max(time) AS last FROM earlier GROUP BY user_key)
            SELECT avg((again IS NOT NULL)::INT), avg(coalesce(time < last AND again IS NULL, false)::INT),
                avg((time < (SELECT max(time) FROM timed WHERE part = 0))::INT)
            FROM timed LEFT JOIN earlier USING (user_key, item_key, time) LEFT JOIN ends USING (user_key)
            WHERE part = {part}
        """
        repeated, before_user, before_log = (share or 0.0 for share in self.connection.sql(query).fetchall()[0])
        return Overlap(repeated, before_user, before_log if rates[0] else 0.0)

    def users(self, after: float | None = None) -> int:
        """Returns how many users the log has, or how many have an event `after` this time."""
        later = "" if after is None else f"WHERE time > {after!r}"
        return int(self.ranks.broadcast(lambda: self._scalar(f"SELECT count(DISTINCT user_key) FROM logged {later}")))

    def is_constant_for_users(self, column: str) -> bool:
        """Returns whether no sampled user has two different values in this column of the copy."""
        varying = f"SELECT 1 FROM {self.some_users} GROUP BY user_key HAVING min({column}) <> max({column}) LIMIT 1"
        return not self.connection.sql(varying).fetchall()

    @property
    def some_events(self) -> str:
        """A subquery with a sample of the events."""
        return f"(SELECT * FROM logged WHERE tie % {self._stride} = 0)"

    @property
    def some_users(self) -> str:
        """A subquery with all events of a sample of the users."""
        return f"(SELECT * FROM logged WHERE hash(user_key) % {self._stride} = 0)"

    def _scalar(self, query: str) -> Any:
        return self.connection.sql(query).fetchall()[0][0]

    def _find_unit(self) -> Unit:
        if self.log.time is None:
            return "item"
        users = f"SELECT min(time) < max(time) AS apart FROM {self.some_users} GROUP BY user_key HAVING count(*) > 1"
        share = self._scalar(f"SELECT avg(apart::INT) FROM ({users})")
        return "item" if share is not None and share < _FEWEST_WITH_TWO_TIMES else "time"

    def _chosen_cuts(self, folds: int, data: DataConfig, may_choose: bool) -> list[float]:
        """Returns the cuts of a split by time, or none for a split by each user's last events."""
        rate = self.clock_rate()
        if data.split_after is not None and folds == 1:
            return [last_tick(data.split_after, rate or 1)]
        if data.split == "time" and not data.split_inferred:
            return self._time_cuts(folds, data.valid_ratio or _TIME_RATIO)
        if not (may_choose and rate and (data.split is None or data.split_inferred)):
            return []
        # A small log holds out more, so that its figures do not rest on a handful of events.
        ratio = data.valid_ratio or min(max(_WANTED_HELD_OUT / self.events, _TIME_RATIO), 2 * _TIME_RATIO)
        with suppress(UserError):
            cuts = self._time_cuts(folds, ratio)
            if self.leaves_enough_to_train(cuts[0]):
                return cuts
        return []

    def leaves_enough_to_train(self, cut: float) -> bool:
        """Returns whether at least a third of the events come no later than `cut`, with two from one user."""
        pair = f"SELECT 1 FROM {self.some_users} WHERE time <= {cut!r} GROUP BY user_key HAVING count(*) > 1 LIMIT 1"
        return self.share_after(cut) <= 2 / 3 and bool(self.connection.sql(pair).fetchall())

    def _time_cuts(self, folds: int, ratio: float) -> list[float]:
        """Returns the last time of each fold but the latest. Equal times stay together, and no fold is empty."""
        times = np.sort(self.connection.sql(f"SELECT time FROM {self.some_events}").fetchnumpy()["time"])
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
    """Copies the logs and opens them. The first is the log itself, and any others follow it in time.

    All ranks must call it. `scratch` is a folder that they all reach, and that the caller removes. Each rank sorts
    within `memory` bytes.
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
    ranks.share(scratch)
    files = [path for paths in copies.values() for path in paths]
    with database(files, scratch / f"spill-{ranks.rank}", memory, ranks.cores) as connection:
        view(connection, "logged", copies[0])
        yield Interactions(given, connection, ranks, guests[0])
    ranks.barrier()
