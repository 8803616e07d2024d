"""The columns of a ranking row. Preparing and reranking both get theirs here."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.ranking.users import UserEvents
from jagline.configs.contract import folded
from jagline.configs.prepare import PrepareConfig

COUNTS = ("user_count", "item_count", "user_item_count")
AGES = ("user_recency", "item_recency", "item_recency_10", "user_item_recency")
RATES = ("user_label_rate", "item_label_rate", "user_item_label")
HISTORY = ("history_item", "history_age", "history_label")


def unused_name(name: str, taken: Iterable[str]) -> str:
    spellings = set(map(folded, taken))
    while folded(name) in spellings:
        name = f"{name}_" if ":" not in name else name.replace(":", "_")
    return name


def column_names(settings: PrepareConfig) -> dict[str, str]:
    """What our columns are called in the rows. The log's own keep their names, and ours give way."""
    labelled = settings.task is not None
    taken = [
        settings.user,
        settings.item,
        settings.time,
        settings.task.label if settings.task else None,
        *(settings.context or []),
    ]
    ours = ["request", *COUNTS, *AGES, *((*RATES, *HISTORY) if labelled else ("label", *HISTORY[:2]))]
    return {name: unused_name(name, filter(None, taken)) for name in ours}


@dataclass
class Candidates:
    """Per row: an item, for the user whose earlier events are `starts:stops`, at a time."""

    starts: np.ndarray
    stops: np.ndarray
    times: np.ndarray
    item_keys: np.ndarray
    item_states: pa.Table  # from `items.item_states`


def features(events: UserEvents, rows: Candidates, settings: PrepareConfig) -> dict[str, pa.Array]:
    """Ages are in seconds or, if the log's times are plain numbers, in their unit. What never happened is null."""
    unit = 1e6 if settings.timestamps else 1.0

    def ages(now: np.ndarray, then: np.ndarray, unknown: np.ndarray | None = None) -> pa.Array:
        return pa.array(((now - then) / unit).astype(np.float32), mask=unknown)

    def since(then: pa.Array | pa.ChunkedArray) -> pa.Array:
        return ages(rows.times, then.fill_null(0).to_numpy(), then.is_null().to_numpy(zero_copy_only=False))

    def single(numbers: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pa.array(numbers.to_numpy(zero_copy_only=False).astype(np.float32), from_pandas=True)

    counts, item, log = rows.stops - rows.starts, rows.item_states, events.columns
    pair_counts, pair_positions = events.with_item(rows.item_keys, rows.starts, rows.stops)
    last, last_of_pair = pa.array(rows.stops - 1, mask=counts == 0), pa.array(pair_positions, mask=pair_counts == 0)
    lengths = np.minimum(counts, settings.history or 0)
    earlier, offsets = ranges(rows.stops - lengths, lengths), pa.array(offsets_of(lengths), pa.int32())
    columns = {
        "user_count": pa.array(counts),
        "item_count": pa.array(item["count"].fill_null(0).to_numpy()),
        "user_item_count": pa.array(pair_counts),
        "user_recency": since(log["time"].take(last)),
        "item_recency": since(item["time"]),
        "item_recency_10": since(item["recent_since"]),
        "user_item_recency": since(log["time"].take(last_of_pair)),
    }
    history = {
        "history_item": log["item"].take(earlier),
        "history_age": ages(np.repeat(rows.times, lengths), events.times[earlier]),
    }
    if settings.task is not None:
        columns["user_label_rate"] = single(log["label_mean"].take(last))
        columns["item_label_rate"] = single(item["label_mean"])
        columns["user_item_label"] = single(log["label"].take(last_of_pair))
        history["history_label"] = single(log["label"].take(earlier))
    columns |= {name: pa.ListArray.from_arrays(offsets, entries) for name, entries in history.items()}
    names = column_names(settings)
    return {names[name]: array for name, array in columns.items()}
