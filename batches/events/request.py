"""Turns the history in a request into the columns that a log's rows have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_text, numbers, parsed_times
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import HISTORY, MOMENTS, SECONDS, TYPES, WEIGHTS
from jagline.batches.events.interactions import unix_clock_rate
from jagline.batches.events.log import event_weights, type_keys
from jagline.configs.common.errors import UserError

Values = Sequence[Any] | None


def history_columns(
    encoder: EventEncoder, items: pa.Array, times: Values, types: Values, weights: Values
) -> dict[str, pa.Array]:
    """Returns one user's row. The other lists are parallel to `items`, and an event without an item is left out."""
    keys, present = canonical_keys(items)
    lists = {HISTORY: keys.view(np.int64)}
    for name, values in {"times": times, "types": types, "weights": weights}.items():
        if values is None:
            continue
        if isinstance(values, str | bytes) or len(values) != len(items):
            raise UserError(f"`{name}` must be a list with one value for each of the history's {len(items):,} items.")
        try:
            lists |= _read(encoder, name, list(values))
        except (BadValueError, pa.ArrowException, OverflowError) as error:
            problem = getattr(error, "problem", None) or "the values are not of one kind."
            raise UserError(f"In `{name}`: {problem}") from None
    kept = slice(None) if present is None else present
    return {name: pa.LargeListArray.from_arrays([0, len(array[kept])], array[kept]) for name, array in lists.items()}


def _read(encoder: EventEncoder, name: str, values: list[Any]) -> dict[str, np.ndarray]:
    if name == "times":
        ticks, seconds = _times(pa.array(values))
        return {MOMENTS: ticks, SECONDS: seconds}
    column, option = (TYPES, "--type") if name == "types" else (WEIGHTS, "--weight")
    if column not in encoder.event_columns:
        raise UserError(f"The model was trained without {option}, so it takes no `{name}`.")
    if name == "weights":
        return {WEIGHTS: event_weights(pa.array(values), name)}
    return {TYPES: type_keys(pa.array([type_text(value) for value in values], pa.large_string()))}


def type_text(value: Any) -> str | None:
    """Returns an event type as the text that Arrow would make of the same value in a log."""
    return value if value is None or isinstance(value, str) else str(pa.scalar(value).cast(pa.string()).as_py())


def _times(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the times in their own unit, which orders them exactly, and in seconds."""
    array = parsed_times(array) if is_text(array.type) else array
    is_dated = pa.types.is_temporal(array.type)
    if is_dated:
        array = array.cast(pa.timestamp("us", getattr(array.type, "tz", None)), safe=False)
    ticks, present = numbers(array)
    if (present is not None and not present.all()) or not np.isfinite(ticks).all():
        raise BadValueError("an event has no time. Give every event one, or leave `times` out.")
    return ticks, ticks / (10**6 if is_dated else unix_clock_rate(ticks.max(initial=0)) or 1)
