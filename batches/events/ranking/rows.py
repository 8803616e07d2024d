"""Computes the columns of a ranking row, for both preparing and reranking."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.ranking.items import RECENT_EVENTS, ItemStates
from jagline.batches.events.ranking.users import UserEvents
from jagline.configs.contract import folded
from jagline.configs.prepare import PrepareConfig

COUNTS = ("user_count", "item_count", "user_item_count")
AGES = ("user_recency", "item_recency", "item_recency_10", "user_item_recency")
RATES = ("user_label_rate", "item_label_rate", "user_item_label")
HISTORY = ("history_item", "history_age", "history_label")


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Returns `name`, changed if need be so that it differs from all that are `taken`."""
    spellings = set(map(folded, taken))
    while folded(name) in spellings:
        name = f"{name}_" if ":" not in name else name.replace(":", "_")
    return name


def column_names(settings: PrepareConfig) -> dict[str, str]:
    """Returns the name in the rows of each computed column. It is changed if a column of the log has it already."""
    labelled = settings.task is not None
    taken = [
        settings.user,
        settings.item,
        settings.time,
        settings.task.label if settings.task else None,
        *(settings.context or []),
    ]
    computed = ["request", *COUNTS, *AGES, *((*RATES, *HISTORY) if labelled else ("label", *HISTORY[:2]))]
    return {name: unused_name(name, filter(None, taken)) for name in computed}


@dataclass
class Candidates:
    """The rows to compute. Each is an item at a time, for the user whose earlier events are `starts:stops`."""

    starts: np.ndarray
    stops: np.ndarray
    times: np.ndarray
    item_keys: np.ndarray
    item_states: ItemStates


def features(events: UserEvents, rows: Candidates, settings: PrepareConfig) -> dict[str, pa.Array]:
    """Returns the computed columns. A value about an event that never happened is null.

    Ages are in seconds or, if the log's times are plain numbers, in their unit.
    """
    unit = 1e6 if settings.timestamps else 1.0

    def ages(now: np.ndarray, then: np.ndarray, known: np.ndarray | None = None) -> pa.Array:
        return _float32_array(np.divide(now - then, unit, out=np.empty(len(now), np.float32)), known)

    def values_at(name: str, positions: np.ndarray) -> np.ndarray:
        """Returns a column's values at these positions. A row without such an event gets an arbitrary value."""
        values = events.columns[name].to_numpy(zero_copy_only=False)
        return values.take(positions, mode="clip") if len(values) else np.zeros(len(positions), values.dtype)

    def rates(values: np.ndarray, known: np.ndarray | bool = True) -> pa.Array:
        return _float32_array(values.astype(np.float32), ~np.isnan(values) & known)

    counts = rows.stops - rows.starts
    item = rows.item_states
    pair_counts, last_of_pair = events.with_item(rows.item_keys, rows.starts, rows.stops)
    lengths = np.minimum(counts, settings.history or 0)
    earlier = ranges(rows.stops - lengths, lengths)
    offsets = pa.array(offsets_of(lengths).astype(np.int32))
    columns = {
        "user_count": pa.array(counts),
        "item_count": pa.array(item.counts),
        "user_item_count": pa.array(pair_counts),
        "user_recency": ages(rows.times, values_at("time", rows.stops - 1), counts > 0),
        "item_recency": ages(rows.times, item.last_times, item.counts > 0),
        "item_recency_10": ages(rows.times, item.recent_since, item.counts >= RECENT_EVENTS),
        "user_item_recency": ages(rows.times, values_at("time", last_of_pair), pair_counts > 0),
    }
    history = {
        "history_item": pc.take(events.columns["item"], earlier, boundscheck=False),
        "history_age": ages(np.repeat(rows.times, lengths), values_at("time", earlier)),
    }
    if item.label_means is not None:
        columns["user_label_rate"] = rates(values_at("label_mean", rows.stops - 1), counts > 0)
        columns["item_label_rate"] = rates(item.label_means, item.counts > 0)
        columns["user_item_label"] = rates(values_at("label", last_of_pair), pair_counts > 0)
        history["history_label"] = rates(values_at("label", earlier))
    columns |= {name: pa.ListArray.from_arrays(offsets, entries) for name, entries in history.items()}
    names = column_names(settings)
    return {names[name]: array for name, array in columns.items()}


def _float32_array(values: np.ndarray, known: np.ndarray | None) -> pa.Array:
    """Returns float32 values as an array that is null where they are not known. `pa.array` is far slower at it."""
    validity = None if known is None else pa.py_buffer(np.packbits(known, bitorder="little"))
    return pa.Array.from_buffers(pa.float32(), len(values), [validity, pa.py_buffer(values)])
