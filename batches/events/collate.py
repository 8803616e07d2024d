"""Builds a retrieval step: the users' rows, followed by one row for each item that is a history, target or negative."""

from dataclasses import dataclass

import numpy as np

from jagline.batches.encode.arrays import ranges
from jagline.batches.encode.block import Block, Ragged, concatenate
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.keys.hashing import salted, salted_number

# The arrays that `collate_events` adds to a block's columns. Items are indices among the block's item rows.
EVENT_ARRAYS = (
    *("history", "history_lengths", "history_types", "history_seconds"),
    *("targets", "target_weights", "negatives", "negative_bias", "hit_events", "hit_negatives"),
)
# An event that is not a target has this weight in the loss. Predicting a view also trains the items, but is not what
# the model is for.
_OTHER_TYPES_WEIGHT = 0.25
_UNTIMED_WINDOWS = 8  # One window in this many trains without its times, since a request may have none.


@dataclass
class EventRows:
    """The part of a retrieval batch that stays on the host."""

    users: int  # how many of the block's first rows are users, with padding
    lengths: np.ndarray  # the lengths of the histories that the model reads
    seen: Ragged  # the whole histories, as rows of the catalogue
    targets: Ragged | None  # the held-out items


def sample_negatives(
    encoder: EventEncoder, targets: np.ndarray, position: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns distinct negative items, and for each its log-Q correction, `log(times drawn / times expected)`.

    The draw is a pure function of the seed and the step's `position` in the data. Items with no event are never drawn.
    """
    events = encoder.config.events
    catalogue = encoder.catalogue
    salt = encoder.config.train.seed
    for number in position:
        salt = salted_number(number, salt)
    uniform = events.negatives
    in_batch = events.in_batch_negatives if len(targets) else 0
    draws = salted(np.arange(uniform + in_batch), salt) >> np.uint64(1)
    from_catalogue = draws[:uniform].view(np.int64) % catalogue.trained
    from_batch = targets[draws[uniform:] % max(len(targets), 1)]
    items, counts = np.unique(np.concatenate([from_catalogue, from_batch]), return_counts=True)
    expected = uniform / catalogue.trained + in_batch * catalogue.events[items] / catalogue.total_events
    return items, np.log(counts / expected).astype(np.float32)


def collate_events(
    encoder: EventEncoder, block: Block, position: tuple[int, ...] | None = None
) -> tuple[Block, EventRows]:
    """Appends the items' rows to a block of users, and adds the `EVENT_ARRAYS`.

    With a `position` in the data, it is a training step, in which each event but a window's last predicts the next.
    """
    seen, *held_out = block.sequences
    ids = seen.arrays["ids"].astype(np.int64)
    unread = 0 if position is None else 1  # In training, a window's last event is only a target.
    lengths = np.clip(seen.lengths - unread, 0, encoder.config.events.max_length)
    read = ranges(seen.offsets[1:] - unread - lengths, lengths)
    item_lists = {"history": ids[read]}
    arrays = {"history_lengths": lengths}
    if encoder.type_count > 1:
        arrays["history_types"] = seen.arrays["types"][read].astype(np.float32)
    if "seconds" in seen.arrays:
        arrays["history_seconds"] = _seconds_before_last(seen.arrays["seconds"][read], lengths, position)
    if position is not None:
        if encoder.type_count > 1 or encoder.config.events.weight:
            by_type = np.where(seen.arrays["types"][read + 1, 0], 1, _OTHER_TYPES_WEIGHT)
            arrays["target_weights"] = (seen.arrays["weights"][read + 1] * by_type).astype(np.float32)
        targets = ids[read + 1]
        item_lists["targets"] = targets
        negatives, arrays["negative_bias"] = sample_negatives(encoder, targets, position)
        item_lists["negatives"] = negatives
        # An accidental hit is an event whose own target was drawn as a negative. The model masks that score.
        arrays["hit_events"] = np.flatnonzero(np.isin(targets, negatives))
        arrays["hit_negatives"] = np.searchsorted(negatives, targets[arrays["hit_events"]])
    items, inverse = np.unique(np.concatenate(list(item_lists.values())), return_inverse=True)
    arrays |= zip(item_lists, np.split(inverse, np.cumsum([len(part) for part in item_lists.values()])), strict=False)
    rows = concatenate([Block(block.columns, block.multi_hot, []), encoder.items.take(items)])
    rows.columns |= arrays
    return rows, EventRows(len(block), lengths, seen, next(iter(held_out), None))


def _seconds_before_last(seconds: np.ndarray, lengths: np.ndarray, position: tuple[int, ...] | None) -> np.ndarray:
    """Returns each event's seconds before the last of its history, or NaN if they are unknown or withheld.

    Unlike Unix times, these are exact enough in 32 bits.
    """
    before_last = seconds[np.repeat(np.cumsum(lengths) - 1, lengths)] - seconds
    if position is not None:
        untimed = (np.arange(len(lengths)) + sum(position)) % _UNTIMED_WINDOWS == 0
        before_last[np.repeat(untimed, lengths)] = np.nan
    return np.asarray(before_last, np.float32)
