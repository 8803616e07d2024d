"""The items that can be recommended, with their attributes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.encode.vocabulary import Vocabulary
from jagline.batches.side.table import SideTable
from jagline.configs.common.versions import check_format

FORMAT = 1


@dataclass
class Catalogue:
    """The items, each numbered by its row. The most popular comes first, and those with no training event last."""

    table: pa.Table  # the items as the log writes them, and then their attributes
    events: np.ndarray  # the number of each item's training events

    @classmethod
    def of(cls, name: str, items: pa.Array, events: np.ndarray, attributes: SideTable | None) -> Self:
        """Builds the catalogue of these items, with `events` counting their training events. `name` is the item column.

        Without `attributes`, nothing is known about an item that has no event, so it is left out.
        """
        if attributes is None:
            items = items.filter(events > 0)
            events = events[events > 0]
        else:
            listed = attributes.to_arrow([]).column(0).combine_chunks()
            is_logged = np.isin(canonical_keys(listed)[0], canonical_keys(items)[0])
            items = _joined(items, listed.filter(~is_logged))
            events = np.pad(events, (0, len(items) - len(events)))
        order = np.lexsort((canonical_keys(items)[0], -events))
        rows = pa.record_batch({name: items.take(order)})
        return cls(pa.table(rows if attributes is None else attributes.join(rows)), events[order])

    def followed_by(self, items: pa.Array, events: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Returns this catalogue's trained items followed by a later log's other items, and their events in that log.

        An item that was trained here counts as having at least one event, so that it keeps its embedding.
        """
        known = self.items[: self.trained]
        rows = self.rows_of(canonical_keys(items)[0])
        is_known = (rows >= 0) & (rows < self.trained)
        counts = np.ones(self.trained, events.dtype)
        counts[rows[is_known]] = np.maximum(events[is_known], 1)
        return _joined(known, items.filter(~is_known)), np.concatenate([counts, events[~is_known]])

    def __len__(self) -> int:
        return len(self.events)

    @cached_property
    def items(self) -> pa.Array:
        return self.table.column(0).combine_chunks()

    @cached_property
    def trained(self) -> int:
        """The number of items that have a training event."""
        return int(np.count_nonzero(self.events))

    @cached_property
    def total_events(self) -> int:
        return int(self.events.sum())

    @cached_property
    def id_order(self) -> np.ndarray:
        """Each item's rank when the IDs are sorted: integers by value, and text by its UTF-8 bytes."""
        return np.argsort(pc.sort_indices(self.items).to_numpy())

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the row of each canonical key, or -1 for an item that is not in the catalogue."""
        return self._vocabulary.lookup(keys.view(np.uint64)).astype(np.int64) - 1

    def features(self) -> pa.Table:
        """Returns the table that the model reads. An item with no event has a null ID, so only its attributes count."""
        known = pa.concat_arrays([self.items[: self.trained], pa.nulls(len(self) - self.trained, self.items.type)])
        return self.table.set_column(0, self.table.column_names[0], known)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the catalogue as arrays for `Statistics`, which checkpoints and bundles store."""
        sink = pa.BufferOutputStream()
        pq.write_table(self.table, sink)
        return {"format": np.array([FORMAT]), "events": self.events, "items": np.frombuffer(sink.getvalue(), np.uint8)}

    @classmethod
    def stored_in(cls, statistics: Statistics) -> Self:
        arrays = statistics.arrays["catalogue"]
        check_format(arrays["format"][0], FORMAT, "The item catalogue")
        return cls(pq.ParquetFile(pa.BufferReader(arrays["items"])).read(), arrays["events"])

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(canonical_keys(self.items)[0])


def _joined(items: pa.Array, more: pa.Array) -> pa.Array:
    """Concatenates two arrays of IDs, in the type of `items` if that changes no ID, and otherwise as text."""
    try:
        cast = more.cast(items.type)
        if np.array_equal(canonical_keys(cast)[0], canonical_keys(more)[0]):
            return pa.concat_arrays([items, cast])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    return pa.concat_arrays([part.cast(pa.large_string()) for part in (items, more)])
