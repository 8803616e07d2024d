"""Finds users' events of the items that were added after training, which the encoder leaves out."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import floats, numbers, offsets_of
from jagline.batches.events.encoder import EventEncoder, list_entries
from jagline.batches.events.examples import HISTORY, MOMENTS, TYPES, WEIGHTS
from jagline.trainer.retrieval.inventory import Inventory
from jagline.trainer.retrieval.lists import EventLists


def added_events(encoder: EventEncoder, inventory: Inventory, columns: Mapping[str, pa.Array]) -> EventLists:
    """Returns each user's events of added items, oldest first, from the columns that the encoder takes.

    An event's age counts only the later events of catalogue items, so it is on the same scale as the encoder's ages.
    """
    users = len(columns[HISTORY])
    items, owners = list_entries(columns[HISTORY])
    details = {name: list_entries(columns[name])[0] for name in (MOMENTS, TYPES, WEIGHTS) if name in columns}
    keys, present = numbers(items)
    rows = inventory.rows_of(keys)
    if present is not None:
        rows[~present] = -1
    is_added = rows >= len(encoder.catalogue)
    is_in_catalogue = (rows >= 0) & ~is_added

    # Events are sorted by user and time. At one time, those of added items come last.
    moments = numbers(details[MOMENTS])[0] if MOMENTS in details else np.arange(len(keys))
    order = np.lexsort((keys, is_added, moments * encoder.traits.ordered, owners))
    catalogue_events_so_far = offsets_of(is_in_catalogue[order])
    user_ends = np.cumsum(np.bincount(owners, minlength=users))
    later_events = (catalogue_events_so_far[user_ends][owners] - catalogue_events_so_far[1:])[is_added[order]]

    added = order[is_added[order]]
    return EventLists(
        offsets_of(np.bincount(owners[added], minlength=users)),
        rows[added],
        ages=(later_events * (encoder.traits.ordered / encoder.traits.basket_size)).astype(np.float32),
        weights=encoder.encoded_weights(floats(details[WEIGHTS])[added] if WEIGHTS in details else None, len(added)),
        types=encoder.encoded_types(numbers(details[TYPES])[0][added] if TYPES in details else None, len(added)),
    )
