"""Matches the config's column names and patterns against a source's schema, without reading any rows."""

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
    """What the config says about a source's columns, before inference."""

    features: dict[str, FeatureConfig]  # every column that is a feature, or may become one
    named: set[str]  # the columns that the config asks for, which are never dropped
    sequences: dict[str, SequenceConfig]
    dropped: dict[str, str]  # for each column that the source cannot read, the reason
    untyped: set[str]  # the columns whose type the config leaves to inference, though their keys may imply one
    groupable: set[str]  # the columns that inference may put into a sequence, or let share a table
    # For each column, these keys came from a pattern. They are dropped if the column's type does not take them.
    optional_keys: dict[str, set[str]]
    sequence_settings: dict[str, SequenceConfig]  # by name or pattern, for sequences whose columns are inferred

    def must_pool(self, column: str) -> bool:
        """Returns whether the config gives the column a type or a key that no member of a sequence can have."""
        feature = self.features[column]
        sequence_keys = set().union(*(entry.sequence_keys or () for entry in _builtin_types().values()))
        required_keys = _given_keys(feature) - self.optional_keys.get(column, set()) - {"type"}
        return feature.type not in (None, "id", "number") or not required_keys <= sequence_keys

    def applicable(self, column: str, kind: str, in_sequence: bool) -> FeatureConfig:
        """Returns the column's config as a feature of type `kind`, without the optional keys that do not apply."""
        feature = self.features[column].replace(type=kind)
        return _applicable(column, feature, self.optional_keys.get(column, set()), in_sequence)


class _Columns:
    """Finds the columns that the config's names and patterns stand for."""

    def __init__(self, source: Source, config: RunConfig, tasks: dict[str, TaskConfig]) -> None:
        data = config.data
        self._source = source
        self._names = natural_order(source.schema.names)
        self.ignored = Patterns(data.ignore)
        for pattern in data.ignore:
            self._check_ignored(pattern)
        for column in filter(None, [data.group, data.time]):
            source.require(column)
        self._labels = {source.require(str(task.label)) for task in tasks.values()}
        auxiliary = [
            data.weight,
            None if data.request in config.features else data.request,
            *(feature.weights for feature in config.features.values()),
            *(sequence.times for sequence in config.sequences.values() if sequence.columns),
        ]
        reserved = self._labels | {source.require(column) for column in auxiliary if column is not None}
        # These are the columns that a pattern, or inference, may turn into features.
        self.usable = [name for name in self._names if name not in reserved and not self.ignored.matching(name)]

    def expand(self, key: str, pattern: str) -> list[str]:
        """Returns the columns for a name or a pattern. `key` is its place in the config, for messages."""
        source = self._source
        if source.find(pattern) is None and ("*" in pattern or "?" in pattern):
            matched = [column for column in self.usable if matches(pattern, column)]
            if not matched:
                hint = suggestion(pattern, self._names)
                raise UserError(f"{key}: no column of {source.name} matches {pattern!r}. {hint}")
            return matched
        column = source.require(pattern)
        if column in self._labels:
            raise UserError(f"{key}: {column!r} is a label, so it cannot be a feature too.")
        return [] if self.ignored.matching(column) else [column]

    def _check_ignored(self, pattern: str) -> None:
        source = self._source
        if source.find(pattern) == pattern:
            return
        if not any(matches(pattern, column) for column in [*self._names, *source.skipped]):
            raise UserError(f"data.ignore: {source.name} has no column {pattern!r}. {suggestion(pattern, self._names)}")


def declare(source: Source, config: RunConfig, tasks: dict[str, TaskConfig]) -> Declared:
    """Returns what the config says about each column, and raises `UserError` where that contradicts the schema."""
    infer = config.data.infer
    columns = _Columns(source, config, tasks)
    declared = Declared(
        features=dict.fromkeys(columns.usable if infer else [], FeatureConfig()),
        named=set(),
        sequences={},
        dropped={name: why for name, why in source.skipped.items() if infer and not columns.ignored.matching(name)},
        untyped=set(),
        groupable=set(),
        optional_keys={},
        sequence_settings={},
    )
    _add_features(declared, source, config, columns)
    _add_sequences(declared, source, config, columns)
    declared.untyped = {column for column, feature in declared.features.items() if feature.type is None}
    declared.groupable = set(declared.features) if infer else declared.untyped
    _check_types(declared, source, infer)
    declared.features = {column: declared.features[column] for column in natural_order(declared.features)}
    return declared


