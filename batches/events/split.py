"""Decides which of a log's events train, and which are held out. Retrieval and ranking rows both use it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jagline.batches.keys.hashing import uniform

_USER_SALT = 19
_UNITS_PER_HELD_OUT = 10

# What is held out as one: all of a user's events at one time, those of one time and item, or each single event.
Unit = Literal["time", "item", "event"]


@dataclass(frozen=True)
class Split:
    """Divides events into folds. Fold 0 trains, and the folds from 1 to `held_out` follow it in time.

    Each of `cuts` is the last time of a fold. Without cuts, each held-out fold has one `unit` from the end of a user's
    history, and a user's first unit always trains. A long history gives a tenth of its units, up to `most_units`.
    """

    held_out: int
    cuts: tuple[float, ...] = ()
    unit: Unit = "time"
    user_share: float = 1.0  # the share of the users who are measured
    most_units: int = 1
    other_users: bool = False  # whether to prefer the users whom a split without this option does not measure

    def folds(
        self, user_keys: np.ndarray, times: np.ndarray, ties: np.ndarray, *, is_target: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns each event's fold. Events must be sorted by user, time and tie. Only units with a target count."""
        if self.cuts:
            return np.searchsorted(self.cuts, times)
        if not len(times):
            return np.zeros(0, np.int64)
        new_user = starts_run(user_keys)
        owners = np.cumsum(new_user) - 1
        # For each event, this counts its user's askable units up to and including its own.
        unit_numbers = np.cumsum(self.starts_asked_unit(user_keys, times, ties, is_target=is_target))
        unit_numbers -= unit_numbers[new_user][owners]
        units = np.maximum.reduceat(unit_numbers, np.flatnonzero(new_user))[owners]
        units_per_fold = np.clip(units // _UNITS_PER_HELD_OUT, 1, self.most_units)
        folds = np.maximum(self.held_out - (units - unit_numbers) // units_per_fold, 0)
        may_be_held_out = (unit_numbers > 0) & self.measures(user_keys)
        if self.unit == "item" and is_target is not None:  # Without an order, only the target itself is held out.
            may_be_held_out &= is_target
        return np.where(may_be_held_out, folds, 0)

    def starts_asked_unit(
        self, user_keys: np.ndarray, times: np.ndarray, ties: np.ndarray, *, is_target: np.ndarray | None
    ) -> np.ndarray:
        """Marks the events that begin a unit that a user can be asked for: one with a target, and not their first."""
        starts = self.starts_unit(user_keys, times, ties)
        if is_target is not None:
            starts[starts] = np.logical_or.reduceat(is_target, np.flatnonzero(starts))
        return np.asarray(starts & ~starts_run(user_keys))

    def describe(self, chosen: bool) -> str:
        """Returns a sentence for the log. If jagline has `chosen` the split, it also says why."""
        if self.cuts:
            why = ", as the log has clock times and a model must not learn from the future" if chosen else ""
            return f"Holding out the latest events{why}."
        if self.unit == "item":
            return "Holding out one item of each user at random."
        if not chosen:
            return "Holding out each user's last events."
        return (
            "Holding out each user's last events, as the times are no dates, or hardly differ. "
            "If they count days or the like on one clock for all users, set data.split=time."
        )

    def starts_unit(self, user_keys: np.ndarray, times: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """Marks the events that are the first of their unit."""
        if self.unit == "event":
            return np.ones(len(times), bool)
        return starts_run(user_keys, times) if self.unit == "time" else starts_run(user_keys, times, ties)

    def measures(self, user_keys: np.ndarray) -> np.ndarray:
        """Marks those of these users who are measured."""
        draws = uniform(user_keys, _USER_SALT)
        return draws >= 1 - self.user_share if self.other_users else draws < self.user_share


def starts_run(*columns: np.ndarray) -> np.ndarray:
    """Marks the rows that differ from the one before them in any of the columns."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts
