"""Users' events of items that were added after training, which the encoder leaves out."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import ListCutter, floats, numbers, offsets_of
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import HISTORY, MOMENTS, TYPES, WEIGHTS
from jagline.trainer.retrieval.inventory import Inventory
from jagline.trainer.retrieval.lists import EventLists


def added_events(encoder: EventEncoder, inventory: Inventory, columns: Mapping[str, pa.Array]) -> EventLists:
    """An event's age is counted in the catalogue's events that came later, as those events' own ages are."""
    lengths = ListCutter(None).cut(columns[HISTORY])[1]
    entries = {
        name: ListCutter(None).cut(columns[name])[0] for name in columns.keys() & {HISTORY, MOMENTS, TYPES, WEIGHTS}
    }
    keys, present = numbers(entries[HISTORY])
    rows = np.where(True if present is None else present, inventory.rows_of(keys), -1)
    is_added = rows >= len(encoder.catalogue)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    moments = numbers(entries[MOMENTS])[0] if MOMENTS in entries else np.arange(len(keys))
    order = np.lexsort((keys, is_added, moments * encoder.traits.ordered, owners))
    known_before = offsets_of(((rows >= 0) & ~is_added)[order])
    later = (known_before[offsets_of(lengths)[1:]][owners] - known_before[1:])[is_added[order]]
    chosen = order[is_added[order]]
    return EventLists(
        offsets_of(np.bincount(owners[chosen], minlength=len(lengths))),
        rows[chosen],
        (later * (encoder.traits.ordered / encoder.traits.basket_size)).astype(np.float32),
        encoder.encoded_weights(floats(entries[WEIGHTS])[chosen] if WEIGHTS in entries else None, len(chosen)),
        encoder.encoded_types(numbers(entries[TYPES])[0][chosen] if TYPES in entries else None, len(chosen)),
    )
