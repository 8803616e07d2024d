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
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import TableConfig
from jagline.configs.loading import flatten, load_config
from jagline.configs.run import RunConfig, TrainConfig
from jagline.configs.section import matching
from jagline.configs.tasks import TaskConfig

TASK = "next_item"
AUTO = "auto"  # in `events.sources`
ALWAYS_FITTED = "recent_popularity"  # the source that every pipeline has, for users of whom nothing is known
_DEFAULTS = {
    "events.negatives": 512,
    "events.in_batch_negatives": 128,
    "events.same_time": "basket",
    "embedding.dim": 64,
    "embedding.init_range": [-0.03, 0.03],
    "model.temperature": 0.07,
    "train.decay": "cosine",
    "train.decay_to": 0.05,
    "train.patience": 4,
}
_PIPELINE = {"events.sources": [AUTO]}
_SHORT_HISTORIES = {
    "model.name": "sasrec",
    "events.max_length": 50,
    "model.blocks": 1,
    "model.dropout": 0.4,
    "train.optimizer.lr": 0.003,
}
_LONG_HISTORIES = {
    "model.name": "esasrec",
    "events.max_length": 100,
    "model.blocks": 2,
    "model.dropout": 0.1,
    "train.optimizer.lr": 0.005,
}
_LONG_HISTORY = 40  # baskets, on average
_LARGE_BASKETS = 4  # events. A window holds few of those, and their inner order means nothing
_DENSE_LOG = 100_000  # events, below which the larger head would learn them by heart
ATTENDING_HEADS = ("sasrec", "esasrec", "hstu")
_ATTENTION = {"model.attention_heads": 2}
_BY_HEAD: dict[str, dict[str, Any]] = {
    "sasrec": _ATTENTION | {"model.expansion": 2, "events.user_features": []},
    "esasrec": _ATTENTION | {"model.expansion": 2, "events.user_features": []},
    "hstu": _ATTENTION | {"events.user_features": []},
    "two_tower": {"model.hidden": [128]},
}
_RANKING_KEYS = (
    *("tasks", "sequences", "transforms"),
    *(f"data.{key}" for key in ("label", "weight", "joins", "group", "time")),
    *(f"train.{key}" for key in ("search", "calibrate", "compile")),
)
_TRAINED_EVENTS = 4.5e6
_TRAINED_EVENTS_OF_LONG_HISTORIES = 6e6
_TRAINED_EVENTS_WITHOUT_ORDER = 2e6  # in a pipeline, whose counted sources do better there
_MOST_EPOCHS = 60
_VALIDATIONS = 12
_WINDOW_ROWS = 1 << 18
_MOST_STEP_SCORES = 1 << 33


def with_event_defaults(config: RunConfig) -> RunConfig:
    """Retrieval's own defaults, for the keys that the user has not set and that do not depend on the log."""
    named = "name" in config.model.model_fields_set
    head = config.model.name if named else "sasrec"  # or esasrec, once the log is known, which has the same defaults
    return _with_unset(config, _DEFAULTS | _BY_HEAD.get(head, {}) | ({} if named else _PIPELINE))


def with_log_defaults(config: RunConfig, traits: LogTraits, events: int) -> RunConfig:
    """The defaults that follow from what kind of log it is."""
    defaults: dict[str, Any] = dict(_LONG_HISTORIES if _is_long(traits, events) else _SHORT_HISTORIES)
    if "name" in config.model.model_fields_set and config.model.name not in ATTENDING_HEADS:
        del defaults["model.blocks"]
    defaults["events.exclude_seen"] = not traits.repeats
    defaults["events.valid_users"] = 10_000 if config.events.sources else 50_000
    config = _with_unset(config, defaults)
    if not (given := config.events.sources):
        return config
    names = [name for entry in given for name in (_suitable_sources(config, traits) if entry == AUTO else [entry])]
    return config.replace(events=config.events.replace(sources=list(dict.fromkeys([ALWAYS_FITTED, *names]))))


def _suitable_sources(config: RunConfig, traits: LogTraits) -> list[str]:
    names = ["item_knn", "ease", "two_hops"]
    if traits.ordered:
        names.append("transitions")
    if config.events.type or not config.events.exclude_seen:
        names.append("own_items")
    return names


def _is_long(traits: LogTraits, events: int) -> bool:
    is_a_sequence = traits.ordered and traits.basket_size < _LARGE_BASKETS
    return is_a_sequence and traits.mean_history / traits.basket_size >= _LONG_HISTORY and events >= _DENSE_LOG


def _with_unset(config: RunConfig, defaults: Mapping[str, Any]) -> RunConfig:
    given = flatten(config.model_dump(exclude_unset=True))
    unset = {key for key in defaults if key not in given or (given[key] is None and key.startswith("events."))}
    return load_config(config, {key: value for key, value in defaults.items() if key in unset})


