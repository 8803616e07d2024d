"""Finds the list columns that belong together, as a sequence or as IDs with their weights."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagline.batches.encode import arrays
from jagline.batches.features.sequence import DEFAULT_MAX_LENGTH
from jagline.batches.schema.profile import ColumnProfile
from jagline.batches.schema.roles import is_fixed_vector, looks_like_time, newest_end, padding, words
from jagline.configs.common.errors import UserError
from jagline.configs.data import SequenceConfig
from jagline.configs.layout import natural_order
from jagline.configs.section import TYPED_NAME

_HISTORY_WORDS = {"hist", "history", "seq", "sequence", "recent", "past", "last", "clicked", "viewed", "session"}


class ListGroups(NamedTuple):
    sequences: dict[str, SequenceConfig]
    weights: dict[str, str]  # for each weighted list of IDs, the column of its weights


def group_lists(profiles: Mapping[str, ColumnProfile], taken: set[str]) -> ListGroups:
    """Groups the list columns whose lengths agree in every row. New sequences avoid the names in `taken`."""
    groups: dict[int, list[str]] = {}
    weights = {}
    for name in natural_order(profiles):
        values = f"{name.removesuffix('.keys')}.values"
        if name.endswith(".keys") and values in profiles and not arrays.is_text(profiles[values].value_type):
            weights[name] = values
        elif name not in weights.values() and profiles[name].values and not _is_vector(profiles[name]):
            groups.setdefault(profiles[name].length_signature, []).append(name)
    sequences: dict[str, SequenceConfig] = {}
    for columns in groups.values():
        weight_columns = [name for name in columns if _holds_weights(name, profiles[name])]
        others = [name for name in columns if name not in weight_columns]
        if len(weight_columns) == 1 and len(others) == 1 and profiles[others[0]].whole:
            weights[others[0]] = weight_columns[0]
        elif profiles[columns[0]].longest > 1 and (len(columns) > 1 or _HISTORY_WORDS & set(words(columns[0]))):
            name = TYPED_NAME.sub("", os.path.commonprefix(columns)).rstrip("_.- ") or "sequence"  # noqa: RUF071 (names, not paths)
            while name in taken or name in sequences:
                name += "_"
            sequences[name] = SequenceConfig(columns=columns)
    return ListGroups(sequences, weights)


def _holds_weights(name: str, profile: ColumnProfile) -> bool:
    return bool({"weight", "weights"} & set(words(name))) and not profile.whole


def _is_vector(profile: ColumnProfile) -> bool:
    return is_fixed_vector(profile) and padding(profile) is None


def resolve_sequence(
    name: str, sequence: SequenceConfig, profiles: Mapping[str, ColumnProfile], typed: set[str], row_time: str | None
) -> tuple[SequenceConfig, dict[str, str]]:
    """Returns the sequence with every gap filled, and the columns that it leaves out, each with the reason.

    The columns in `typed` have a type in the config, so they are never taken for the events' times.
    """
    candidates = [column for column in sequence.columns if column not in typed and column in profiles]
    time_columns = [column for column in candidates if looks_like_time(column, profiles[column])]
    times = sequence.times or next(iter(time_columns), None)
    dropped = {column: f"a second list of times in the sequence {name}" for column in time_columns if column != times}
    newest = sequence.newest or (newest_end(profiles[times]) if times and times in profiles else None) or "unknown"
    columns = [column for column in sequence.columns if column != times and column not in dropped]
    if row_time is None and times is not None:
        if sequence.times is not None:
            raise UserError(f"sequences.{name}.times needs each row's own time. Set data.time.")
        dropped[times] = "event times, but no column has the row's time (data.time)"
        times = None
    longest = max((profiles[column].longest for column in columns if column in profiles), default=DEFAULT_MAX_LENGTH)
    length = sequence.max_length or min(max(longest, 1), DEFAULT_MAX_LENGTH)
    return sequence.replace(columns=columns, times=times, newest=newest, max_length=length), dropped


def candidate_for(column: str, profile: ColumnProfile, scalars: Mapping[str, ColumnProfile]) -> str | None:
    """Returns the ID column of which `column` is the history, or None.

    For example, `history_item_id` is named after `item_id`, and holds mostly the same IDs.
    """

    def stems(name: str) -> list[str]:
        return [word.removesuffix("s") for word in words(name) if word not in ("id", "ids")]

    if profile.counter is None:
        return None
    keys, counts = profile.counter.counts()
    padding_value = padding(profile)
    if padding_value is not None:
        counts = np.where(keys.view(np.int64) == padding_value, 0, counts)
    named = [name for name in scalars if stems(name) and set(stems(name)) <= set(stems(column))]
    for name in sorted(named, key=len, reverse=True):
        counter = scalars[name].counter
        if counter is not None and counts[np.isin(keys, counter.counts()[0])].sum() >= 0.5 * counts.sum():
            return name
    return None
