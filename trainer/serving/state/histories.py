"""Users' events in a store."""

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
from jagline.trainer.serving.state.ids import user_spelt
from jagline.trainer.serving.state.posted import PostedEvents
from jagline.trainer.serving.state.records import TYPE, USER, WEIGHT, decoded, encoded
from jagline.trainer.serving.state.store import Store

_CLOCK = "clock"
_USER_TYPE = "user_type"


class Histories:
    """It keeps each user's newest `limit` events. Threads may share it."""

    def __init__(self, store: Store, limit: int) -> None:
        self.store = store
        self.limit = limit
        self._settings: dict[str, str] = {}  # those that are set, since they never change

    @property
    def clock(self) -> Clock | None:
        """None until an event with a time is stored."""
        stored = self._setting(_CLOCK)
        return Clock(**json.loads(stored)) if stored else None

    def settle_clock(self, clock: Clock) -> Clock:
        """The state's clock, which becomes this one if there is none."""
        return self.clock or Clock(**json.loads(self.store.settle(_CLOCK, json.dumps(asdict(clock)))))

    @property
    def user_type(self) -> str | None:
        """`integer`, `text` or `binary`, as the first log that was loaded had its users."""
        return self._setting(_USER_TYPE)

    def settle_user_type(self, kind: str) -> None:
        self.store.settle(_USER_TYPE, kind)

    def add(self, rows: Sequence[Mapping[str, Any]], model: ItemModel) -> dict[str, int]:
        """Stores all of these events, or refuses all. Returns how many were `added`, `repeated`, or of `guests`."""
        if not rows:
            return {"added": 0, "repeated": 0, "guests": 0}
        posted = PostedEvents(rows, model, binary_users=self.user_type == "binary")
        times = self._times(posted)
        arrival = time.time()
        copies: Counter[tuple[str, bytes]] = Counter()
        records = defaultdict(list)
        for user, item, moment, details in zip(posted.users, posted.items, times, posted.details, strict=True):
            if user is not None:
                first = user, encoded(item, moment, 0, details)
                position = arrival if moment is None else float(moment)
                records[user].append((position, encoded(item, moment, copies[first], details)))
                copies[first] += 1
        added = self.store.add(records, self.limit) if records else 0
        return {"added": added, "repeated": copies.total() - added, "guests": len(rows) - copies.total()}

    def request_for(self, user: Any, model: ItemModel) -> dict[str, Any]:
        """The arguments of `model.recommend` that stand for this user's events."""
        name = self._name(user)
        events = decoded(self.store.records(name))
        settings = model.config.events
        earliest = min((event.time for event in events if event.time is not None), default=0)
        events = [event._replace(time=earliest) if event.time is None else event for event in events]
        if settings.same_time == "hash":  # such a model leaves the order of a basket to its caller
            identity = from_hex(name) if self.user_type == "binary" else name
            keys, _ = canonical_keys(model.item_ids([event.item for event in events]))
            ties = mix(mix(canonical_keys(pa.array([identity]))[0]) + keys)
            events = [events[place] for place in sorted(range(len(events)), key=lambda at: (events[at].time, ties[at]))]
        features: dict[str, Any] = next(
            (event.details[USER] for event in reversed(events) if USER in event.details), {}
        )
        # An event that was stored for a model without types was a target then.
        target = next(iter(settings.target or []), None)
        return {
            "history": [event.item for event in events],
            "times": [event.time for event in events] if settings.time else None,
            "types": [event.details.get(TYPE, target) for event in events] if settings.type else None,
            "weights": [event.details.get(WEIGHT) for event in events] if settings.weight else None,
            "user": {name: value for name, value in features.items() if name in model.encoder.user_columns},
        }

    def erase(self, user: Any) -> int:
        """Returns how many events the user had."""
        return self.store.erase(self._name(user))

    def _name(self, user: Any) -> str:
        try:
            name = user_spelt(user, self.user_type == "binary")
        except BadValueError as error:
            raise UserError(f"The user's ID is wrong: {error.problem}") from None
        if name is None:
            raise UserError("The user's ID is empty.")
        return name

    def _times(self, posted: PostedEvents) -> Sequence[Time | None]:
        if not posted.times:
            return [None] * len(posted.users)
        if self.clock is None:
            clock = posted.clock()
            posted.times_on(clock)  # a refused request must not settle it
            self.settle_clock(clock)
        assert self.clock is not None
        return posted.times_on(self.clock)

    def _setting(self, name: str) -> str | None:
        if name not in self._settings and (value := self.store.setting(name)) is not None:
            self._settings[name] = value
        return self._settings.get(name)
