"""Which of a log's events train, and which are held out. Retrieval and ranking rows both split by this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jagline.configs.common.hashing import uniform

_USER_SALT = 19

# What is held out as one: all of a user's events at one time, those of one time and item, or each single event.
Unit = Literal["time", "item", "event"]


@dataclass(frozen=True)
class Split:
    """Fold 0 trains, and the folds from 1 to `held_out` follow it in time.

    With `cuts`, each is the last time of a fold. Without, each held-out fold has one `unit` from the end of a user's
    history, and a user's first always trains.
    """

    held_out: int
    cuts: tuple[float, ...] = ()
    unit: Unit = "time"
    user_share: float = 1.0  # of the users who are measured

    def folds(self, user_keys: np.ndarray, times: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """Each event's fold. The events are in order of user, time and tie."""
        if self.cuts:
            return np.searchsorted(self.cuts, times)
        new_user = starts_run(user_keys)
        units = np.cumsum(self.starts_unit(user_keys, times, ties))
        owners = np.cumsum(new_user) - 1
        first_units = units[new_user]
        last_units = np.append(first_units[1:] - 1, units[-1:])
        folds = np.maximum(self.held_out - (last_units[owners] - units), 0)
        return np.where((units > first_units[owners]) & self.measures(user_keys), folds, 0)

    def describe(self, chosen: bool) -> str:
        """A sentence for the log. If jagline has `chosen` the split, it also says why."""
        if self.cuts:
            why = ", as the log has clock times and a model must not learn from the future" if chosen else ""
            return f"Holding out the latest events{why}."
        if not chosen:
            return "Holding out each user's last events."
        return (
            "Holding out each user's last events, as the times are no dates, or hardly differ. "
            "If they count days or the like on one clock for all users, set data.split=time."
        )

    def starts_unit(self, user_keys: np.ndarray, times: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """Whether each event is the first of its unit."""
        if self.unit == "event":
            return np.ones(len(times), bool)
        return starts_run(user_keys, times) if self.unit == "time" else starts_run(user_keys, times, ties)

    def measures(self, user_keys: np.ndarray) -> np.ndarray:
        """Whether each of these users is among those who are measured."""
        return uniform(user_keys, _USER_SALT) < self.user_share


def starts_run(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the one before it in any of the columns."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts
