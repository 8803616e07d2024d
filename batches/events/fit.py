"""Resolves the config of a retrieval run: its defaults, and the features of its items and users."""

import math
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_list
from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.traits import LogTraits
from jagline.batches.features.registry import features_of
from jagline.batches.features.text import Text
from jagline.batches.schema.contract import settled_contract
from jagline.batches.schema.fit import Fitted, fit
from jagline.batches.sources.memory import MemorySource
from jagline.configs import log_defaults
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule
from jagline.configs.data import DataConfig, FeatureConfig
from jagline.configs.embedding import TableConfig
from jagline.configs.events import EventsConfig
from jagline.configs.loading import flatten, load_config
from jagline.configs.run import RunConfig, TrainConfig
from jagline.configs.section import matching
from jagline.configs.tasks import TaskConfig

TASK = "next_item"
AUTO = log_defaults.AUTO
ALWAYS_FITTED = "recent_popularity"  # Every pipeline has this source, for users about whom nothing is known.
# The number of epochs is chosen so that the head trains on about this many events in all.
_TRAINED_EVENTS = 4.5e6
_TRAINED_EVENTS_OF_LONG_HISTORIES = 6e6
_TRAINED_EVENTS_WITHOUT_ORDER = 2e6  # This applies in a pipeline, whose counted sources do better on such a log.
_FEWEST_EPOCHS = 3
_MOST_EPOCHS = 60
_VALIDATIONS = 12  # in a whole run, roughly
_MOST_TARGETS_PER_STEP = 16384
_MOST_STEP_SCORES = 1 << 33
_LARGE_CATALOGUE = 1 << 20


def with_event_defaults(config: RunConfig) -> RunConfig:
    """Applies the defaults for logs that are known before the log is read, to the keys that the user has not set."""
    if "name" in config.model.model_fields_set:
        return _with_defaults(config, log_defaults.EVERY_LOG | log_defaults.BY_HEAD.get(config.model.name, {}))
    # The head becomes sasrec or esasrec once the log is known, and those two have the same defaults.
    return _with_defaults(config, log_defaults.EVERY_LOG | log_defaults.BY_HEAD["sasrec"] | log_defaults.UNNAMED_MODEL)


def with_log_defaults(config: RunConfig, traits: LogTraits, events: int) -> RunConfig:
    """Applies the defaults that depend on what kind of log it is, and replaces `auto` in `events.sources`."""
    has_long_histories = _has_long_histories(traits, events)
    defaults = dict(log_defaults.LONG_HISTORIES if has_long_histories else log_defaults.SHORT_HISTORIES)
    if "name" in config.model.model_fields_set and config.model.name not in log_defaults.ATTENDING_HEADS:
        for key in log_defaults.ATTENTION_KEYS:
            del defaults[key]
    is_pipeline = bool(config.events.sources)
    defaults["events.exclude_seen"] = not traits.repeats
    defaults["events.valid_users"] = log_defaults.VALID_USERS_IN_PIPELINE if is_pipeline else log_defaults.VALID_USERS
    config = _with_defaults(config, defaults)
    if not config.events.sources:
        return config
    names = [ALWAYS_FITTED]
    for name in config.events.sources:
        names += _suitable_sources(config, traits) if name == log_defaults.AUTO else [name]
    return config.replace(events=config.events.replace(sources=list(dict.fromkeys(names))))


def _suitable_sources(config: RunConfig, traits: LogTraits) -> list[str]:
    names = ["item_knn", "ease", "two_hops"]
    if traits.ordered:
        names.append("transitions")
    if config.events.type or not config.events.exclude_seen:
        names.append("own_items")
    return names


def _has_long_histories(traits: LogTraits, events: int) -> bool:
    return (
        traits.ordered
        and traits.basket_size < log_defaults.LARGE_BASKET_EVENTS
        and traits.mean_history / traits.basket_size >= log_defaults.LONG_HISTORY_BASKETS
        and events >= log_defaults.LONG_HISTORY_EVENTS
    )


