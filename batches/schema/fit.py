"""Resolves a config against the training rows."""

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
from jagline.batches.schema.features import resolve_features
from jagline.batches.schema.ordering import find_codes
from jagline.batches.schema.pcvr import with_pcvr_schema
from jagline.batches.schema.profiling import Profile, Ranks, read_profile, training_columns
from jagline.batches.schema.splitting import describe_split, with_split
from jagline.batches.schema.tables import needs_counts, resolve_tables
from jagline.batches.schema.tasks import declared_tasks, is_clustered, resolve_split_task
from jagline.batches.schema.transforms import resolve_transforms
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig

_COUNTED_KEYS = 48_000_000  # over all columns, at 16 bytes each
_LARGEST_WINDOW_BYTES = 2 << 30
_SORTED_SHARE = 0.8  # of the label's variance, explained by a row's place. A trend over time explains far less.


@dataclass
class Fitted:
    config: RunConfig
    statistics: Statistics
    notes: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # column: why it is no feature


def fit(
    source: Source,
    config: RunConfig,
    known: Statistics | None = None,
    needs_label: bool = True,
    ranks: Ranks | None = None,
    trained_until: int | None = None,
) -> Fitted:
    """Fills every gap in `config`. With `known` statistics, vocabularies grow and all else stays.

    With `ranks` this is rank 0, and the others must be in `help_profile`. `trained_until` is as in `with_split`.
    """
    if not source.rows:
        raise UserError(f"{source.name} has no rows to train on.")
    given = config
    fresh = known is None and not defaults.is_resolved(config)
    config = with_pcvr_schema(config, source)
    tasks = declared_tasks(config) if needs_label or config.tasks or config.data.label else {}
    declared = declare(source, config, tasks)
    labels = [str(task.label) for task in tasks.values()]
    if known is not None and config.data.split_inferred:
        config = config.replace(data=config.data.replace(split=None, split_by=None, split_after=None))
    config = with_split(source, config, declared, labels, trained_until)
    training, validation = split(source, config.data)
    if validation and config.data.split == "time" and (known is not None or fresh):
        config = config.replace(train=config.train.replace(final_pass=config.train.final_pass is not False))
    wanted = _wanted_profiles(source, config, declared)
    plan = DataPlan(training, defaults.window_rows(source.row_bytes([*wanted, *map(source.require, labels)])))
    profile = read_profile(plan, config.data, wanted, labels, ranks or Ranks())
    if not profile.rows:
        raise UserError(f"No rows of {source.name} are left to train on. Lower data.valid_ratio, or check the files.")

    known = known or Statistics()
    notes = list(filter(None, [describe_split(config.data)]))
    for name, task in tasks.items():
        held_out = _held_out_labels(validation, str(task.label), plan.window_rows, config.data.profile_rows)
        tasks[name], note = resolve_split_task(name, task, profile.labels[str(task.label)], held_out, source.name)
        notes.append(note)
    codes = partial(find_codes, plan, tasks=tasks)
    features = resolve_features(source, config.replace(tasks=tasks), declared, profile.columns, codes, fresh)
    validates = bool(config.data.valid or validation)
    request = features.config.data.request if features.config.listwise_tasks and not config.train.batch_size else None
    config = defaults.with_training(
        features.config, plan.rows, validates, _longest_request(plan, request) if request else 1
    )
    if validates and not defaults.is_resolved(given):
        config = presets.with_validation(config, given, plan.rows, fresh)
    seen_share = 1.0 if plan.rows <= config.data.profile_rows else profile.rows / plan.rows
    if seen_share < 1:
        notes.append(f"Inferred from {profile.rows:,} of {plan.rows:,} training rows (data.profile_rows).")
    derived = resolve_transforms(plan, config, known)
    config = config.replace(transforms=derived.transforms)
    as_columns = config.replace(features=feature_configs(config), transforms={})
    profiles = profile.columns | derived.profiles
    embedding, statistics, table_notes = resolve_tables(as_columns, profiles, known, seen_share, plan.rows)
    arrays: dict[str, dict[str, np.ndarray]] = {}
    for found in (features.arrays, derived.arrays, statistics.arrays, derived.learned):
        for name, by_column in found.items():
            arrays.setdefault(name, {}).update(by_column)
    statistics = replace(statistics, arrays=arrays)
    config = config.replace(embedding=embedding)
    notes = notes + table_notes
    if tasks:
        window, window_notes = _window_rows(source, config, statistics, profile, plan.rows)
        config = config.replace(data=config.data.replace(window_rows=window))
        notes = notes + window_notes
    return Fitted(config, statistics, notes, features.dropped)


