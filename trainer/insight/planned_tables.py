"""Works out a job's embedding tables for `jagline plan`: from its config alone if that suffices, or from its data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.layout import layout_of
from jagline.batches.features.registry import feature_of
from jagline.batches.features.transforms.registry import transform_of
from jagline.batches.schema import defaults
from jagline.batches.schema.columns import implied_type
from jagline.batches.schema.fit import fit
from jagline.batches.schema.tables import needs_counts, resolve_tables
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import TableConfig
from jagline.configs.layout import Layout
from jagline.configs.loading import Overrides
from jagline.configs.run import RunConfig
from jagline.configs.section import matches, matching
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import job_config, open_rows, streams
from jagline.trainer.storage.locations import location
from jagline.trainer.workloads.choice import workload_of

_ASSUMED_ROWS = 10**9


class PlannedTables(NamedTuple):
    config: RunConfig  # resolved
    layout: Layout
    notes: list[str]  # what had to be assumed, or where it came from


class _UndeclaredError(Exception):
    """Names something that only the data could tell."""


def planned_tables(
    given: Any, overrides: Overrides, data: Sequence[str] | None, label: Sequence[str] | None
) -> PlannedTables:
    """Returns the tables that training would make. `given` is a config, a recipe's name or a run."""
    config, vocabulary_rows = _read_job(given, overrides, data, label)
    declared = None
    try:
        declared = _declared(config, vocabulary_rows)
    except _UndeclaredError as gap:
        incomplete = f"The config alone does not give the tables: {gap}. Complete it, or name the data with --data."
    if declared and not data:
        data_could_tell_more = config.data.train and (config.data.infer or declared.notes)
        if not data_could_tell_more:
            return declared
    if not config.data.train:
        raise UserError(incomplete)
    try:
        source = open_rows(scoped(config.data.train, config.data), config)
    except UserError as error:
        if data:
            raise
        if declared is None:
            raise UserError(f"{incomplete} {error}") from None
        return declared._replace(notes=[f"The data was not read. {error}", *declared.notes])
    fitted = fit(source, config, needs_label=False)
    notes = [f"The tables were inferred from {source.name}.", *fitted.notes]
    return PlannedTables(fitted.config, layout_of(fitted.config, fitted.statistics.vocabulary_rows()), notes)


def _read_job(
    given: Any, overrides: Overrides, data: Sequence[str] | None, label: Sequence[str] | None
) -> tuple[RunConfig, dict[str, int]]:
    """Returns the job's config, with the size of each vocabulary if `given` is a run that has fitted them."""
    vocabulary_rows: dict[str, int] = {}
    if isinstance(given, str):
        given = location(given) / "config.yaml" if RunFolder(given).exists else location(given)
        run = RunFolder(given.parent)
        if given.name == "config.yaml" and run.checkpoints() and not data:
            vocabulary_rows = run.latest(tensors=False).statistics.vocabulary_rows()
    config, _ = job_config(given, overrides, label, train=list(data) if data else None)
    workload_of(config).check_can_plan(from_run=bool(vocabulary_rows))
    if streams(config):  # There is nothing to read, and the keys that a stream leaves open are not those of files.
        if config.data.infer:
            raise UserError(
                "A stream's tables depend on its first rows. Plan from a run of it, or name such rows with --data."
            )
        config = config.replace(data=config.data.replace(train=[]))
    return config, vocabulary_rows