def check_event_config(config: RunConfig) -> None:
    for key in _RANKING_KEYS:
        if (value := attrgetter(key)(config)) and not (key == "tasks" and list(value) == [TASK]):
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
    """`users` is a sample of their features, and `counts` has the training rows and their targets."""
    item = str(config.events.item)
    table = catalogue.features()
    if both := {name.casefold() for name in users.column_names} & {name.casefold() for name in table.column_names}:
        raise UserError(f"Both the users and the items have a column {min(both)!r}. Rename it in one.")
    # One profile pass reads both: the items' rows, and then the users'.
    table = pa.concat_tables([table, users], promote_options="default") if users.num_columns else table
    source = MemorySource(table, "the items and users")
    draft = _draft(config, table, len(catalogue))
    fitted = fit(source, draft, known, needs_label=False)
    if fitted.config.sequences:
        raise UserError("Items and users cannot have sequences. Set features.NAME.pooling for each of their lists.")
    contract = settled_contract(source, fitted.config, fitted.statistics)
    if time_rule and config.events.time:
        contract = contract.replace(columns=contract.columns | {str(config.events.time): time_rule})
    resolved = config.replace(
        data=config.data.replace(infer=False, contract=contract, window_rows=config.data.window_rows or _WINDOW_ROWS),
        events=config.events.replace(user_features=users.column_names),
        tasks={TASK: TaskConfig(label=item, type="retrieval")},
        features=_for_the_head(fitted.config.features, config),
        embedding=fitted.config.embedding,
        train=_with_lengths(config, counts, traits),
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


def _for_the_head(features: Mapping[str, FeatureConfig], given: RunConfig) -> dict[str, FeatureConfig]:
    """In a pipeline the content source reads the items' words. The head would look all of them up at every step."""
    found = dict(features)
    for column, feature in features.items():
        is_set = any(given.features[pattern].token_rows is not None for pattern in matching(given.features, column))
        if feature.type == "text" and given.events.sources and not is_set:
            found[column] = feature.replace(token_rows=0)
    return found


def _check_step_size(config: RunConfig, catalogue: Catalogue, counts: Mapping[str, Any]) -> None:
    """A step scores each of its events against each distinct negative."""
    events = min(config.train.batch_size or 1, counts["train"]) * counts["targets"] / counts["train"]
    negatives = min((config.events.negatives or 0) + (config.events.in_batch_negatives or 0), catalogue.trained)
    if events * negatives > _MOST_STEP_SCORES:
        raise UserError(
            f"A step would score about {events:,.0f} events against {negatives:,} negatives each, which no device "
            "holds. Lower events.negatives, events.in_batch_negatives or train.batch_size."
        )


def _draft(config: RunConfig, table: pa.Table, items: int) -> RunConfig:
    """Every item with an event gets a row, and a list is a set of tags or a vector."""
    item = str(config.events.item)
    features = dict(config.features)
    features[item] = FeatureConfig(type="id").overlay(features.get(item, FeatureConfig()))
    for field in table.schema:
        if is_list(field.type) and not matching([*config.features, *config.data.ignore], field.name):
            vector = pa.types.is_floating(field.type.value_type)
            features[field.name] = FeatureConfig(type="vector") if vector else FeatureConfig(type="id", pooling="mean")
    embedding = config.embedding
    own = TableConfig(min_count=1, unseen_rate=0.0)
    if embedding.table(item).encoding is None:
        own = own.replace(encoding="vocabulary", size=2 * items + 1 if items > 1 << 20 else None)
    tables = embedding.tables | {item: own.overlay(embedding.tables.get(item, TableConfig()))}
    ignore = [
        pattern for pattern in config.data.ignore if any(matching([pattern], name) for name in table.column_names)
    ]
    data = type(config.data)(valid_ratio=0, ignore=ignore, infer=config.data.infer, contract=config.data.contract)
    return config.replace(
        data=data.replace(profile_rows=max(len(table), 1)),
        events=type(config.events)(),
        tasks={},
        features=features,
        embedding=embedding.replace(tables=tables),
    )


def _with_lengths(config: RunConfig, counts: Mapping[str, Any], traits: LogTraits) -> TrainConfig:
    train = config.train
    targets = counts["targets"]
    rows = counts["train"]
    trained_events = _TRAINED_EVENTS_OF_LONG_HISTORIES if _is_long(traits, counts["events"]) else _TRAINED_EVENTS
    if config.events.sources and not traits.ordered:
        trained_events = _TRAINED_EVENTS_WITHOUT_ORDER
    per_step = min(4 * math.sqrt(targets), 16384)
    batch_size = train.batch_size or 1 << max(round(math.log2(per_step * rows / targets)), 3)
    epochs = min(max(round(trained_events / targets), 3), _MOST_EPOCHS)
    if train.max_steps is not None:
        epochs = math.ceil(train.max_steps / math.ceil(rows / batch_size))
    epochs = train.epochs or epochs
    every = train.eval_every_epochs or max(epochs // _VALIDATIONS, 1)
    return train.replace(batch_size=batch_size, epochs=epochs, eval_every_epochs=every, search=False)
