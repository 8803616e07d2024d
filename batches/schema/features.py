"""Decides which columns become features and sequences, infers their types, and fits them to the profile."""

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
    dropped: dict[str, str]  # for each column that is not a feature, the reason


def resolve_features(
    source: Source,
    config: RunConfig,
    declared: Declared,
    profiles: Mapping[str, ColumnProfile],
    find_codes: Callable[[list[str]], set[str]],
    fresh: bool,
) -> ResolvedFeatures:
    """Returns the config with its features and sequences complete, and the arrays that they have fitted.

    Args:
        source: The rows.
        config: The config, with its tasks resolved.
        declared: What the config says about the columns.
        profiles: What the profile pass has learned about them.
        find_codes: Returns those of the given integer columns that hold codes, and not amounts.
        fresh: False for a config that a run has resolved, in which a missing key means that its option is off.
    """
    resolver = _Resolver(source, config, declared, profiles, fresh)
    resolver.drop_useless_columns()
    resolver.group_lists()
    resolver.infer_types(find_codes)
    resolver.share_tables_with_histories()
    arrays = resolver.fit_features()
    return ResolvedFeatures(resolver.resolved_config(), arrays, resolver.dropped)


class _Resolver:
    """The steps of `resolve_features`, in the order in which they run, and the state that they share."""

    def __init__(
        self, source: Source, config: RunConfig, declared: Declared, profiles: Mapping[str, ColumnProfile], fresh: bool
    ) -> None:
        self._source = source
        self._config = config
        self._declared = declared
        self._profiles = profiles
        self._fresh = fresh
        self.dropped = dict(declared.dropped)
        self._features = dict(declared.features)
        self._sequences = declared.sequences
        self._members = _members_of(declared.sequences)
        self._weights: dict[str, str] = {}  # for each weighted list of IDs, the column of its weights
        self._embedded_scalars: dict[str, ColumnProfile] = {}  # the columns of single values that have a table
        self._untyped = [column for column in declared.features if column in declared.untyped]
        strings = _possible_text(self._untyped, source, config, declared)
        self._texts = find_free_text(source, {column: profiles[column] for column in strings})
        self._row_time = config.data.time or _likeliest_time(profiles)

    def drop_useless_columns(self) -> None:
        """Drops the columns that a model cannot learn from, unless the config asks for them."""
        wanted = self._declared.named | self._members | self._texts.keys()
        for column in self._untyped:
            reason = None if column in wanted else roles.why_useless(column, self._profiles[column])
            if reason:
                self.dropped[column] = reason

    def group_lists(self) -> None:
        """Groups list columns into sequences and weighted lists. Their times and weights cease to be features."""
        declared = self._declared
        ungrouped = {
            column: profile
            for column, profile in self._profiles.items()
            if self._is_groupable_list(column) and column not in self._members and column not in self.dropped
        }
        # A list that must be pooled may still find its weights, but joins no sequence.
        self._weights = group_lists(ungrouped, set()).weights
        pooled = {column for column in ungrouped if declared.must_pool(column)}
        pooled |= {*self._weights, *self._weights.values()}
        remaining = {column: profile for column, profile in ungrouped.items() if column not in pooled}
        inferred = _with_settings(group_lists(remaining, set(declared.sequences)).sequences, declared.sequence_settings)
        self._sequences = self._resolved_sequences(declared.sequences | inferred)
        self._members = _members_of(self._sequences)

        times = (sequence.times for sequence in self._sequences.values())
        not_features = {*self.dropped, *self._weights.values(), *times}
        self._features = {column: given for column, given in self._features.items() if column not in not_features}
        if not self._features and not self._config.transforms:
            reasons = "".join(f" {column}: {why}." for column, why in list(self.dropped.items())[:5])
            raise UserError(f"{self._source.name} has no column to learn from.{reasons}")

    def infer_types(self, find_codes: Callable[[list[str]], set[str]]) -> None:
        """Gives each feature a type. The keys that the config sets override the inferred ones."""
        guesses = {column: self._guess(column) for column in self._untyped if column in self._features}
        ambiguous = [
            column
            for column, guess in guesses.items()
            if guess.type == "number" and guess.as_id and self._features[column] == FeatureConfig()
        ]
        guesses |= dict.fromkeys(find_codes(ambiguous), FeatureConfig(type="id"))
        for column in self._features:
            inferred = self._inferred_keys(column, guesses.get(column))
            given = self._declared.applicable(column, str(inferred.type), column in self._members)
            self._features[column] = inferred.overlay(given)

    def share_tables_with_histories(self) -> None:
        """Lets a sequence's column, such as `history_item_id`, use the table of its candidate, such as `item_id`."""
        features = self._features
        profiles = self._profiles
        tables = {
            column: feature_of(column, feature, column in self._members).table for column, feature in features.items()
        }
        self._embedded_scalars = {
            column: profile for column, profile in profiles.items() if not profile.is_list and tables.get(column)
        }
        for column in sorted(self._members & self._declared.groupable & profiles.keys()):
            if tables[column] and not features[column].table:
                candidate = candidate_for(column, profiles[column], self._embedded_scalars)
                if candidate:
                    features[column] = features[column].replace(table=tables[candidate])

    def fit_features(self) -> dict[str, dict[str, np.ndarray]]:
        """Fits each feature to its column's profile, and returns their arrays by name and then by column."""
        arrays: dict[str, dict[str, np.ndarray]] = {}
        for column, feature in self._features.items():
            in_sequence = column in self._members
            check_feature(self._source, column, feature, in_sequence)
            kind = self._source.schema.field(column).type
            profile = self._profiles.get(column) or ColumnProfile(kind, feature, capacity=0)
            fit = feature_of(column, feature, in_sequence).fit(kind, profile)
            self._features[column] = fit.config
            for name, array in fit.arrays.items():
                arrays.setdefault(name, {})[column] = array
        return arrays

    def resolved_config(self) -> RunConfig:
        config = self._config
        data = config.data
        user = next((column for column in self._embedded_scalars if roles.words(column) in _USER_COLUMNS), None)
        needs_time = data.split == "time" or any(sequence.times for sequence in self._sequences.values())
        data = data.replace(
            infer=False,
            label=[str(task.label) for task in config.tasks.values()],
            time=self._row_time if needs_time else data.time,
            group=data.group or (user if data.infer else None),
        )
        return config.replace(data=data, features=self._features, sequences=self._sequences)

    def _is_groupable_list(self, column: str) -> bool:
        return column in self._declared.groupable and column in self._profiles and self._profiles[column].is_list

    def _resolved_sequences(self, drafts: dict[str, SequenceConfig]) -> dict[str, SequenceConfig]:
        sequences = {}
        typed = self._features.keys() - self._declared.untyped
        for name, draft in drafts.items():
            sequence, left_out = resolve_sequence(name, draft, self._profiles, typed, self._row_time)
            self.dropped |= left_out
            if sequence.columns:
                if self._fresh and sequence.times and sequence.future is None:
                    sequence = sequence.replace(future="drop")
                sequences[name] = sequence
            elif sequence.times:
                self.dropped[sequence.times] = "event times without events"
        return sequences

    def _guess(self, column: str) -> FeatureConfig:
        if column in self._texts:
            return self._texts[column]
        is_categorical = column in self._source.categorical
        return roles.infer_type(column, self._profiles[column], column in self._members, is_categorical)

    def _inferred_keys(self, column: str, guess: FeatureConfig | None) -> FeatureConfig:
        """Returns the column's type and the keys that follow from its values. `guess` is None for a typed column."""
        given_type = self._features[column].type
        inferred = FeatureConfig(type=given_type) if guess is None else guess
        if inferred.as_id and self._config.embedding.table(column).encoding == "identity":
            inferred = inferred.replace(as_id=False)
        if column in self._weights:
            inferred = FeatureConfig(type="id", weights=self._weights[column])
        if given_type not in (None, inferred.type):  # The config sets a key that only another type takes.
            inferred = FeatureConfig(type=given_type)
        if inferred.type == "id" and self._is_groupable_list(column):
            padding = roles.padding(self._profiles[column])
            if padding is not None:
                inferred = inferred.replace(padding_below=padding + 1)
        # A stream's times soon pass those of its sample, so it gets no trend.
        if inferred.type == "time" and self._fresh and not self._config.data.is_stream:
            inferred = inferred.replace(trend=trend_periods(self._profiles[column].rows))
        return inferred


