"""Resolves a config against the training rows."""

import copy
from dataclasses import dataclass, field

from jagline.batches.encode import arrays, numeric
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import split
from jagline.batches.schema import defaults, roles
from jagline.batches.schema.columns import Declared, check_feature, declare, implied_type
from jagline.batches.schema.pcvr import with_pcvr_schema
from jagline.batches.schema.profile import ColumnProfile, Profile, read_profile
from jagline.batches.schema.sequences import candidate_for, group_lists, resolve_sequence
from jagline.batches.schema.tables import needs_counts, resolve_tables
from jagline.batches.schema.tasks import declared_tasks, is_clustered, resolve_task
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig

_COUNTED_KEYS = 48_000_000  # over all columns, at 16 bytes each
_LARGEST_WINDOW_BYTES = 2 << 30
_USER_COLUMNS = (["user"], ["user", "id"], ["uid"], ["userid"])


@dataclass
class Fitted:
    config: RunConfig
    statistics: Statistics
    notes: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # column: why it is no feature


def fit(source: Source, config: RunConfig, known: Statistics | None = None, needs_label: bool = True) -> Fitted:
    """Fills every gap in `config`. With `known` statistics, vocabularies grow and all else stays."""
    if not source.rows:
        raise UserError(f"{source.name} has no rows to train on.")
    config = defaults.with_split(with_pcvr_schema(config, source), source.rows, len(source.row_groups))
    tasks = declared_tasks(config) if needs_label or config.tasks or config.data.label else {}
    declared = declare(source, config, tasks)
    training, validation = split(source, config.data)
    profiles = _empty_profiles(source, config, declared)
    labels = [str(task.label) for task in tasks.values()]
    plan = DataPlan(training, defaults.window_rows(source.row_bytes([*profiles, *map(source.require, labels)])))
    profile = read_profile(plan, profiles, labels, config.data.profile_rows)
    if not profile.rows:
        raise UserError(f"No rows of {source.name} are left to train on. Lower data.valid_ratio, or check the files.")

    result = Fitted(config, copy.deepcopy(known) or Statistics(), dropped=declared.dropped)
    for name, task in tasks.items():
        tasks[name], result.statistics.positive_rates[name], note = resolve_task(
            name, task, profile.labels[str(task.label)], source.name
        )
        result.notes.append(note)
    result.config = config.replace(tasks=tasks)
    _resolve_features(result, source, declared, profile)
    result.config = defaults.with_training(result.config, plan.rows, bool(config.data.valid or validation))
    seen_share = 1.0 if plan.rows <= config.data.profile_rows else profile.rows / plan.rows
    if seen_share < 1:
        result.notes.append(f"Inferred from {profile.rows:,} of {plan.rows:,} training rows (data.profile_rows).")
    embedding, notes = resolve_tables(result.config, profiles, result.statistics, seen_share, plan.rows)
    result.config = result.config.replace(embedding=embedding)
    result.notes += notes
    if tasks:
        _resolve_window(result, source, profile, plan.rows)
    return result


