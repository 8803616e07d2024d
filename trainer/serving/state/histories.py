"""Stores users' events, and reads them back as a history to recommend from."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.keys.hashing import mix
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.attributes import from_hex
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.clock import Clock, Time
from jagline.trainer.serving.state.ids import user_id_text
from jagline.trainer.serving.state.posted import PostedEvents
from jagline.trainer.serving.state.records import TYPE, USER, WEIGHT, Event, decoded, encoded
from jagline.trainer.serving.state.store import Store

_CLOCK = "clock"
_USER_TYPE = "user_type"


class Histories:
    """Keeps each user's newest `limit` events in a store. Threads may share it."""

    def __init__(self, store: Store, limit: int) -> None:
        self.store = store
        self.limit = limit
        self._settings: dict[str, str] = {}  # a cache, since a setting never changes once it is set

    @property
    def clock(self) -> Clock | None:
        """The unit of the stored times. It is None until an event with a time is stored."""
        stored = self._setting(_CLOCK)
        return Clock(**json.loads(stored)) if stored else None

    def set_clock_once(self, clock: Clock) -> Clock:
        """Gives the state this clock unless it has one already, and returns the clock that it has."""
        return self.clock or Clock(**json.loads(self.store.set_once(_CLOCK, json.dumps(asdict(clock)))))

    @property
    def user_type(self) -> str | None:
        """The type of the users' IDs in the first log that was loaded: `integer`, `text` or `binary`."""
        return self._setting(_USER_TYPE)

    def set_user_type_once(self, kind: str) -> None:
        self.store.set_once(_USER_TYPE, kind)

    def add(self, rows: Sequence[Mapping[str, Any]], model: ItemModel) -> dict[str, int]:
        """Stores all of these events, or refuses all.

        Returns how many were `added`, how many were `repeated` from earlier requests, and how many were of `guests`,
        whose events are not kept.
        """
        if not rows:
            return {"added": 0, "repeated": 0, "guests": 0}
        posted = PostedEvents(rows, model, binary_users=self.user_type == "binary")
        times = self._times(posted)
        arrival = time.time()
        # Equal events within one request are numbered, so that all of them count while a retry of the request does not.
        copies: Counter[tuple[str, bytes]] = Counter()
        records = defaultdict(list)
        for user, item, moment, details in zip(posted.users, posted.items, times, posted.details, strict=True):
            if user is not None:
                event_key = (user, encoded(item, moment, 0, details))
                position = arrival if moment is None else float(moment)
                records[user].append((position, encoded(item, moment, copies[event_key], details)))
                copies[event_key] += 1
        added = self.store.add(records, self.limit) if records else 0
        return {"added": added, "repeated": copies.total() - added, "guests": len(rows) - copies.total()}

    def request_for(self, user: Any, model: ItemModel) -> dict[str, Any]:
        """Returns this user's stored events as keyword arguments for `model.recommend`."""
        name = self._name(user)
        events = decoded(self.store.records(name))
        settings = model.config.events
        earliest = min((event.time for event in events if event.time is not None), default=0)
        events = [event._replace(time=earliest) if event.time is None else event for event in events]
        if settings.same_time == "hash":
            events = self._in_training_order(events, name, model)
        features = _latest_features(events)
        # An event without a type was stored for a model that had no types, to which every event was a target.
        target = next(iter(settings.target or []), None)
        return {
            "history": [event.item for event in events],
            "times": [event.time for event in events] if settings.time else None,
            "types": [event.details.get(TYPE, target) for event in events] if settings.type else None,
            "weights": [event.details.get(WEIGHT) for event in events] if settings.weight else None,
            "user": {name: value for name, value in features.items() if name in model.encoder.user_columns},
        }

    def erase(self, user: Any) -> int:
        """Erases the user's events, and returns how many there were."""
        return self.store.erase(self._name(user))

    def _in_training_order(self, events: list[Event], name: str, model: ItemModel) -> list[Event]:
        """Orders events of the same time by a hash of user and item, as in training. `recommend` does not."""
        user_id = from_hex(name) if self.user_type == "binary" else name
        item_keys, _ = canonical_keys(model.item_ids([event.item for event in events]))
        user_keys, _ = canonical_keys(pa.array([user_id]))
        tie_breakers = mix(mix(user_keys) + item_keys)
        order = sorted(range(len(events)), key=lambda index: (events[index].time, tie_breakers[index]))
        return [events[index] for index in order]

    def _name(self, user: Any) -> str:
        """Returns the text under which this user is stored."""
        try:
            name = user_id_text(user, self.user_type == "binary")
        except BadValueError as error:
            raise UserError(f"The user's ID is wrong: {error.problem}") from None
        if name is None:
            raise UserError("The user's ID is empty.")
        return name

    def _times(self, posted: PostedEvents) -> Sequence[Time | None]:
        """Returns the events' times on the state's clock. The first request with times chooses that clock."""
        if not posted.times:
            return [None] * len(posted.users)
        if self.clock is None:
            clock = posted.clock()
            posted.times_on(clock)  # raises for a wrong time, so that a refused request sets no clock
            self.set_clock_once(clock)
        assert self.clock is not None
        return posted.times_on(self.clock)

    def _setting(self, name: str) -> str | None:
        if name not in self._settings and (value := self.store.setting(name)) is not None:
            self._settings[name] = value
        return self._settings.get(name)


def _latest_features(events: list[Event]) -> dict[str, Any]:
    """Returns the user's features from the newest event that has any."""
    return next((event.details[USER] for event in reversed(events) if USER in event.details), {})