def _members_of(sequences: Mapping[str, SequenceConfig]) -> set[str]:
    return {column for sequence in sequences.values() for column in sequence.columns}


def _likeliest_time(profiles: Mapping[str, ColumnProfile]) -> str | None:
    """Returns the column of single times with the fewest words in its name, which is taken as each row's own time."""
    times = [name for name, profile in profiles.items() if not profile.is_list and roles.looks_like_time(name, profile)]
    return min(times, key=lambda column: len(roles.words(column)), default=None)


def _possible_text(columns: list[str], source: Source, config: RunConfig, declared: Declared) -> list[str]:
    """Returns those of the columns that hold strings, and that neither the file nor the config treats as IDs."""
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
    inferred: dict[str, SequenceConfig], settings: Mapping[str, SequenceConfig]
) -> dict[str, SequenceConfig]:
    """Returns the inferred sequences with the keys that the config sets for them, by name or by pattern."""
    for pattern in settings:
        if not any(matches(pattern, name) for name in inferred):
            hint = suggestion(pattern, inferred) if inferred else "List its parallel list columns there."
            raise UserError(f"sequences.{pattern}.columns names no column, and none was inferred by that name. {hint}")
    for name, sequence in inferred.items():
        for pattern in matching(settings, name):
            inferred[name] = inferred[name].overlay(settings[pattern].replace(columns=sequence.columns))
    return inferred
