"""A step's users, and after them each item that the step needs, once: as history, as target or as negative."""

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
_OTHER_TYPES_WEIGHT = 0.25  # in the loss. Predicting a view teaches the items too, but is not what the model is for
_UNTIMED_WINDOWS = 8  # one in so many trains without its times, as a request may come without


@dataclass
class EventRows:
    """What stays on the host."""

    users: int  # the block's first rows, padding included
    lengths: np.ndarray  # of the histories that the model reads
    seen: Ragged  # the whole histories, as rows of the catalogue
    targets: Ragged | None  # held-out items


def sample_negatives(encoder: EventEncoder, targets: np.ndarray, position: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Distinct items, and for each log(times drawn / times expected): the log-Q correction.

    A pure function of the seed and the step's position in the data. Items with no event are never drawn.
    """
    events = encoder.config.events
    catalogue = encoder.catalogue
    salt = encoder.config.train.seed
    for number in position:
        salt = salted_number(number, salt)
    uniform = events.negatives
    in_batch = events.in_batch_negatives * bool(len(targets))
    draws = salted(np.arange(uniform + in_batch), salt) >> np.uint64(1)
    drawn = [draws[:uniform].view(np.int64) % catalogue.trained, targets[draws[uniform:] % max(len(targets), 1)]]
    items, counts = np.unique(np.concatenate(drawn), return_counts=True)
    expected = uniform / catalogue.trained + in_batch * catalogue.events[items] / catalogue.total_events
    return items, np.log(counts / expected).astype(np.float32)


def collate_events(
    encoder: EventEncoder, block: Block, position: tuple[int, ...] | None = None
) -> tuple[Block, EventRows]:
    """With a `position` it is a training step, in which each event but a window's last predicts the next."""
    seen, *held_out = block.sequences
    ids = seen.arrays["ids"].astype(np.int64)
    training = position is not None
    lengths = np.clip(seen.lengths - training, 0, encoder.config.events.max_length)
    read = ranges(seen.offsets[1:] - training - lengths, lengths)
    parts = {"history": ids[read]}
    arrays = {"history_lengths": lengths}
    if encoder.type_count > 1:
        arrays["history_types"] = seen.arrays["types"][read].astype(np.float32)
    if "seconds" in seen.arrays:
        arrays["history_seconds"] = _seconds_before_last(seen.arrays["seconds"][read], lengths, position)
    if position is not None:
        if encoder.type_count > 1 or encoder.config.events.weight:
            by_type = np.where(seen.arrays["types"][read + 1, 0], 1, _OTHER_TYPES_WEIGHT)
            arrays["target_weights"] = (seen.arrays["weights"][read + 1] * by_type).astype(np.float32)
        targets = parts["targets"] = ids[read + 1]
        negatives, arrays["negative_bias"] = sample_negatives(encoder, targets, position)
        parts["negatives"] = negatives
        # Accidental hits: the events whose own target was drawn.
        arrays["hit_events"] = np.flatnonzero(np.isin(targets, negatives))
        arrays["hit_negatives"] = np.searchsorted(negatives, targets[arrays["hit_events"]])
    items, inverse = np.unique(np.concatenate(list(parts.values())), return_inverse=True)
    arrays |= zip(parts, np.split(inverse, np.cumsum([len(part) for part in parts.values()])), strict=False)
    rows = concatenate([Block(block.columns, block.multi_hot, []), encoder.items.take(items)])
    rows.columns |= arrays
    return rows, EventRows(len(block), lengths, seen, next(iter(held_out), None))


def _seconds_before_last(seconds: np.ndarray, lengths: np.ndarray, position: tuple[int, ...] | None) -> np.ndarray:
    """Counted back from each history's end, where 32 bits are exact enough. NaN where they are unknown or withheld."""
    before_last = seconds[np.repeat(np.cumsum(lengths) - 1, lengths)] - seconds
    if position is not None:
        untimed = (np.arange(len(lengths)) + sum(position)) % _UNTIMED_WINDOWS == 0
        before_last[np.repeat(untimed, lengths)] = np.nan
    return np.asarray(before_last, np.float32)
