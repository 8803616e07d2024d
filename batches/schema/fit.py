"""Resolves a config against the training rows: the split, tasks, features, transforms, tables and shuffle window."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_list
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import feature_configs, feature_of
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.row_keys import row_keys
from jagline.batches.planning.samples import leading_rows
from jagline.batches.planning.splits import Selection, split
from jagline.batches.schema import defaults, presets
from jagline.batches.schema.columns import Declared, declare
from jagline.batches.schema.features import ResolvedFeatures, resolve_features
from jagline.batches.schema.ordering import find_codes
from jagline.batches.schema.pcvr import with_pcvr_schema
from jagline.batches.schema.profiling import Profile, Ranks, read_profile, training_columns
from jagline.batches.schema.splitting import describe_split, with_split
from jagline.batches.schema.tables import needs_counts, resolve_tables
from jagline.batches.schema.tasks import declared_tasks, is_clustered, resolve_split_task
from jagline.batches.schema.transforms import learn_from_held_out, resolve_transforms
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig

# The profile pass counts at most this many distinct IDs over all columns, at 16 bytes each.
_COUNTED_KEYS = 48_000_000
_FEWEST_KEYS_PER_COLUMN = 20_000
_MOST_KEYS_PER_COLUMN = 4_000_000
_LARGEST_WINDOW_BYTES = 2 << 30
_DEFAULT_WINDOW_ROWS = 4096
_LONGEST_REQUEST = 4096
# Rows count as sorted by their label if their position explains this share of its variance. A trend over time explains
# far less.
_SORTED_SHARE = 0.8


@dataclass
class Fitted:
    """A resolved config, with what the encoders learned from the training rows."""

    config: RunConfig
    statistics: Statistics
    notes: list[str] = field(default_factory=list)  # sentences for the log, on what was inferred
    dropped: dict[str, str] = field(default_factory=dict)  # for each column that is not a feature, the reason


def fit(
    source: Source,
    config: RunConfig,
    known: Statistics | None = None,
    needs_label: bool = True,
    ranks: Ranks | None = None,
    trained_until: int | None = None,
) -> Fitted:
    """Fills every gap in `config` from the training rows, and fits the encoders' statistics.

    Args:
        source: All rows, including those that will be split off for validation.
        config: The config, in which any key may be unset.
        known: In a warm start, the earlier run's statistics. Its vocabularies grow, and its scales and buckets stay.
        needs_label: Whether a config without a label is an error.
        ranks: The job's ranks, if they share the profile pass. This must then be rank 0, while the others wait in
            `help_profile`.
        trained_until: The newest time among the rows of a model that this one will be compared with.
    """
    if not source.rows:
        raise UserError(f"{source.name} has no rows to train on.")
    user_config = config
    is_warm_start = known is not None
    # A config that a run wrote must repeat that run, so only a fresh one gets today's defaults.
    fresh = not is_warm_start and not defaults.is_resolved(config)
    known = known or Statistics()
    config = with_pcvr_schema(config, source)
    tasks = declared_tasks(config) if needs_label or config.tasks or config.data.label else {}
    declared = declare(source, config, tasks)
    labels = [str(task.label) for task in tasks.values()]

    if is_warm_start and config.data.split_inferred:
        config = config.replace(data=config.data.replace(split=None, split_by=None, split_after=None))
    config = with_split(source, config, declared, labels, trained_until)
    training, validation = split(source, config.data)
    if validation and config.data.split == "time" and (is_warm_start or fresh):
        config = config.replace(train=config.train.replace(final_pass=config.train.final_pass is not False))
    split_note = describe_split(config.data)
    notes = [split_note] if split_note else []

    wanted = _wanted_profiles(source, config, declared)
    plan = DataPlan(training, defaults.window_rows(source.row_bytes([*wanted, *map(source.require, labels)])))
    profile = read_profile(plan, config.data, wanted, labels, ranks or Ranks())
    if not profile.rows:
        raise UserError(f"No rows of {source.name} are left to train on. Lower data.valid_ratio, or check the files.")

    for name, task in tasks.items():
        held_out = _held_out_labels(validation, str(task.label), plan.window_rows, config.data.profile_rows)
        tasks[name], note = resolve_split_task(name, task, profile.labels[str(task.label)], held_out, source.name)
        notes.append(note)
    code_finder = partial(find_codes, plan, tasks=tasks)
    features = resolve_features(source, config.replace(tasks=tasks), declared, profile.columns, code_finder, fresh)

    validates = bool(config.data.valid or validation)
    config = defaults.with_training(features.config, plan.rows, validates, _longest_request(plan, features.config))
    if validates and not defaults.is_resolved(user_config):
        config = presets.with_validation(config, user_config, plan.rows, fresh)

    fitted = _fit_transforms_and_tables(plan, config, profile, features, known)
    fitted.notes = notes + fitted.notes
    return _with_shuffle_window(fitted, plan, profile) if tasks else fitted


def _fit_transforms_and_tables(
    plan: DataPlan, config: RunConfig, profile: Profile, features: ResolvedFeatures, known: Statistics
) -> Fitted:
    """Fits the transforms, and then the tables, since those also embed the transforms' results."""
    notes = []
    profiled_share = 1.0 if plan.rows <= config.data.profile_rows else profile.rows / plan.rows
    if profiled_share < 1:
        notes.append(f"Inferred from {profile.rows:,} of {plan.rows:,} training rows (data.profile_rows).")
    derived = resolve_transforms(plan, config, known)
    config = config.replace(transforms=derived.transforms)
    profiles = profile.columns | derived.profiles
    tables = resolve_tables(_transforms_as_columns(config), profiles, known, profiled_share, plan.rows)
    # Later ones win: in a warm start, the features keep the earlier run's arrays, and the transforms learn anew.
    arrays: dict[str, dict[str, np.ndarray]] = {}
    for layer in (features.arrays, derived.arrays, tables.statistics.arrays, derived.learned):
        for name, by_column in layer.items():
            arrays.setdefault(name, {}).update(by_column)
    statistics = replace(tables.statistics, arrays=arrays)
    return Fitted(config.replace(embedding=tables.embedding), statistics, notes + tables.notes, features.dropped)


