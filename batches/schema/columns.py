"""The config's names and patterns, held against a source's schema. No rows are read."""

from dataclasses import dataclass

from jagline.batches.encode import arrays
from jagline.batches.features.base import Feature
from jagline.batches.features.registry import FEATURE_TYPES, feature_of
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.data import FeatureConfig, SequenceConfig
from jagline.configs.layout import natural_order
from jagline.configs.run import RunConfig
from jagline.configs.section import matches, matching
from jagline.configs.tasks import TaskConfig


@dataclass
class Declared:
    features: dict[str, FeatureConfig]  # every column that is a feature, or may become one
    named: set[str]  # those that the config asks for, which are never dropped
    sequences: dict[str, SequenceConfig]
    dropped: dict[str, str]


def declare(source: Source, config: RunConfig, tasks: dict[str, TaskConfig]) -> Declared:
    data, columns = config.data, natural_order(source.schema.names)
    for pattern in data.ignore:
        if not any(matches(pattern, column) for column in [*columns, *source.skipped]):
            raise UserError(f"data.ignore: {source.name} has no column {pattern!r}. {suggestion(pattern, columns)}")
    for column in filter(None, [data.group, data.time]):
        source.require(column)
    labels = {source.require(str(task.label)) for task in tasks.values()}
    helpers = [
        data.weight,
        *(f.weights for f in config.features.values()),
        *(s.times for s in config.sequences.values()),
    ]
    reserved = labels | {source.require(column) for column in helpers if column is not None}
    usable = [column for column in columns if column not in reserved and not matching(data.ignore, column)]

    def expand(key: str, pattern: str) -> list[str]:
        if source.find(pattern) is None and ("*" in pattern or "?" in pattern):
            if found := [column for column in usable if matches(pattern, column)]:
                return found
            raise UserError(f"{key}: no column of {source.name} matches {pattern!r}. {suggestion(pattern, columns)}")
        if (column := source.require(pattern)) in labels:
            raise UserError(f"{key}: {column!r} is a label, so it cannot be a feature too.")
        return [] if matching(data.ignore, column) else [column]

    features = dict.fromkeys(usable if data.infer else [], FeatureConfig())
    named = set()
    for pattern in sorted(config.features, key=lambda pattern: source.find(pattern) is not None):
        for column in expand("features", pattern):
            features[column] = features.get(column, FeatureConfig()).overlay(config.features[pattern])
            if source.find(pattern) is not None or features[column].type is not None:
                named.add(column)
    sequences = {}
    for name, sequence in config.sequences.items():
        key = f"sequences.{name}"
        members = list(dict.fromkeys(column for pattern in sequence.columns for column in expand(key, pattern)))
        if not members:
            raise UserError(f"{key}.columns names no column. List the sequence's parallel list columns there.")
        times = sequence.times and source.require(sequence.times)
        for column in [*members, *filter(None, [times])]:
            if not arrays.is_list(kind := source.schema.field(column).type):
                raise UserError(f"{key}: column {column!r} of {source.name} holds {kind}, not lists.")
        sequences[name] = sequence.replace(columns=[column for column in members if column != times], times=times)
        features |= {column: features.get(column, FeatureConfig()) for column in sequences[name].columns}
    members = [column for sequence in sequences.values() for column in sequence.columns]
    for column, feature in features.items():
        if feature.type is not None:
            check_feature(source, column, feature, column in members)
    dropped = {
        column: why for column, why in source.skipped.items() if data.infer and not matching(data.ignore, column)
    }
    return Declared(
        {column: implied_type(features[column]) for column in natural_order(features)}, named, sequences, dropped
    )


def implied_type(feature: FeatureConfig) -> FeatureConfig:
    """The feature with its type, if the keys that it sets leave only one."""
    given = {key for key, value in feature if value is not None}
    kinds = [kind for kind, entry in _builtin_types().items() if given <= entry.keys]
    return feature.replace(type=kinds[0]) if len(kinds) == 1 or given == {"table"} else feature


def check_feature(source: Source, column: str, feature: FeatureConfig, in_sequence: bool) -> None:
    kind = source.schema.field(column).type
    listed, chosen = arrays.is_list(kind), type(feature_of(column, feature, in_sequence))

    def fits(entry: type[Feature]) -> bool:
        return entry.sequence_keys is not None if in_sequence else entry.takes_lists if listed else entry.takes_scalars

    allowed = chosen.sequence_keys if in_sequence and chosen.sequence_keys is not None else chosen.keys
    if extra := [key for key, value in feature if value is not None and key not in {"type", *allowed}]:
        where = " in a sequence" if in_sequence else ""
        raise UserError(
            f"features.{column}.{extra[0]} does not apply to a feature of type {feature.type}{where}. Remove "
            f"it, or set the type."
        )
    if not fits(chosen):
        *others, last = [name for name, entry in _builtin_types().items() if fits(entry)]
        fitting = f"{', '.join(others)} or {last}"
        raise UserError(
            f"Column {column!r} of {source.name} holds {kind}, so its type cannot be {feature.type}. Use {fitting}."
        )
    if feature.weights is not None and not arrays.is_list(kind):
        raise UserError(f"features.{column}.weights needs a list column, and {column!r} holds {kind}.")


def _builtin_types() -> dict[str, type[Feature]]:
    return {name: FEATURE_TYPES.get(name) for name in FEATURE_TYPES if FEATURE_TYPES.is_builtin(name)}
