"""Describes what kind of log a model was fitted on, from the log's own statistics."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.interactions import Interactions
from jagline.batches.events.log import EventLog, type_keys
from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format

FORMAT = 1
# If a smaller share of the target events are repeats, they are taken for slips, or for corrections of a rating.
_FEWEST_REPEATS = 0.02
_SMALLEST_BASKETS = 1.25  # events at one time, on average
_SESSION_PAUSE = 1800  # seconds
_MOST_OTHER_TYPES = 7
_SHOWN_TYPES = 10


@dataclass(frozen=True)
class LogTraits:
    """Facts about a log. The defaults apply to a model that was stored without them."""

    ordered: bool = True  # whether times tell a user's events apart
    timestamps: bool = False  # whether the times were written as dates, and not as numbers
    clock_rate: int | None = None  # the ticks in a second, if they are clock times
    shared_clock: bool = False  # whether two users' times can be compared
    basket_size: float = 1.0  # a user's events at one time, on average
    session_size: float | None = None  # the baskets between two long pauses, on average
    one_session_share: float | None = None  # the share of the users who never pause for long
    mean_history: float = 0.0
    median_history: int = 0
    long_history: int = 0  # A tenth of the users have at least this many events.
    # This is the share of the target events after a user's first whose item the user has had before.
    repeat_share: float = 0.0
    target_share: float = 1.0  # the share of the events that are targets
    other_types: list[str] = field(default_factory=list)  # the commonest types that are not targets
    typical_weight: float = 1.0
    reads_times: bool = False  # whether the head is given the time between events

    @property
    def repeats(self) -> bool:
        return self.repeat_share >= _FEWEST_REPEATS

    @property
    def has_baskets(self) -> bool:
        return self.ordered and self.basket_size >= _SMALLEST_BASKETS

    def read_as(self, parent: "LogTraits") -> "LogTraits":
        """Returns the traits for a warm start, whose weights expect events to be encoded as the parent's were."""
        kept = ("ordered", "shared_clock", "basket_size", "other_types", "typical_weight", "reads_times")
        return replace(self, **{name: getattr(parent, name) for name in kept})

    def describe(self, targets: list[str]) -> list[str]:
        """Returns a few sentences for the user."""
        lines = [f"Histories: {self.median_history:,} events at the median, {self.long_history:,} or more for a tenth."]
        if not self.ordered:
            lines.append("Order: none, as a user's events have no times that differ.")
        elif self.clock_rate:
            lines.append("Order: by clock times.")
        else:
            lines.append(
                f"Order: by numbers that {'all users share' if self.shared_clock else 'each user counts anew'}."
            )
        if self.has_baskets:
            lines.append(f"Baskets: {self.basket_size:.1f} events at one time, on average.")
        if self.session_size is not None and self.session_size >= _SMALLEST_BASKETS:
            lines.append(
                f"Sessions, which end at a pause of half an hour: {self.session_size:.1f} distinct times on average. "
                f"{self.one_session_share:.0%} of the users have only one."
            )
        if targets:
            others = ", ".join(self.other_types) or "none"
            lines.append(f"Types: {self.target_share:.1%} of the events are {' or '.join(targets)}. Others: {others}.")
        if self.ordered:
            lines.append(
                f"Repeats: {self.repeat_share:.1%} of a user's later target events have an earlier one's item."
            )
        return lines

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the traits as arrays for `Statistics`, which checkpoints and bundles store."""
        return {"format": np.array([FORMAT]), "json": np.frombuffer(json.dumps(asdict(self)).encode(), np.uint8)}

    @classmethod
    def stored_in(cls, statistics: Statistics) -> Self:
        arrays = statistics.arrays.get("traits")
        if arrays is None:
            return cls()
        check_format(arrays["format"][0], FORMAT, "The description of the log")
        return cls(**json.loads(arrays["json"].tobytes()))


def check_has_order(traits: LogTraits, log: EventLog) -> None:
    """Refuses a log without times for a model that has learned from the order of events."""
    if traits.ordered and log.time is None:
        raise UserError("This model needs the log's time column. Name it with --time, or with events.time.")


def find_traits(interactions: Interactions) -> LogTraits:
    """Measures the traits on a sample of about a million events. All ranks must call it."""
    ordered = interactions.unit != "item"
    return LogTraits(**interactions.ranks.broadcast(lambda: _measured(interactions, ordered)))


def _measured(interactions: Interactions, ordered: bool) -> dict[str, Any]:
    log = interactions.log
    rate = interactions.clock_rate()
    traits: dict[str, Any] = {"ordered": ordered, "timestamps": log.time_type is not None, "clock_rate": rate}
    if log.type:
        traits |= _types(interactions)
    if log.weight:
        traits |= _weights(interactions)
    is_target = "is_target" if log.event_columns else "true"
    events = f"SELECT DISTINCT user_key, item_key, time, tie, {is_target} AS is_target FROM {interactions.some_users}"
    query = f"""
        WITH distinct_events AS ({events}),
            users AS (
                SELECT count(*) AS events, count(DISTINCT time) AS baskets, min(time) AS began
                FROM distinct_events GROUP BY user_key
            ),
            targets AS (
                SELECT time > min(time) OVER (PARTITION BY user_key) AS is_later,
                    time > min(time) OVER (PARTITION BY user_key, item_key) AS is_repeat
                FROM distinct_events WHERE is_target
            )
        SELECT avg(events), quantile_disc(events, 0.5), quantile_disc(events, 0.9), sum(events) / sum(baskets),
            avg((began = (SELECT min(began) FROM users))::INT), (SELECT avg(is_repeat::INT) FROM targets WHERE is_later)
        FROM users
    """
    mean, median, long, basket_size, beginning_first, repeats = interactions.connection.sql(query).fetchall()[0]
    if mean is None:  # A large log may have so few users that none is in the sample.
        return traits
    traits |= {"mean_history": mean, "median_history": median, "long_history": long}
    # If most users begin at the same time, each counts from their own start.
    traits["shared_clock"] = bool(rate) or beginning_first < 0.5
    if ordered:
        traits |= {"basket_size": basket_size, "repeat_share": repeats or 0.0}
        if rate:
            traits |= _sessions(interactions, rate)
    return traits


def _sessions(interactions: Interactions, rate: int) -> dict[str, Any]:
    query = f"""
        WITH baskets AS (SELECT DISTINCT user_key, time FROM {interactions.some_users}),
            pauses AS (
                SELECT user_key, time - lag(time) OVER (PARTITION BY user_key ORDER BY time) AS pause FROM baskets
            ),
            users AS (
                SELECT count(*) AS baskets, 1 + count(*) FILTER (pause > {_SESSION_PAUSE * rate}) AS sessions
                FROM pauses GROUP BY user_key
            )
        SELECT sum(baskets) / sum(sessions), avg((sessions = 1)::INT) FROM users
    """
    size, share = interactions.connection.sql(query).fetchall()[0]
    return {"session_size": size, "one_session_share": share}


def _types(interactions: Interactions) -> dict[str, Any]:
    log = interactions.log
    query = "SELECT min(type), type_key, count(*) FROM logged WHERE type_key <> 0 GROUP BY 2 ORDER BY 3 DESC, 1"
    names, keys, counts = interactions.connection.sql(query).to_arrow_table().columns
    wanted = type_keys(log.targets)
    for target, is_present in zip(log.targets, np.isin(wanted, keys.to_numpy()), strict=True):
        if not is_present:
            raise _no_such_type(
                interactions, f"has no event of the type {target!r:.60}", names[:_SHOWN_TYPES].to_pylist()
            )
    if not log.targets:
        raise _no_such_type(interactions, "needs the type to predict", names[:_SHOWN_TYPES].to_pylist())
    is_target = np.isin(keys.to_numpy(), wanted)
    return {
        "target_share": float(counts.to_numpy()[is_target].sum() / interactions.events),
        "other_types": names.filter(~is_target)[:_MOST_OTHER_TYPES].to_pylist(),
    }


def _no_such_type(interactions: Interactions, problem: str, commonest: list[str]) -> UserError:
    listed = ", ".join(f"{name!r:.40}" for name in commonest) or "nothing"
    log = interactions.log
    return UserError(f"{log.source.name} {problem}. Its column {log.type!r} holds {listed}: name one with --target.")


def _weights(interactions: Interactions) -> dict[str, Any]:
    query = "SELECT quantile_disc(weight, 0.5) FROM {} WHERE weight > 0 AND NOT isnan(weight)"
    for events in (interactions.some_events, "logged"):
        if median := interactions.connection.sql(query.format(events)).fetchall()[0][0]:
            return {"typical_weight": median}
    log = interactions.log
    raise UserError(f"No event of {log.source.name} has a weight above 0. Check the column {log.weight!r}.")
