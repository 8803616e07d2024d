"""Encodes an event for a store, as the JSON `[item, time, copy]` or `[item, time, copy, details]`."""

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
    copy: int = 0  # tells apart the equal events of one request or log, all of which count
    details: dict[str, Any] = {}  # noqa: RUF012 (never changed)


def encoded(item: str, time: Time | None, copy: int, details: dict[str, Any] | None) -> bytes:
    """Returns an event's record. Equal events give equal bytes, which is how a store recognises a repeat."""
    if details:
        return orjson.dumps([item, time, copy, details], option=orjson.OPT_SORT_KEYS)
    return orjson.dumps([item, time, copy])


def decoded(records: Sequence[bytes]) -> list[Event]:
    """Returns one user's events from that user's records."""
    events = [Event(*fields) for fields in orjson.loads(b"[" + b",".join(records) + b"]")]
    has_one_version = len(set(map(_detail_names, events))) <= 1
    return events if has_one_version else _without_duplicates(events)


def _detail_names(event: Event) -> tuple[str, ...]:
    """Returns the names of the details and the user features that the event was stored with."""
    return (*event.details, *event.details.get(USER, ()))


def _without_duplicates(events: list[Event]) -> list[Event]:
    """Drops the duplicates that arise when a log is loaded again for a model that reads other columns.

    For each item and time, it keeps the version with the most events, and among those the one with the most details.
    """
    versions: dict[tuple[str, Time | None], Counter[tuple[str, ...]]] = defaultdict(Counter)
    for event in events:
        versions[event.item, event.time][_detail_names(event)] += 1
    kept_version = {}
    for item_and_time, counts in versions.items():
        kept_version[item_and_time] = max(counts, key=lambda keys: (counts[keys], len(keys), keys))
    return [event for event in events if _detail_names(event) == kept_version[event.item, event.time]]


def details_of(
    rows: int, types: pa.Array | None, weights: np.ndarray | None, features: Mapping[str, pa.Array]
) -> list[dict[str, Any]]:
    """Returns each event's details, from columns that the input contract has read. `weights` are float32."""
    details: list[dict[str, Any]] = [{} for _ in range(rows)]
    if types is not None:
        for event, kind in zip(details, types.to_pylist(), strict=True):
            event[TYPE] = kind
    if weights is not None:
        # By way of text, the float32 nearest to 0.1 is stored as 0.1.
        texts = pa.array(weights, from_pandas=True).cast(pa.string()).to_pylist()
        for event, text in zip(details, texts, strict=True):
            event[WEIGHT] = None if text is None else whole_as_integer(float(text))
    for name, values in features.items():
        for event, value in zip(details, values.to_pylist(), strict=True):
            event.setdefault(USER, {})[name] = _in_json(value)
    return details


def _in_json(value: Any) -> Any:
    """Returns the value in a form that is the same whether it came from a log or from a request."""
    if isinstance(value, list):
        return list(map(_in_json, value))
    if isinstance(value, float):
        return whole_as_integer(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