def _with_defaults(config: RunConfig, defaults: Mapping[str, Any]) -> RunConfig:
    """Sets those of `defaults` that the user has not set. Under `events`, a key that is None counts as unset too."""
    user_values = flatten(config.model_dump(exclude_unset=True))

    def is_unset(key: str) -> bool:
        return key not in user_values or (user_values[key] is None and key.startswith("events."))

    return load_config(config, {key: value for key, value in defaults.items() if is_unset(key)})


def check_event_config(config: RunConfig) -> None:
    """Refuses settings that make no sense for a log."""
    for key in log_defaults.REFUSED_KEYS:
        value = attrgetter(key)(config)
        is_resolved_task = key == "tasks" and list(value) == [TASK]
        if value and not is_resolved_task:
            raise UserError(f"{key} does not apply to retrieval from a log. For a ranker, see `jagline prepare`.")
    if config.events.target and not config.events.type:
        raise UserError("--target is a value of the log's column of event types. Name that column with --type.")
    if config.data.is_stream:
        raise UserError("Retrieval sorts its log, so it cannot train on a stream. Name files with --events.")
    if not (config.events.negatives or config.events.in_batch_negatives):
        raise UserError("Retrieval needs negatives. Raise events.negatives or events.in_batch_negatives.")


def fit_retrieval(
    config: RunConfig,
    catalogue: Catalogue,
    users: pa.Table,
    counts: Mapping[str, Any],
    traits: LogTraits,
    time_rule: ColumnRule | None,
    known: Statistics | None,
) -> Fitted:
    """Fits the features of the items and users, and fills every remaining gap in the config.

    Args:
        config: The config, with the defaults for its log already applied.
        catalogue: The items, with their attributes.
        users: A sample of the users' features.
        counts: How many `events` the log has, how many windows there are to `train` on, and how many `targets` those
            hold.
        traits: What kind of log it is.
        time_rule: How the log's times are read from text, if they are.
        known: In a warm start, the earlier run's statistics.
    """
    item = str(config.events.item)
    table = catalogue.features()
    shared_names = set(map(str.casefold, users.column_names)) & set(map(str.casefold, table.column_names))
    if shared_names:
        raise UserError(f"Both the users and the items have a column {min(shared_names)!r}. Rename it in one.")
    # The users' rows go below the items' rows, so that one profile pass reads both.
    table = pa.concat_tables([table, users], promote_options="default") if users.num_columns else table
    source = MemorySource(table, "the items and users")
    draft = _config_for_features(config, table, len(catalogue))
    fitted = fit(source, draft, known, needs_label=False)
    if fitted.config.sequences:
        raise UserError("Items and users cannot have sequences. Set features.NAME.pooling for each of their lists.")
    contract = settled_contract(source, fitted.config, fitted.statistics)
    if time_rule and config.events.time:
        contract = contract.replace(columns=contract.columns | {str(config.events.time): time_rule})
    window_rows = config.data.window_rows or log_defaults.WINDOW_ROWS
    resolved = config.replace(
        data=config.data.replace(infer=False, contract=contract, window_rows=window_rows),
        events=config.events.replace(user_features=users.column_names),
        tasks={TASK: TaskConfig(label=item, type="retrieval")},
        features=_without_token_tables(fitted.config.features, config),
        embedding=fitted.config.embedding,
        train=_with_training_length(config, counts, traits),
    )
    _check_step_size(resolved, catalogue, counts)
    windows = {"counts": np.array([counts["train"], counts["targets"]])}
    arrays = fitted.statistics.arrays | {"catalogue": catalogue.to_arrays(), "windows": windows}
    for feature in features_of(resolved).values():
        if isinstance(feature, Text) and feature.config.encoder and feature.column in catalogue.table.column_names:
            for name, array in feature.stored_vectors(catalogue.table[feature.column], fitted.statistics).items():
                arrays[name] = arrays.get(name, {}) | {feature.column: array}
    arrays["traits"] = traits.to_arrays()
    return replace(fitted, config=resolved, statistics=replace(fitted.statistics, arrays=arrays))