def _add_features(declared: Declared, source: Source, config: RunConfig, columns: _Columns) -> None:
    """Applies the entries of `features` to their columns. Patterns come first, so that exact names override them."""
    for pattern in sorted(config.features, key=lambda pattern: source.find(pattern) is not None):
        entry = config.features[pattern]
        keys = _given_keys(entry)
        is_exact = source.find(pattern) is not None
        for column in columns.expand("features", pattern):
            feature = declared.features.get(column, FeatureConfig()).overlay(entry)
            declared.features[column] = feature
            optional = declared.optional_keys.get(column, set())
            declared.optional_keys[column] = optional - keys if is_exact or "type" in keys else optional | keys
            if is_exact or feature.type is not None:
                declared.named.add(column)


def _add_sequences(declared: Declared, source: Source, config: RunConfig, columns: _Columns) -> None:
    """Expands the columns of each entry of `sequences`, and makes them features."""
    for name, sequence in config.sequences.items():
        if not sequence.columns:
            declared.sequence_settings[name] = sequence.replace(times=sequence.times and source.require(sequence.times))
            continue
        key = f"sequences.{name}"
        members = list(dict.fromkeys(column for pattern in sequence.columns for column in columns.expand(key, pattern)))
        if not members:
            raise UserError(f"{key}.columns names no column. List the sequence's parallel list columns there.")
        times = sequence.times and source.require(sequence.times)
        for column in [*members, *filter(None, [times])]:
            kind = source.schema.field(column).type
            if not arrays.is_list(kind):
                raise UserError(f"{key}: column {column!r} of {source.name} holds {kind}, not lists.")
        members = [column for column in members if column != times]
        declared.sequences[name] = sequence.replace(columns=members, times=times)
        for column in members:
            declared.features.setdefault(column, FeatureConfig())


def _check_types(declared: Declared, source: Source, infer: bool) -> None:
    """Checks each typed feature against its column, and gives each untyped one the type that its keys imply."""
    members = {column for sequence in declared.sequences.values() for column in sequence.columns}
    for column, feature in declared.features.items():
        optional = declared.optional_keys.setdefault(column, set())
        is_list = arrays.is_list(source.schema.field(column).type)
        if not is_list:
            feature = _without(feature, optional & _LIST_KEYS)
        # A list of numbers is valid only in a sequence, so its check waits until sequences have been inferred.
        may_join_sequence = is_list and infer and feature.type == "number"
        if column in declared.untyped:
            feature = feature.replace(type=implied_type(_without(feature, optional)).type)
        elif column in members or not may_join_sequence:
            feature = _applicable(column, feature, optional, column in members)
            check_feature(source, column, feature, column in members)
        declared.features[column] = feature


def _given_keys(feature: FeatureConfig) -> set[str]:
    return {key for key, value in feature if value is not None}


def _without(feature: FeatureConfig, keys: set[str]) -> FeatureConfig:
    return feature.replace(**dict.fromkeys(keys))


def _applicable(column: str, feature: FeatureConfig, optional_keys: set[str], in_sequence: bool) -> FeatureConfig:
    chosen = feature_of(column, feature, in_sequence)
    accepted = (chosen.sequence_keys if in_sequence else None) or chosen.keys
    return _without(feature, optional_keys - accepted)


def implied_type(feature: FeatureConfig) -> FeatureConfig:
    """Returns the feature with its type set, if only one type takes all the keys that it has."""
    given = _given_keys(feature)
    kinds = [kind for kind, entry in _builtin_types().items() if given <= entry.keys]
    # Text also takes the keys of IDs and numbers, but such keys are no sign of text.
    if len(kinds) > 1 and "text" in kinds:
        kinds.remove("text")
    return feature.replace(type=kinds[0]) if len(kinds) == 1 or given == {"table"} else feature


def check_feature(source: Source, column: str, feature: FeatureConfig, in_sequence: bool) -> None:
    """Raises `UserError` if the feature's type does not take its keys, or cannot read the column."""
    kind = source.schema.field(column).type
    chosen = type(feature_of(column, feature, in_sequence))

    def fits(entry: type[Feature]) -> bool:
        if in_sequence:
            return entry.sequence_keys is not None
        return entry.takes_lists if arrays.is_list(kind) else entry.takes_scalars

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
