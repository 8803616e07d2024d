"""Which columns become features and sequences, of what types, and what those learn from the profile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.features.registry import feature_of
from jagline.batches.features.time import trend_periods
from jagline.batches.schema import roles
from jagline.batches.schema.columns import Declared, check_feature
from jagline.batches.schema.free_text import find_free_text
from jagline.batches.schema.profile import ColumnProfile
from jagline.batches.schema.sequences import candidate_for, group_lists, resolve_sequence
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.data import FeatureConfig, SequenceConfig
from jagline.configs.run import RunConfig
from jagline.configs.section import matches, matching

_USER_COLUMNS = (["user"], ["user", "id"], ["uid"], ["userid"])


@dataclass
class ResolvedFeatures:
    config: RunConfig
    arrays: dict[str, dict[str, np.ndarray]]  # as in `Statistics`
    dropped: dict[str, str]


def resolve_features(
    source: Source,
    config: RunConfig,
    declared: Declared,
    profiles: Mapping[str, ColumnProfile],
    find_codes: Callable[[list[str]], set[str]],
    fresh: bool,
) -> ResolvedFeatures:
    """`fresh` is false for a config that a run has resolved, in which a missing key means that it is off."""
    features = declared.features
    dropped = dict(declared.dropped)
    members = {column for sequence in declared.sequences.values() for column in sequence.columns}
    open_columns = [column for column in features if column in declared.open]
    maybe_text = _maybe_text(open_columns, source, config, declared)
    texts = find_free_text(source, {column: profiles[column] for column in maybe_text})
    for column in open_columns:
        if column not in declared.named | members | texts.keys() and (why := roles.useless(column, profiles[column])):
            dropped[column] = why
    lists = {column: p for column, p in profiles.items() if p.is_list and column in features}
    free = {
        column: p for column, p in lists.items() if column in declared.groupable and column not in {*members, *dropped}
    }
    pooled = {column for column in free if declared.pooled(column)}
    # A pooled list may still find its weights, but joins no sequence.
    weights = group_lists(free, set())[1]
    unweighted = {column: p for column, p in free.items() if column not in {*pooled, *weights, *weights.values()}}
    found = _with_settings(group_lists(unweighted, set(declared.sequences))[0], declared.settings)
    clocks = [column for column, p in profiles.items() if not p.is_list and roles.looks_like_time(column, p)]
    row_time = config.data.time or min(clocks, key=lambda column: len(roles.words(column)), default=None)

    sequences = {}
    typed = features.keys() - set(open_columns)
    for name, draft in (declared.sequences | found).items():
        sequence, left_out = resolve_sequence(name, draft, profiles, typed, row_time)
        dropped |= left_out
        if sequence.columns:
            drops = fresh and sequence.times and sequence.future is None
            sequences[name] = sequence.replace(future="drop") if drops else sequence
        elif sequence.times:
            dropped[sequence.times] = "event times without events"
    members = {column for sequence in sequences.values() for column in sequence.columns}
    helpers = {*weights.values(), *(sequence.times for sequence in sequences.values())}
    features = {column: feature for column, feature in features.items() if column not in {*dropped, *helpers}}
    if not features and not config.transforms:
        reasons = "".join(f" {column}: {why}." for column, why in list(dropped.items())[:5])
        raise UserError(f"{source.name} has no column to learn from.{reasons}")

    guesses = {
        column: texts.get(column)
        or roles.infer_type(column, profiles[column], column in members, column in source.categorical)
        for column in open_columns
        if column in features
    }
    codes = find_codes(
        [
            column
            for column, guess in guesses.items()
            if guess.type == "number" and guess.as_id and features[column] == FeatureConfig()
        ]
    )
    for column, given in features.items():
        inferred = FeatureConfig(type=given.type)
        if column in guesses:
            inferred = FeatureConfig(type="id") if column in codes else guesses[column]
            if inferred.as_id and config.embedding.table(column).encoding == "identity":
                inferred = inferred.replace(as_id=False)
        if column in weights:
            inferred = FeatureConfig(type="id", weights=weights[column])
        if given.type not in (None, inferred.type):  # a key of its own that only another type has
            inferred = FeatureConfig(type=given.type)
        if (
            inferred.type == "id"
            and column in declared.groupable & lists.keys()
            and (filler := roles.padding(lists[column])) is not None
        ):
            inferred = inferred.replace(padding_below=filler + 1)
        if inferred.type == "time" and fresh and not config.data.is_stream:  # which soon leaves its sample behind
            inferred = inferred.replace(trend=trend_periods(profiles[column].rows))
        features[column] = inferred.overlay(declared.applicable(column, str(inferred.type), column in members))
    tables = {column: feature_of(column, feature, column in members).table for column, feature in features.items()}
    embedded = {column: p for column, p in profiles.items() if not p.is_list and tables.get(column)}
    for column in sorted(members & declared.groupable & profiles.keys()):
        if (
            tables[column]
            and not features[column].table
            and (candidate := candidate_for(column, profiles[column], embedded))
        ):
            features[column] = features[column].replace(table=tables[candidate])

    arrays: dict[str, dict[str, np.ndarray]] = {}
    for column, feature in features.items():
        check_feature(source, column, feature, column in members)
        kind = source.schema.field(column).type
        fit = feature_of(column, feature, column in members).fit(
            kind, profiles.get(column) or ColumnProfile(kind, feature, 0)
        )
        features[column] = fit.config
        for name, array in fit.arrays.items():
            arrays.setdefault(name, {})[column] = array

    users = (column for column in embedded if roles.words(column) in _USER_COLUMNS)
    needs_time = config.data.split == "time" or any(sequence.times for sequence in sequences.values())
    data = config.data.replace(
        infer=False,
        label=[str(task.label) for task in config.tasks.values()],
        time=row_time if needs_time else config.data.time,
        group=config.data.group or (next(users, None) if config.data.infer else None),
    )
    return ResolvedFeatures(config.replace(data=data, features=features, sequences=sequences), arrays, dropped)


def _maybe_text(columns: list[str], source: Source, config: RunConfig, declared: Declared) -> list[str]:
    """Those that hold strings, which neither the file nor the config treats as IDs."""
    tables = {*config.embedding.tables, *(feature.table for feature in declared.features.values())}
    ids = {*tables, *source.categorical, config.data.group}
    return [
        column
        for column in columns
        if source.schema.field(column).type in (pa.string(), pa.large_string())
        and declared.features[column].type in (None, "text")
        and column not in ids
    ]


def _with_settings(
    found: dict[str, SequenceConfig], settings: Mapping[str, SequenceConfig]
) -> dict[str, SequenceConfig]:
    """The inferred sequences, under the keys that the config sets for them by name or pattern."""
    for pattern in settings:
        if not any(matches(pattern, name) for name in found):
            hint = suggestion(pattern, found) if found else "List its parallel list columns there."
            raise UserError(f"sequences.{pattern}.columns names no column, and none was inferred by that name. {hint}")
    for name, sequence in found.items():
        for pattern in matching(settings, name):
            found[name] = found[name].overlay(settings[pattern].replace(columns=sequence.columns))
    return found