def _without_token_tables(features: Mapping[str, FeatureConfig], user_config: RunConfig) -> dict[str, FeatureConfig]:
    """Turns off the token tables of a pipeline's text features, unless the user has sized them.

    The pipeline's content source already reads the items' words, and the head would look them all up at every step.
    """
    head_features = dict(features)
    for column, feature in features.items():
        patterns = matching(user_config.features, column)
        is_set = any(user_config.features[pattern].token_rows is not None for pattern in patterns)
        if feature.type == "text" and user_config.events.sources and not is_set:
            head_features[column] = feature.replace(token_rows=0)
    return head_features


def _check_step_size(config: RunConfig, catalogue: Catalogue, counts: Mapping[str, Any]) -> None:
    """Refuses a step that is too large for any device. It scores each of its events against each distinct negative."""
    events = min(config.train.batch_size or 1, counts["train"]) * counts["targets"] / counts["train"]
    negatives = min((config.events.negatives or 0) + (config.events.in_batch_negatives or 0), catalogue.trained)
    if events * negatives > _MOST_STEP_SCORES:
        raise UserError(
            f"A step would score about {events:,.0f} events against {negatives:,} negatives each, which no device "
            "holds. Lower events.negatives, events.in_batch_negatives or train.batch_size."
        )


def _config_for_features(config: RunConfig, table: pa.Table, items: int) -> RunConfig:
    """Returns the config under which the table of items and users is fitted like any labelled rows.

    Every item with an event gets its own table row, and a list column is a set of tags or a vector, never a sequence.
    """
    item = str(config.events.item)
    features = dict(config.features)
    features[item] = FeatureConfig(type="id").overlay(features.get(item, FeatureConfig()))
    for field in table.schema:
        if is_list(field.type) and not matching([*config.features, *config.data.ignore], field.name):
            is_vector = pa.types.is_floating(field.type.value_type)
            features[field.name] = (
                FeatureConfig(type="vector") if is_vector else FeatureConfig(type="id", pooling="mean")
            )
    embedding = config.embedding
    item_table = TableConfig(**log_defaults.ITEM_TABLE)
    if embedding.table(item).encoding is None:
        # The size makes the profile pass count every item of a large catalogue.
        size = 2 * items + 1 if items > _LARGE_CATALOGUE else None
        item_table = item_table.replace(encoding="vocabulary", size=size)
    tables = embedding.tables | {item: item_table.overlay(embedding.tables.get(item, TableConfig()))}
    ignore = [
        pattern for pattern in config.data.ignore if any(matching([pattern], name) for name in table.column_names)
    ]
    data = DataConfig(valid_ratio=0, ignore=ignore, infer=config.data.infer, contract=config.data.contract)
    return config.replace(
        data=data.replace(profile_rows=max(len(table), 1)),
        events=EventsConfig(),
        tasks={},
        features=features,
        embedding=embedding.replace(tables=tables),
    )


def _with_training_length(config: RunConfig, counts: Mapping[str, Any], traits: LogTraits) -> TrainConfig:
    """Returns `config.train` with the batch size, the epochs and the validation interval that suit the log."""
    train = config.train
    targets = counts["targets"]
    windows = counts["train"]
    trained_events = (
        _TRAINED_EVENTS_OF_LONG_HISTORIES if _has_long_histories(traits, counts["events"]) else _TRAINED_EVENTS
    )
    if config.events.sources and not traits.ordered:
        trained_events = _TRAINED_EVENTS_WITHOUT_ORDER
    targets_per_step = min(4 * math.sqrt(targets), _MOST_TARGETS_PER_STEP)
    # The default is the nearest power of two, and at least 8 windows.
    batch_size = train.batch_size or 1 << max(round(math.log2(targets_per_step * windows / targets)), 3)
    epochs = min(max(round(trained_events / targets), _FEWEST_EPOCHS), _MOST_EPOCHS)
    if train.max_steps is not None:
        epochs = math.ceil(train.max_steps / math.ceil(windows / batch_size))
    epochs = train.epochs or epochs
    epochs_per_validation = train.eval_every_epochs or max(epochs // _VALIDATIONS, 1)
    return train.replace(batch_size=batch_size, epochs=epochs, eval_every_epochs=epochs_per_validation, search=False)
