"""Encodes users and items as rows of one layout. A user's row lacks the item features, and an item's the user's."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import ListCutter, floats, numbers, offsets_of
from jagline.batches.encode.block import Block, Ragged, concatenate
from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import (
    EXAMPLE,
    HISTORY,
    MOMENTS,
    SECONDS,
    TARGET_WEIGHTS,
    TARGETS,
    TYPES,
    WEIGHTS,
    Examples,
)
from jagline.batches.events.log import type_keys
from jagline.batches.events.traits import LogTraits
from jagline.batches.features.encoder import Columns, Encoder
from jagline.batches.features.registry import model_columns
from jagline.batches.keys.hashing import mix
from jagline.configs.resolved import ResolvedEvents
from jagline.configs.run import RunConfig

_CATALOGUE_CHUNK = 1 << 16
LARGEST_WEIGHT = 4.0


def event_columns(config: RunConfig, traits: LogTraits) -> list[str]:
    """Returns the names of the lists that the model reads besides the history's items."""
    is_read = {TYPES: config.events.type, WEIGHTS: config.events.weight, SECONDS: traits.reads_times}
    return [name for name, wanted in is_read.items() if wanted]


def examples_for(config: RunConfig, traits: LogTraits, features: list[str], clock_rate: int | None) -> Examples:
    """Returns the `Examples` that make this model's rows, with nothing held out, from a log with this `clock_rate`."""
    events = ResolvedEvents.of(config)
    columns = event_columns(config, traits)
    return Examples(None, events.max_length, features, events.same_time == "basket", clock_rate, columns)