def _empty_profiles(source: Source, config: RunConfig, declared: Declared) -> dict[str, ColumnProfile]:
    """Only for the columns about which something is still open."""
    features = declared.features = {column: implied_type(feature) for column, feature in declared.features.items()}
    counted, measured = {}, []
    for column, feature in features.items():
        options = config.embedding.table(feature.table or column)
        shares = [
            other.limit for name, other in features.items() if feature.table and feature.table == (other.table or name)
        ]
        limit = None if None in shares else feature.limit
        if feature.type is None or ((feature.type == "id" or feature.as_id) and needs_counts(options, limit)):
            counted[column] = 2 * (options.size or 0) if options.encoding == "vocabulary" else 0
        elif feature.type != "id":
            measured.append(column)
    for sequence in declared.sequences.values():
        measured += [sequence.times] if sequence.times and sequence.newest is None else []
    capacity = min(max(_COUNTED_KEYS // max(len(counted), 1), 20_000), 4_000_000)
    capacities = dict.fromkeys(measured, 0) | {column: max(capacity, asked) for column, asked in counted.items()}
    return {
        column: ColumnProfile(source.schema.field(column).type, features.get(column, FeatureConfig()), size)
        for column, size in capacities.items()
    }


def _resolve_features(result: Fitted, source: Source, declared: Declared, profile: Profile) -> None:
    config, profiles, features = result.config, profile.columns, declared.features
    members = {column for sequence in declared.sequences.values() for column in sequence.columns}
    open_columns = [column for column, feature in features.items() if feature.type is None]
    for column in open_columns:
        if column not in declared.named | members and (why := roles.useless(column, profiles[column])):
            result.dropped[column] = why
    free = {column: profiles[column] for column in open_columns if column not in {*members, *result.dropped}}
    found, weights = group_lists({column: p for column, p in free.items() if p.is_list}, set(declared.sequences))
    clocks = [column for column, p in profiles.items() if not p.is_list and roles.looks_like_time(column, p)]
    row_time = config.data.time or min(clocks, key=lambda column: len(roles.words(column)), default=None)

    sequences, typed = {}, features.keys() - set(open_columns)
    for name, draft in (declared.sequences | found).items():
        sequence, left_out = resolve_sequence(name, draft, profiles, typed, row_time)
        result.dropped |= left_out
        if sequence.columns:
            sequences[name] = sequence
        elif sequence.times:
            result.dropped[sequence.times] = "event times without events"
    members = {column for sequence in sequences.values() for column in sequence.columns}
    helpers = {*weights.values(), *(sequence.times for sequence in sequences.values())}
    features = {column: feature for column, feature in features.items() if column not in {*result.dropped, *helpers}}
    if not features:
        dropped = "".join(f" {column}: {why}." for column, why in list(result.dropped.items())[:5])
        raise UserError(f"{source.name} has no column to learn from.{dropped}")

    for column in features.keys() & open_columns:
        inferred = (
            FeatureConfig(type="id", weights=weights[column])
            if column in weights
            else roles.infer_type(column, profiles[column], column in members)
        )
        if inferred.as_id and config.embedding.table(column).encoding == "identity":
            inferred = inferred.replace(as_id=False)
        features[column] = inferred.overlay(features[column])
    embedded = {
        column: p
        for column, p in profiles.items()
        if not p.is_list and column in features and (features[column].type == "id" or features[column].as_id)
    }
    for column in sorted(members & set(open_columns)):
        if features[column].type == "id" and (candidate := candidate_for(column, profiles[column], embedded)):
            features[column] = features[column].replace(table=features[candidate].table or candidate)
    for column, feature in features.items():
        check_feature(source, column, feature, column in members)
        features[column] = _completed(result, source, column, feature, profile, column in members)

    users = (column for column in embedded if roles.words(column) in _USER_COLUMNS)
    needs_time = config.data.split == "time" or any(sequence.times for sequence in sequences.values())
    data = config.data.replace(
        infer=False,
        label=[str(task.label) for task in config.tasks.values()],
        time=row_time if needs_time else config.data.time,
        group=config.data.group or (next(users, None) if config.data.infer else None),
    )
    result.config = config.replace(data=data, features=features, sequences=sequences)


def _completed(
    result: Fitted, source: Source, column: str, feature: FeatureConfig, profile: Profile, in_sequence: bool
) -> FeatureConfig:
    kind, statistics = source.schema.field(column).type, result.statistics
    if feature.type == "id":
        multi = arrays.is_list(kind) and not in_sequence
        text = arrays.is_text(kind.value_type if arrays.is_list(kind) else kind)
        feature = FeatureConfig(text=text or None, pooling="mean" if multi else None).overlay(feature)
        return feature.replace(multi=True) if multi else feature
    if feature.type == "time":
        return feature
    found = profile.columns[column]
    values = found.sampled_values()
    scale = feature.scale or roles.choose_scale(values)
    matrix = values[:, None]
    if feature.type == "vector":
        if feature.length is None and found.longest > roles.MAX_VECTOR_LENGTH:
            raise UserError(
                f"Column {column!r} has lists of up to {found.longest:,} floats. Set features.{column}.length "
                f"to the number to keep."
            )
        feature = feature.replace(length=feature.length or max(found.longest, 1))
        matrix = numeric.vectors(found.sample(), feature.length or 1)
    elif not in_sequence:
        count = defaults.buckets(profile.rows) if feature.buckets is None else feature.buckets
        if count:
            statistics.edges.setdefault(column, roles.bucket_edges(values, count))
        flag = found.missing > 0 if feature.flag_missing is None else feature.flag_missing
        feature = feature.replace(buckets=count, flag_missing=flag, as_id=bool(feature.as_id))
    if scale != "none":
        statistics.moments.setdefault(column, roles.moments(matrix, scale))
    return feature.replace(scale=scale)


def _resolve_window(result: Fitted, source: Source, profile: Profile, rows: int) -> None:
    config = result.config
    columns = [source.require(column) for column in Encoder(config, result.statistics).columns(True, True)]
    row_bytes = source.row_bytes(columns)
    window = config.data.window_rows or defaults.window_rows(row_bytes)
    name, task = next(iter(config.tasks.items()))
    if (
        rows > window
        and config.data.shuffle
        and is_clustered(profile.labels[str(task.label)], task, result.statistics.positive_rates[name])
    ):
        if config.data.window_rows is None and rows * row_bytes <= _LARGEST_WINDOW_BYTES:
            window = rows
        else:
            result.notes.append(
                f"The rows seem to be sorted by {task.label}, and a shuffle window holds only {window:,} of "
                f"them, which "
                "harms training. Shuffle the files, or raise data.window_rows."
            )
    result.config = config.replace(data=config.data.replace(window_rows=window))
