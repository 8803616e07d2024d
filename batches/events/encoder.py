"""Users and items as rows of one layout: a user's row lacks the item's features, and an item's the user's."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import ListCutter, numbers, offsets_of
from jagline.batches.encode.block import Block, Ragged, concatenate
from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import EXAMPLE, HISTORY, MOMENTS, TARGETS
from jagline.batches.features.encoder import Columns, Encoder
from jagline.batches.features.registry import model_columns
from jagline.configs.common.hashing import mix
from jagline.configs.run import RunConfig

_CATALOGUE_CHUNK = 1 << 16


class EventEncoder(Encoder):
    """Encodes a user's row. Its block's sequences are the history and any targets, as rows of the catalogue."""

    pools = False

    def __init__(self, config: RunConfig, statistics: Statistics) -> None:
        super().__init__(config, statistics)
        self.catalogue = Catalogue.stored_in(statistics)
        rows, targets = statistics.arrays["windows"]["counts"].tolist()
        self.targets_per_row: float = targets / rows
        self._all_columns = list(model_columns(config))
        self.user_columns = [name for name in self._all_columns if name not in self.catalogue.table.column_names]

    def columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        held_out = [MOMENTS, TARGETS, EXAMPLE] if labelled and not training else []
        return [HISTORY, *held_out, *self.user_columns]

    def optional_columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        return []

    def watched_columns(self) -> list[str]:
        return []

    def encode(
        self, columns: Columns, row_ids: np.ndarray | None = None, labelled: bool = False, training: bool = False
    ) -> Block:
        """The history loses the items that the catalogue lacks. Among the targets, those stay as -1.

        Given `MOMENTS`, events of one time take the order of their item IDs, in which a request sends them.
        """
        users = len(columns[HISTORY])
        block = self._encode_side({name: columns[name] for name in self.user_columns}, users, row_ids, training)
        entries, owners = _entries(columns[HISTORY])
        keys, present = numbers(entries)
        items = self.catalogue.rows_of(keys)
        known = np.flatnonzero(items >= 0 if present is None else (items >= 0) & present)
        if MOMENTS in columns and self.config.events.same_time == "basket":
            moments = numbers(_entries(columns[MOMENTS])[0])[0]
            known = known[np.lexsort((self.catalogue.id_order[items[known]], moments[known], owners[known]))]
        block.sequences.append(_ragged(items[known], owners[known], users))
        if labelled and not training:
            block.columns["row_ids"] = numbers(columns[EXAMPLE].cast(pa.int64()))[0]
            entries, askers = _entries(columns[TARGETS])
            targets, _ = numbers(entries)
            pairs, kept = np.unique(_pairs(askers, targets), return_index=True)
            if self.config.events.exclude_seen:
                kept = kept[~np.isin(pairs, _pairs(owners, keys))]
            kept.sort()
            block.sequences.append(_ragged(self.catalogue.rows_of(targets[kept]), askers[kept], users))
        return block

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
        columns = {name: given[name] if name in given else pa.nulls(rows) for name in self._all_columns}
        block = super().encode(columns, row_ids, training=training)
        block.counts = {column: counts for column, counts in block.counts.items() if column in given}
        return block


def _entries(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The lists' entries end to end, and each one's row."""
    entries, lengths, _ = ListCutter(None).cut(lists)
    return entries, np.repeat(np.arange(len(lengths)), lengths)


def _pairs(owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return mix(mix(keys.view(np.uint64)) + owners.astype(np.uint64))


def _ragged(items: np.ndarray, owners: np.ndarray, rows: int) -> Ragged:
    return Ragged(offsets_of(np.bincount(owners, minlength=rows)), {"ids": items.astype(np.int32)})