def extended(config: RunConfig, known: Statistics, rows: Selection) -> Statistics:
    """Returns a run's statistics with the IDs of more rows in its vocabularies.

    Counts and label rates stay, since a few steps are too few for the model to follow a change in all of them.
    """
    plan = DataPlan(rows, config.data.window_rows or 4096)
    wanted = _wanted_profiles(rows.source, config, declare(rows.source, config, declared_tasks(config)))
    profiles = read_profile(plan, config.data, wanted, [], Ranks()).columns if wanted else {}
    derived = resolve_transforms(plan, config, known, learns=False)
    as_columns = config.replace(features=feature_configs(config), transforms={})
    statistics = resolve_tables(as_columns, profiles | derived.profiles, known, 1.0, plan.rows)[1]
    distinct = {table: max(count, known.distinct.get(table, 0)) for table, count in statistics.distinct.items()}
    return replace(statistics, distinct=distinct, complete=known.complete)


def _longest_request(plan: DataPlan, request: str) -> int:
    """Judged on a sample. `RequestPlan` refuses requests that are far longer than any batch."""
    keys = row_keys(leading_rows(plan.selection, [request]), [request])
    return min(int(np.unique(keys, return_counts=True)[1].max(initial=1)), 4096)


def _held_out_labels(validation: Selection | None, label: str, window_rows: int, most_rows: int) -> list[pa.Array]:
    if validation is None:
        return []
    return [rows[label] for rows, _ in training_columns(DataPlan(validation, window_rows), [label], most_rows)]


def _wanted_profiles(source: Source, config: RunConfig, declared: Declared) -> dict[str, tuple[FeatureConfig, int]]:
    """The columns about which something is still open, with their features and how many IDs to count."""
    features = declared.features
    counted = {}
    measured = []
    unlimited = {feature.table or column for column, feature in features.items() if feature.limit is None}
    for column, feature in features.items():
        options = config.embedding.table(feature.table or column)
        limit = None if feature.table in unlimited else feature.limit
        typed = feature_of(column, feature) if feature.type else None
        grouped = column in declared.groupable and is_list(source.schema.field(column).type)
        if typed is None or column in declared.open or (typed.table and (grouped or needs_counts(options, limit))):
            counted[column] = 2 * (options.size or 0) if options.encoding == "vocabulary" else 0
        elif typed.ordered or typed.sized(source.rows) != feature:
            measured.append(column)
    for sequence in declared.sequences.values():
        measured += [sequence.times] if sequence.times and sequence.newest is None else []
    capacity = min(max(_COUNTED_KEYS // max(len(counted), 1), 20_000), 4_000_000)
    capacities = dict.fromkeys(measured, 0) | {column: max(capacity, asked) for column, asked in counted.items()}
    return {column: (features.get(column, FeatureConfig()), size) for column, size in capacities.items()}


def _window_rows(
    source: Source, config: RunConfig, statistics: Statistics, profile: Profile, rows: int
) -> tuple[int, list[str]]:
    """The shuffle window, and a note if it is too small for these rows."""
    columns = [source.require(column) for column in Encoder(config, statistics).columns(True, True)]
    row_bytes = source.row_bytes(columns)
    window = config.data.window_rows or defaults.window_rows(row_bytes)
    task = next(iter(config.tasks.values()))
    if rows > window and config.data.shuffle and is_clustered(profile.labels[str(task.label)]):
        if config.data.window_rows is None and rows * row_bytes <= _LARGEST_WINDOW_BYTES:
            return rows, []
        if config.data.window_rows is None and is_clustered(profile.labels[str(task.label)], _SORTED_SHARE):
            raise UserError(
                f"The rows of {source.name} are sorted by {task.label}, and are too many to shuffle in memory, so the "
                f"model would learn one label after the other. Shuffle the files, or set data.window_rows={rows}."
            )
        return window, [
            f"The rows seem to be sorted by {task.label}, and a shuffle window holds only {window:,} of them, which "
            "harms training. Shuffle the files, or raise data.window_rows."
        ]
    return window, []