def _transforms_as_columns(config: RunConfig) -> RunConfig:
    """Returns a config in which each transform's result is a feature like any raw column."""
    return config.replace(features=feature_configs(config), transforms={})


def extended(config: RunConfig, known: Statistics, rows: Selection) -> Statistics:
    """Returns a run's statistics with its held-out rows added to the vocabularies, the counts and the label rates.

    After a split by time, counts and label rates stay. The newest rows would shift them, and the few steps of a final
    pass are too few for the model to follow that.
    """
    plan = DataPlan(rows, config.data.window_rows or _DEFAULT_WINDOW_ROWS)
    if config.train.final_pass == "tallies":  # No step follows, so a row for a new ID would never be trained.
        return _with_held_out_tallies(plan, config, known)
    wanted = _wanted_profiles(rows.source, config, declare(rows.source, config, declared_tasks(config)))
    profiles = read_profile(plan, config.data, wanted, [], Ranks()).columns if wanted else {}
    derived = resolve_transforms(plan, config, known, learns=False)
    profiles = profiles | derived.profiles
    statistics = resolve_tables(_transforms_as_columns(config), profiles, known, 1.0, plan.rows).statistics
    distinct = {table: max(count, known.distinct.get(table, 0)) for table, count in statistics.distinct.items()}
    statistics = replace(statistics, distinct=distinct, complete=known.complete)
    return statistics if config.data.split == "time" else _with_held_out_tallies(plan, config, statistics)


def _with_held_out_tallies(plan: DataPlan, config: RunConfig, known: Statistics) -> Statistics:
    arrays = dict(known.arrays)
    for name, by_transform in learn_from_held_out(plan, config, known).items():
        arrays[name] = arrays[name] | by_transform
    return replace(known, arrays=arrays)


