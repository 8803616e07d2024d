"""An event as the stores keep it: JSON of `[item, time, copy]`, and then an object if it has more to tell."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from jagline.trainer.serving.state.clock import Time, whole_as_integer

# The keys of `Event.details`. An event has those that the model read when it was stored.
TYPE = "type"
WEIGHT = "weight"
USER = "user"  # the user's features, by column


class Event(NamedTuple):
    item: str
    time: Time | None
    copy: int = 0  # numbers the events that one request or log has several times, since all of those count
    details: dict[str, Any] = {}  # noqa: RUF012 (never changed)


def encoded(item: str, time: Time | None, copy: int, details: dict[str, Any] | None) -> bytes:
    """Equal events give equal bytes, by which a store knows one that it has."""
    if details:
        return orjson.dumps([item, time, copy, details], option=orjson.OPT_SORT_KEYS)
    return orjson.dumps([item, time, copy])


def decoded(records: Sequence[bytes]) -> list[Event]:
    """One user's events."""
    events = [Event(*fields) for fields in orjson.loads(b"[" + b",".join(records) + b"]")]
    return events if len(set(map(_keys, events))) <= 1 else _stored_once(events)


def _keys(event: Event) -> tuple[str, ...]:
    return (*event.details, *event.details.get(USER, ()))


def _stored_once(events: list[Event]) -> list[Event]:
    """A log that is loaded again for a model that reads other columns stores its events anew. The fuller ones count."""
    versions: dict[tuple[str, Time | None], Counter[tuple[str, ...]]] = defaultdict(Counter)
    for event in events:
        versions[event.item, event.time][_keys(event)] += 1
    fullest = {
        place: max(counts, key=lambda keys: (counts[keys], len(keys), keys)) for place, counts in versions.items()
    }
    return [event for event in events if _keys(event) == fullest[event.item, event.time]]


def details_of(
    rows: int, types: pa.Array | None, weights: np.ndarray | None, features: Mapping[str, pa.Array]
) -> list[dict[str, Any]]:
    """Each event's details, from columns that have been read by their rules. `weights` are float32."""
    details: list[dict[str, Any]] = [{} for _ in range(rows)]
    if types is not None:
        for event, kind in zip(details, types.to_pylist(), strict=True):
            event[TYPE] = kind
    if weights is not None:
        # By way of text, the float32 nearest to 0.1 is stored as 0.1.
        for event, weight in zip(
            details, pa.array(weights, from_pandas=True).cast(pa.string()).to_pylist(), strict=True
        ):
            event[WEIGHT] = weight and whole_as_integer(float(weight))
    for name, values in features.items():
        for event, value in zip(details, values.to_pylist(), strict=True):
            event.setdefault(USER, {})[name] = _in_json(value)
    return details


def _in_json(value: Any) -> Any:
    """One spelling of a value, whether it came from a log or a request."""
    if isinstance(value, list):
        return list(map(_in_json, value))
    if isinstance(value, float):
        return whole_as_integer(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
