"""Infers from a column's name and profile what it is for, where the config does not say."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode import arrays
from jagline.batches.schema.profile import ColumnProfile
from jagline.configs.data import FeatureConfig
from jagline.configs.section import TYPED_NAME

ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "key", "hash", "sku", "zip", "zipcode", "postcode", "code"}
# A column with one of these as its whole name holds IDs. As one word of several, as in `user_age`, they say nothing.
_ENTITY_NAMES = {"user", "item", "customer", "product"}
TIME_WORDS = {"time", "times", "timestamp", "timestamps", "ts", "date", "dates", "datetime", "at"}
FIRST_SECOND = 315_532_800  # 1980
LAST_SECOND = 4_102_444_800  # 2100
# Below this many rows, every value of an ordinary column may be unique by chance.
_ROWS_TO_JUDGE = 50
_FREQUENT = 5


def words(name: str) -> list[str]:
    """Splits a column's name into lower-case words. `userID_2` gives `user`, `id` and `2`."""
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", TYPED_NAME.sub("", name))]


def looks_like_time(name: str, profile: ColumnProfile) -> bool:
    """Returns whether the column holds timestamps, or Unix times with a fitting name or order."""
    if pa.types.is_timestamp(profile.value_type):
        return True
    if arrays.is_text(profile.value_type) or not profile.values:
        return False
    values = profile.sampled_values()
    seconds = arrays.seconds(pa.array(np.minimum(values[values > 0], 2.0**62)))[0]
    if not len(seconds) or seconds.min() < FIRST_SECOND or seconds.max() > LAST_SECOND:
        return False
    ordered = profile.is_list and newest_end(profile) is not None and not ID_WORDS & set(words(name))
    return ordered or bool(TIME_WORDS & set(words(name)))


def newest_end(profile: ColumnProfile) -> str | None:
    """Returns `first` or `last` for where a list of times has its newest entry, or None if it is not sorted."""
    steps = profile.rising + profile.falling
    if profile.rising > 0.95 * steps:
        return "last"
    return "first" if profile.falling > 0.95 * steps else None


def is_fixed_vector(profile: ColumnProfile) -> bool:
    return (
        profile.is_list
        and pa.types.is_floating(profile.value_type)
        and profile.shortest == profile.longest
        and not profile.whole
    )


def padding(profile: ColumnProfile) -> int | None:
    """Returns the value that pads the lists: 0 or -1, if they have it only in a run at the same end. Else None."""
    textual = arrays.is_text(profile.value_type)
    may_be_padded = textual or (profile.minimum in (0, -1) and profile.maximum > 1)
    if not profile.is_list or not profile.values or not may_be_padded:
        return None
    entries, starts, lengths = arrays.list_parts(profile.sample())
    for value in (-1, 0):
        same = pc.equal(entries.cast(pa.large_binary()), b"%d" % value) if textual else pc.equal(entries, value)
        is_padding = same.fill_null(False).to_numpy(zero_copy_only=False)
        if is_padding.any():
            runs = np.diff(arrays.offsets_of(is_padding)[np.append(starts, len(is_padding))])
            # A single 0 is no sign of padding, since any sorted list of IDs may start with one.
            ends = (starts, starts + lengths - runs) if runs.max() > 1 else ()
            return value if any(is_padding[arrays.ranges(end, runs)].all() for end in ends) else None
    return None


def why_useless(name: str, profile: ColumnProfile) -> str | None:
    """Returns the reason why no model could learn from the column, or None if one could."""
    if not profile.values:
        return "always missing"
    if profile.is_list:
        return None
    distinct = profile.counter.distinct if profile.counter is not None and profile.whole else None
    if not profile.missing and (distinct == 1 or profile.minimum == profile.maximum):
        return "constant"
    if distinct is None or profile.values < _ROWS_TO_JUDGE or looks_like_time(name, profile):
        return None
    unique = distinct >= (0.999 if profile.counter is not None and profile.counter.exact else 0.95) * profile.values
    row_number = not (profile.rising and profile.falling) or profile.maximum - profile.minimum < 2 * profile.values
    return "unique per row" if unique and (_is_id(name, profile) or row_number) else None


def infer_type(name: str, profile: ColumnProfile, in_sequence: bool, categorical: bool = False) -> FeatureConfig:
    """Returns the likeliest feature for a column. `categorical` says that its type in the file makes it an ID."""
    if categorical:
        return FeatureConfig(type="id")
    if name.endswith(":float_seq") and profile.is_list and not looks_like_time(name, profile):
        return FeatureConfig(type="number" if in_sequence else "vector")
    if profile.is_list:
        fixed = pa.types.is_floating(profile.value_type) and profile.shortest == profile.longest > 1
        floats = not profile.whole or (fixed and not in_sequence and not _is_id(name, profile))
        if not floats:
            return FeatureConfig(type="id")
        return FeatureConfig(type="number" if in_sequence else "vector")
    if looks_like_time(name, profile):
        return FeatureConfig(type="time")
    if not profile.whole or (name.endswith(":float") and not arrays.is_text(profile.value_type)):
        return FeatureConfig(type="number")
    if _is_id(name, profile) or (profile.counter is not None and profile.counter.distinct <= 2):
        return FeatureConfig(type="id")
    # Nothing tells a count from a code, so an integer whose values recur is read both ways.
    counts = profile.counter.counts()[1] if profile.counter is not None else np.zeros(0)
    return FeatureConfig(type="number", as_id=bool(counts[counts >= _FREQUENT].sum() >= 0.5 * profile.values))


def _is_id(name: str, profile: ColumnProfile) -> bool:
    if arrays.is_text(profile.value_type) or pa.types.is_boolean(profile.value_type):
        return True
    name_words = words(name)
    is_named_as_id = bool(ID_WORDS & set(name_words)) or " ".join(name_words) in _ENTITY_NAMES
    return is_named_as_id or max(profile.maximum, -profile.minimum) > 2**48
