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
from jagline.configs.section import Patterns, matches
from jagline.configs.tasks import TaskConfig

_LIST_KEYS = {"multi", "pooling", "weights", "length"}


@dataclass
class Declared:
    features: dict[str, FeatureConfig]  # every column that is a feature, or may become one
    named: set[str]  # those that the config asks for, which are never dropped
    sequences: dict[str, SequenceConfig]
    dropped: dict[str, str]
    open: set[str]  # the columns whose type the config leaves to inference, though their keys may imply one
    groupable: set[str]  # those that inference may put into a sequence, or let share a table
    loose: dict[str, set[str]]  # by column, the keys that come from a pattern and hold only where they apply
    settings: dict[str, SequenceConfig]  # for sequences that are left to inference

    def pooled(self, column: str) -> bool:
        """Whether the column has a key of its own that no member of a sequence takes."""
        feature = self.features[column]
        loose = self.loose.get(column, set())
        in_sequences = set().union(*(entry.sequence_keys or () for entry in _builtin_types().values()))
        own = {key for key, value in feature if value is not None} - loose - {"type"}
        return feature.type not in (None, "id", "number") or not own <= in_sequences

    def applicable(self, column: str, kind: str, in_sequence: bool) -> FeatureConfig:
        """The column's keys, less the loose ones that its type does not take."""
        return _applicable(column, self.features[column].replace(type=kind), self.loose.get(column, set()), in_sequence)


def declare(source: Source, config: RunConfig, tasks: dict[str, TaskConfig]) -> Declared:
    data = config.data
    columns = natural_order(source.schema.names)
    ignored = Patterns(data.ignore)
    for pattern in data.ignore:
        if source.find(pattern) != pattern and not any(
            matches(pattern, column) for column in [*columns, *source.skipped]
        ):
            raise UserError(f"data.ignore: {source.name} has no column {pattern!r}. {suggestion(pattern, columns)}")
    for column in filter(None, [data.group, data.time]):
        source.require(column)
    labels = {source.require(str(task.label)) for task in tasks.values()}
    helpers = [
        data.weight,
        None if data.request in config.features else data.request,
        *(f.weights for f in config.features.values()),
        *(s.times for s in config.sequences.values() if s.columns),
    ]
    reserved = labels | {source.require(column) for column in helpers if column is not None}
    usable = [column for column in columns if column not in reserved and not ignored.matching(column)]

    def expand(key: str, pattern: str) -> list[str]:
        if source.find(pattern) is None and ("*" in pattern or "?" in pattern):
            if found := [column for column in usable if matches(pattern, column)]:
                return found
            raise UserError(f"{key}: no column of {source.name} matches {pattern!r}. {suggestion(pattern, columns)}")
        if (column := source.require(pattern)) in labels:
            raise UserError(f"{key}: {column!r} is a label, so it cannot be a feature too.")
        return [] if ignored.matching(column) else [column]

    features = dict.fromkeys(usable if data.infer else [], FeatureConfig())
    named = set()
    loose = dict[str, set[str]]()
    for pattern in sorted(config.features, key=lambda pattern: source.find(pattern) is not None):
        for column in expand("features", pattern):
            features[column] = features.get(column, FeatureConfig()).overlay(config.features[pattern])
            keys = {key for key, value in config.features[pattern] if value is not None}
            firm = source.find(pattern) is not None or "type" in keys
            loose[column] = loose.get(column, set()) - keys if firm else loose.get(column, set()) | keys
            if source.find(pattern) is not None or features[column].type is not None:
                named.add(column)
    sequences = {}
    settings = {name: sequence for name, sequence in config.sequences.items() if not sequence.columns}
    for name, sequence in config.sequences.items():
        if name in settings:
            settings[name] = sequence.replace(times=sequence.times and source.require(sequence.times))
            continue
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
    in_sequence = {column for sequence in sequences.values() for column in sequence.columns}
    untyped = {column for column, feature in features.items() if feature.type is None}
    for column, feature in features.items():
        keys = loose.setdefault(column, set())
        listed = arrays.is_list(source.schema.field(column).type)
        if not listed:
            feature = feature.replace(**dict.fromkeys(keys & _LIST_KEYS))
        if column in untyped:
            feature = feature.replace(type=implied_type(feature.replace(**dict.fromkeys(keys))).type)
        elif column in in_sequence or not (listed and data.infer and feature.type == "number"):
            feature = _applicable(column, feature, keys, column in in_sequence)
            check_feature(source, column, feature, column in in_sequence)
        features[column] = feature
    dropped = {column: why for column, why in source.skipped.items() if data.infer and not ignored.matching(column)}
    features = {column: features[column] for column in natural_order(features)}
    groupable = set(features) if data.infer else untyped
    return Declared(features, named, sequences, dropped, untyped, groupable, loose, settings)


def _applicable(column: str, feature: FeatureConfig, loose: set[str], in_sequence: bool) -> FeatureConfig:
    chosen = feature_of(column, feature, in_sequence)
    taken = (chosen.sequence_keys if in_sequence else None) or chosen.keys
    return feature.replace(**dict.fromkeys(loose - taken))


def implied_type(feature: FeatureConfig) -> FeatureConfig:
    """The feature with its type, if the keys that it sets leave only one."""
    given = {key for key, value in feature if value is not None}
    kinds = [kind for kind, entry in _builtin_types().items() if given <= entry.keys]
    if len(kinds) > 1 and "text" in kinds:  # it borrows the keys of IDs and numbers, which do not speak for it
        kinds.remove("text")
    return feature.replace(type=kinds[0]) if len(kinds) == 1 or given == {"table"} else feature


def check_feature(source: Source, column: str, feature: FeatureConfig, in_sequence: bool) -> None:
    kind = source.schema.field(column).type
    listed = arrays.is_list(kind)
    chosen = type(feature_of(column, feature, in_sequence))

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
