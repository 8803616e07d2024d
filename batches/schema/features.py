"""Which columns become features and sequences, of what types, and what those learn from the profile."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jagline.batches.features.registry import feature_of
from jagline.batches.schema import roles
from jagline.batches.schema.columns import Declared, check_feature
from jagline.batches.schema.profile import ColumnProfile
from jagline.batches.schema.sequences import candidate_for, group_lists, resolve_sequence
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig

_USER_COLUMNS = (["user"], ["user", "id"], ["uid"], ["userid"])


@dataclass
class ResolvedFeatures:
    config: RunConfig
    arrays: dict[str, dict[str, np.ndarray]]  # as in `Statistics`
    dropped: dict[str, str]


def resolve_features(
    source: Source, config: RunConfig, declared: Declared, profiles: Mapping[str, ColumnProfile]
) -> ResolvedFeatures:
    features, dropped = declared.features, dict(declared.dropped)
    members = {column for sequence in declared.sequences.values() for column in sequence.columns}
    open_columns = [column for column, feature in features.items() if feature.type is None]
    for column in open_columns:
        if column not in declared.named | members and (why := roles.useless(column, profiles[column])):
            dropped[column] = why
    free = {column: profiles[column] for column in open_columns if column not in {*members, *dropped}}
    found, weights = group_lists({column: p for column, p in free.items() if p.is_list}, set(declared.sequences))
    clocks = [column for column, p in profiles.items() if not p.is_list and roles.looks_like_time(column, p)]
    row_time = config.data.time or min(clocks, key=lambda column: len(roles.words(column)), default=None)

    sequences, typed = {}, features.keys() - set(open_columns)
    for name, draft in (declared.sequences | found).items():
        sequence, left_out = resolve_sequence(name, draft, profiles, typed, row_time)
        dropped |= left_out
        if sequence.columns:
            sequences[name] = sequence
        elif sequence.times:
            dropped[sequence.times] = "event times without events"
    members = {column for sequence in sequences.values() for column in sequence.columns}
    helpers = {*weights.values(), *(sequence.times for sequence in sequences.values())}
    features = {column: feature for column, feature in features.items() if column not in {*dropped, *helpers}}
    if not features:
        reasons = "".join(f" {column}: {why}." for column, why in list(dropped.items())[:5])
        raise UserError(f"{source.name} has no column to learn from.{reasons}")

    for column in features.keys() & open_columns:
        inferred = (
            FeatureConfig(type="id", weights=weights[column])
            if column in weights
            else roles.infer_type(column, profiles[column], column in members)
        )
        if inferred.as_id and config.embedding.table(column).encoding == "identity":
            inferred = inferred.replace(as_id=False)
        features[column] = inferred.overlay(features[column])
    tables = {column: feature_of(column, feature, column in members).table for column, feature in features.items()}
    embedded = {column: p for column, p in profiles.items() if not p.is_list and tables.get(column)}
    for column in sorted(members & set(open_columns)):
        if tables[column] and (candidate := candidate_for(column, profiles[column], embedded)):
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