def _declared(config: RunConfig, vocabulary_rows: Mapping[str, int]) -> PlannedTables:
    """Returns the tables without reading any data. Raises `_UndeclaredError` if the config leaves too much open."""
    open_keys = {"embedding.dim": config.embedding.dim, "train.batch_size": config.train.batch_size}
    assumed = [key for key, value in open_keys.items() if value is None]
    config, assumed_buckets = _with_declared_features(config, vocabulary_rows)
    if assumed_buckets:
        assumed.append("the numbers' buckets")
    config = defaults.with_training(config, _ASSUMED_ROWS, True)
    config, unfitted_vocabularies = _with_sized_vocabularies(config, vocabulary_rows)
    embedding, _, notes = resolve_tables(config, {}, Statistics(), 1.0, _ASSUMED_ROWS)
    if unfitted_vocabularies:
        notes.append(f"{unfitted_vocabularies} vocabularies are planned at their size. The data may need fewer rows.")
    if assumed:
        notes.append(f"Chosen as for a billion rows of data: {', '.join(assumed)}.")
    if config.data.infer:
        notes.append("Only the features that the config names are planned. With data.infer, training may add more.")
    config = config.replace(embedding=embedding)
    return PlannedTables(config, layout_of(config, {}, workload_of(config).encoder.pools), notes)


def _with_declared_features(config: RunConfig, vocabulary_rows: Mapping[str, int]) -> tuple[RunConfig, bool]:
    """Returns the config with a feature for each column and transform, and whether any buckets had to be assumed."""
    sequences = {}
    for name, sequence in config.sequences.items():
        columns = _named_columns(sequence.columns, config, vocabulary_rows)
        sequences[name] = sequence.replace(columns=[column for column in columns if column != sequence.times])
    in_sequences = [column for sequence in sequences.values() for column in sequence.columns]
    features = {}
    assumed_buckets = False
    for column in dict.fromkeys([*_named_columns(list(config.features), config, vocabulary_rows), *in_sequences]):
        feature = FeatureConfig()
        for pattern in matching(config.features, column):
            feature = feature.overlay(config.features[pattern])
        feature = implied_type(feature)
        if feature.type is None:
            raise _UndeclaredError(f"features.{column}.type is unset")
        features[column] = feature_of(column, feature, column in in_sequences).sized(_ASSUMED_ROWS)
        assumed_buckets |= features[column] != feature
    for name, transform in config.transforms.items():  # For the tables, a transform's result is one more column.
        features[name] = feature_of(name, transform_of(name, transform).reading()).sized(_ASSUMED_ROWS)
    if not features:
        raise _UndeclaredError("it names no features")
    return config.replace(features=features, sequences=sequences, transforms={}), assumed_buckets


def _named_columns(patterns: Sequence[str], config: RunConfig, vocabulary_rows: Mapping[str, int]) -> list[str]:
    """Returns the columns that these names and patterns stand for, without the labels and the ignored ones."""
    columns = []
    for pattern in patterns:
        is_pattern = ("*" in pattern or "?" in pattern) and pattern not in vocabulary_rows
        names = [name for name in config.data.text.columns if matches(pattern, name)] if is_pattern else [pattern]
        if not names:
            raise _UndeclaredError(f"{pattern!r} is a pattern, and the columns are not listed")
        columns += [name for name in names if name not in config.data.label and not matching(config.data.ignore, name)]
    return list(dict.fromkeys(columns))


def _with_sized_vocabularies(config: RunConfig, vocabulary_rows: Mapping[str, int]) -> tuple[RunConfig, int]:
    """Gives a size to each table that training would count IDs for. Also returns how many are only upper bounds."""
    sized = {}
    upper_bounds = 0
    id_columns = layout_of(config, {}).id_columns
    for table in dict.fromkeys(id_columns.values()):
        options = config.embedding.table(table)
        limits = [config.features[column].limit for column in id_columns if id_columns[column] == table]
        if not needs_counts(options, None if None in limits else limits[0]):
            continue
        fitted_rows = vocabulary_rows.get(table) if options.encoding == "vocabulary" else None
        rows = min(filter(None, [fitted_rows, options.size]), default=None)
        if not rows:
            raise _UndeclaredError(f"embedding.tables.{table}.size is unset")
        if fitted_rows is None:
            upper_bounds += 1
        # In memory, a vocabulary of known size is just so many rows.
        sized[table] = config.embedding.tables.get(table, TableConfig()).replace(encoding="identity", size=rows)
    return config.replace(embedding=config.embedding.replace(tables=config.embedding.tables | sized)), upper_bounds