class EventEncoder(Encoder):
    """Encodes a user's row. Its block's sequences are the history and any targets, as rows of the catalogue.

    Beside its `ids`, the history has the `ages`, `weights` and `types` of `EventLists`, and may have `seconds`.
    """

    pools = False

    def __init__(self, config: RunConfig, statistics: Statistics) -> None:
        super().__init__(config, statistics)
        self.catalogue = Catalogue.stored_in(statistics)
        self.traits = LogTraits.stored_in(statistics)
        self.event_columns = event_columns(config, self.traits)
        self.type_count = 1 + max(len(self.traits.other_types), 1) if config.events.type else 1
        rows, targets = statistics.arrays["windows"]["counts"].tolist()
        self.targets_per_row: float = targets / rows
        self._all_columns = list(model_columns(config))
        self.user_columns = [name for name in self._all_columns if name not in self.catalogue.table.column_names]

    def columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        held_out = [MOMENTS, TARGETS, EXAMPLE] if labelled and not training else []
        if held_out and WEIGHTS in self.event_columns:
            held_out.append(TARGET_WEIGHTS)
        return [HISTORY, *self.event_columns, *held_out, *self.user_columns]

    def optional_columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        return []

    def watched_columns(self) -> list[str]:
        return []

    def encode(
        self, columns: Columns, row_ids: np.ndarray | None = None, labelled: bool = False, training: bool = False
    ) -> Block:
        """Encodes users' rows. Items that the catalogue lacks are dropped from a history, and are -1 among the targets.

        Given `MOMENTS`, events of one time are put in the order of their item IDs, as a request sends them. A history
        without its `event_columns` counts as target events of the typical weight, at unknown times.
        """
        users = len(columns[HISTORY])
        block = self._encode_side({name: columns[name] for name in self.user_columns}, users, row_ids, training)
        entries, owners = list_entries(columns[HISTORY])
        keys, present = numbers(entries)
        items = self.catalogue.rows_of(keys)
        given = {name: list_entries(columns[name])[0] for name in (MOMENTS, *self.event_columns) if name in columns}
        types = self.encoded_types(numbers(given[TYPES])[0] if TYPES in given else None, len(keys))
        known = np.flatnonzero(items >= 0 if present is None else (items >= 0) & present)
        if not training and self.config.events.same_time == "basket" and (MOMENTS in given or not self.traits.ordered):
            moments = [numbers(given[MOMENTS])[0][known]] if self.traits.ordered else []
            by_id = self.catalogue.id_order[items[known]]
            known = known[np.lexsort((-types[known].argmax(1), by_id, *moments, owners[known]))]
        history = _ragged(items[known], owners[known], users)
        later_events = np.repeat(history.offsets[1:], history.lengths) - 1 - np.arange(len(known))
        # Ages come from positions alone, so a caller who sends no times gets the same list as one who does.
        age_per_event = 1 / self.traits.basket_size if self.traits.ordered else 0.0
        history.arrays["ages"] = (later_events * age_per_event).astype(np.float32)
        history.arrays["types"] = types[known]
        weights = floats(given[WEIGHTS])[known] if WEIGHTS in given else None
        history.arrays["weights"] = self.encoded_weights(weights, len(known))
        if SECONDS in self.event_columns:
            seconds = numbers(given[SECONDS])[0][known] if SECONDS in given else np.full(len(known), np.nan)
            history.arrays["seconds"] = seconds.astype(np.float64)
        block.sequences.append(history)
        if labelled and not training:
            block.columns["row_ids"] = numbers(columns[EXAMPLE].cast(pa.int64()))[0]
            block.sequences.append(self._held_out_items(columns, _pairs(owners, keys)[types[:, 0]]))
        return block

    def encoded_types(self, keys: np.ndarray | None, events: int) -> np.ndarray:
        """Returns the types one-hot, as [events, types] with the target first. A rare or new type is all zeros."""
        types = np.zeros((events, self.type_count), bool)
        if keys is None or self.type_count == 1:
            types[:, 0] = True
        else:
            targets, others = self._type_keys
            types[:, 0] = np.isin(keys, targets)
            types[:, 1 : 1 + len(others)] = keys[:, None] == others
        return types

    def encoded_weights(self, weights: np.ndarray | None, events: int) -> np.ndarray:
        """Returns the weights on a log scale, on which a typical or missing one is 1, and one of 0 or less is 0."""
        if weights is None:
            return np.ones(events, np.float32)
        relative = np.nan_to_num(weights / self.traits.typical_weight, nan=1.0)
        return np.asarray(np.minimum(np.log2(1 + np.maximum(relative, 0)), LARGEST_WEIGHT), np.float32)

    @cached_property
    def _type_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return type_keys(self.config.events.target or []), type_keys(self.traits.other_types)

    def _held_out_items(self, columns: Columns, seen: np.ndarray) -> Ragged:
        """Returns each user's distinct held-out items. With `exclude_seen`, those in the `seen` pairs are left out."""
        entries, owners = list_entries(columns[TARGETS])
        targets, _ = numbers(entries)
        pairs, kept = np.unique(_pairs(owners, targets), return_index=True)
        if self.config.events.exclude_seen:
            kept = kept[~np.isin(pairs, seen)]
        kept.sort()
        encoded = _ragged(self.catalogue.rows_of(targets[kept]), owners[kept], len(columns[TARGETS]))
        weights = floats(list_entries(columns[TARGET_WEIGHTS])[0])[kept] if TARGET_WEIGHTS in columns else None
        encoded.arrays["weights"] = self.encoded_weights(weights, len(kept))
        return encoded

    @cached_property
    def items(self) -> Block:
        """The whole catalogue, encoded."""
        table = self.catalogue.features()
        chunks = [table[start : start + _CATALOGUE_CHUNK] for start in range(0, len(table), _CATALOGUE_CHUNK)]
        item_columns = [name for name in self._all_columns if name not in self.user_columns]
        return concatenate(
            [
                self._encode_side({name: chunk[name].combine_chunks() for name in item_columns}, len(chunk))
                for chunk in chunks
            ]
        )

    def _encode_side(
        self, given: Mapping[str, pa.Array], rows: int, row_ids: np.ndarray | None = None, training: bool = False
    ) -> Block:
        """Encodes the rows of users or of items, with nulls for the other side's columns."""
        columns = {name: given[name] if name in given else pa.nulls(rows) for name in self._all_columns}
        block = super().encode(columns, row_ids, training=training)
        block.counts = {column: counts for column, counts in block.counts.items() if column in given}
        return block


def list_entries(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the entries of all the lists end to end, and the row that each entry comes from."""
    entries, lengths, _ = ListCutter(None).cut(lists)
    return entries, np.repeat(np.arange(len(lengths)), lengths)


def _pairs(owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns a key for each pair of a user's row and an item's key."""
    return mix(mix(keys.view(np.uint64)) + owners.astype(np.uint64))


def _ragged(items: np.ndarray, owners: np.ndarray, rows: int) -> Ragged:
    return Ragged(offsets_of(np.bincount(owners, minlength=rows)), {"ids": items.astype(np.int32)})