def _longest_request(plan: DataPlan, config: RunConfig) -> int:
    """Returns the rows of the longest request in a sample, or 1 if the batch size does not depend on it.

    A sample is enough, as `RequestPlan` refuses any request that is far longer than a batch.
    """
    request = config.data.request
    if not request or not config.listwise_tasks or config.train.batch_size:
        return 1
    keys = row_keys(leading_rows(plan.selection, [request]), [request])
    _, request_rows = np.unique(keys, return_counts=True)
    return min(int(request_rows.max(initial=1)), _LONGEST_REQUEST)


def _held_out_labels(validation: Selection | None, label: str, window_rows: int, most_rows: int) -> list[pa.Array]:
    if validation is None:
        return []
    return [rows[label] for rows, _ in training_columns(DataPlan(validation, window_rows), [label], most_rows)]


def _wanted_profiles(source: Source, config: RunConfig, declared: Declared) -> dict[str, tuple[FeatureConfig, int]]:
    """Returns the columns that the profile pass must read, each with its feature and how many IDs to count."""
    features = declared.features
    counted_columns = {}  # with the fewest IDs that the table's size requires to be counted
    measured_columns = []  # these need samples and tallies, but no count of each ID
    unlimited_tables = {feature.table or column for column, feature in features.items() if feature.limit is None}
    for column, feature in features.items():
        options = config.embedding.table(feature.table or column)
        limit = None if feature.table in unlimited_tables else feature.limit
        typed = feature_of(column, feature) if feature.type else None
        may_join_sequence = column in declared.groupable and is_list(source.schema.field(column).type)
        table_needs_counts = typed is not None and typed.table and (may_join_sequence or needs_counts(options, limit))
        if typed is None or column in declared.untyped or table_needs_counts:
            counted_columns[column] = 2 * (options.size or 0) if options.encoding == "vocabulary" else 0
        elif typed.ordered or typed.sized(source.rows) != feature:
            measured_columns.append(column)
    for sequence in declared.sequences.values():
        if sequence.times and sequence.newest is None:
            measured_columns.append(sequence.times)
    even_share = _COUNTED_KEYS // max(len(counted_columns), 1)
    capacity = min(max(even_share, _FEWEST_KEYS_PER_COLUMN), _MOST_KEYS_PER_COLUMN)
    capacities = dict.fromkeys(measured_columns, 0)
    capacities |= {column: max(capacity, fewest) for column, fewest in counted_columns.items()}
    return {column: (features.get(column, FeatureConfig()), size) for column, size in capacities.items()}


def _with_shuffle_window(fitted: Fitted, plan: DataPlan, profile: Profile) -> Fitted:
    """Sets `data.window_rows`. Rows that are sorted by their label need a window that holds them all."""
    source = plan.selection.source
    config = fitted.config
    columns = Encoder(config, fitted.statistics).columns(labelled=True, training=True)
    row_bytes = source.row_bytes([source.require(column) for column in columns])
    window = config.data.window_rows or defaults.window_rows(row_bytes)
    label = str(next(iter(config.tasks.values())).label)
    notes = list(fitted.notes)
    if plan.rows > window and config.data.shuffle and is_clustered(profile.labels[label]):
        is_unset = config.data.window_rows is None
        if is_unset and plan.rows * row_bytes <= _LARGEST_WINDOW_BYTES:
            window = plan.rows
        elif is_unset and is_clustered(profile.labels[label], _SORTED_SHARE):
            raise UserError(
                f"The rows of {source.name} are sorted by {label}, and are too many to shuffle in memory, so the model "
                f"would learn one label after the other. Shuffle the files, or set data.window_rows={plan.rows}."
            )
        else:
            notes.append(
                f"The rows seem to be sorted by {label}, and a shuffle window holds only {window:,} of them, which "
                "harms training. Shuffle the files, or raise data.window_rows."
            )
    return replace(fitted, config=config.replace(data=config.data.replace(window_rows=window)), notes=notes)
