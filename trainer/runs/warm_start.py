"""The config of a warm start: what it takes from its parent, and what it may change. Imports no torch."""

import logging
from collections.abc import Iterable
from typing import Any

from jagline.batches.features.registry import model_columns
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.loading import config_values, flatten, load_config
from jagline.configs.run import RunConfig
from jagline.configs.section import Patterns, Spellings, matching
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runs.resume import merged, only

log = logging.getLogger("jagline")

# Paths, run lengths, and what belongs to the machine or to one job.
_OWN_KEYS = (
    *(f"data.{key}" for key in ("train", "valid", "test", "stream.*", "split_after", "pinned.*")),
    *(f"train.{key}" for key in ("epochs", "max_steps", "eval_every_epochs", "warm_start", "search", "callbacks")),
    *(f"train.{key}" for key in ("device", "threads", "compile", "trace_steps")),
    "publish.to",
)
_ENTRIES = ("features", "sequences", "transforms", "tasks")
# What the stored rows and weights mean.
_FIXED_KEYS = (
    "features.*",
    *(f"transforms.*.{key}" for key in ("type", "of", "task", "times", "feature.*")),
    "sequences.*.columns",
    *(f"tasks.*.{key}" for key in ("label", "positive", "threshold", "type", "classes", "scale", "offset", "unit")),
    *(f"embedding*.{key}" for key in ("dim", "encoding", "size", "hash_rounds")),
    "model.name",
    *(f"events.{key}" for key in ("item", "target", "user_features", "max_length")),
)
_SHOWN = 20


def warm_config(given: RunConfig, base: Checkpoint) -> RunConfig:
    """The parent's config, under the keys that the user has set."""
    parent = base.config
    own = (*_OWN_KEYS, *["data.valid_ratio"] * parent.data.is_stream)
    inherited = only(config_values(parent), lambda key: not matching(own, key))
    inherited["data"]["contract"] = config_values(parent)["data"]["contract"]
    inherited["data"] |= _split_origin(given, base)
    if parent.data.split == "time" and parent.train.final_pass:  # it follows from the split, which may change
        del inherited["train"]["final_pass"]
    given = _spelt_as(given, parent)
    changes = given.model_dump(exclude_unset=True)
    # What the parent asked of its columns, often by pattern, is already part of what it resolved.
    asked = _spelt_as(load_config(base.job["requested"]), parent)
    for section in _ENTRIES:
        before = getattr(asked, section)
        changes[section] = {
            name: {
                key: value for key, value in entry.model_dump(exclude_defaults=True).items() if value != old.get(key)
            }
            for name, entry in getattr(given, section).items()
            if entry != before.get(name)
            for old in [before[name].model_dump() if name in before and name in getattr(parent, section) else {}]
        }
    for section in ("train", "embedding"):  # a learning rate suits only the optimizer that it was chosen for
        optimizer = inherited[section].get("optimizer", {})
        if changes.get(section, {}).get("optimizer", {}).get("name") not in (None, optimizer.get("name")):
            inherited[section].pop("optimizer", None)
    # To a resolved config, an unset size or dimension is no request to change it.
    unset = {key for key, value in flatten(changes).items() if value is None and matching(_FIXED_KEYS, key)}
    for section in changes.keys() & {"embedding", "events"}:
        changes[section] = only(changes[section], lambda key: key not in unset, f"{section}.")
    config = load_config(merged(inherited, changes))
    # Outputs keep their places, and new tasks follow.
    labels = [*parent.data.label, *given.data.label, *(task.label or name for name, task in config.tasks.items())]
    config = config.replace(data=config.data.replace(label=list(dict.fromkeys(labels))))
    if "ignore" not in given.data.model_fields_set:
        added = config.features.keys() - parent.features.keys()
        kept = [pattern for pattern in config.data.ignore if not any(matching([pattern], name) for name in added)]
        config = config.replace(data=config.data.replace(ignore=kept))
    config = _without_ignored(config, parent)
    for key, (before, after) in _differences(parent, config).items():
        if matching(_FIXED_KEYS, key):
            raise UserError(
                f"train.warm_start: {key} is {after!r}, but {before!r} in {_run_of(base)}. "
                "A warm start cannot change it."
            )
    return config


def _split_origin(given: RunConfig, base: Checkpoint) -> dict[str, Any]:
    """A split that the user named is inherited. One that jagline chose is chosen again, for the new rows."""
    data = base.config.data
    if given.data.split is not None:
        return {"split_inferred": False if given.data.split == "random" else None, "split_by": None}
    if data.split_inferred is not None or data.split != "random":
        return {}
    # Earlier releases chose `random` for all rows, and so does a run that splits nothing off.
    return {"split_inferred": "split" not in base.job["requested"].get("data", {})}


def for_rows(config: RunConfig, base: Checkpoint, source: Source) -> RunConfig:
    """Checks the config against the new rows. A column that the parent had or ignored may be ignored and gone."""
    known = [*base.config.data.ignore, *base.config.features]
    names = Patterns(config.data.ignore)
    present = {pattern for name in [*source.schema.names, *source.skipped] for pattern in names.matching(name)}
    gone = {pattern for name in known for pattern in names.matching(name)} - present
    for column in config.features.keys() & base.config.features.keys():
        if source.find(column) is None and column not in source.skipped:
            raise UserError(
                f"train.warm_start: {source.name} has no column {column!r}, which {_run_of(base)} uses. "
                "To drop that feature, add it to data.ignore."
            )
    return config.replace(data=config.data.replace(ignore=[name for name in config.data.ignore if name not in gone]))


def with_optional_additions(contract: Contract, config: RunConfig, base: Checkpoint) -> Contract:
    """A server's callers learn of a new column later than its model does, so rows may leave that column out."""
    added = model_columns(config).keys() - model_columns(base.config).keys()
    rules = {
        name: rule.replace(absent=rule.absent or "missing") for name, rule in contract.columns.items() if name in added
    }
    return contract.replace(columns=contract.columns | rules)


def describe_changes(config: RunConfig, base: Checkpoint, source: Source | None = None) -> None:
    """Logs how the resolved `config` differs from the parent's, and the new columns of `source` that it leaves out."""
    changes = [*_added_and_dropped(base.config, config), *_changed_keys(base.config, config, ["*"])]
    log.info("Settings are those of %s%s.", _run_of(base), f", except: {_listed(changes, '; ')}" * bool(changes))
    if source is not None:
        data = config.data
        used = [*model_columns(config), *data.contract.columns, *base.job.get("columns", ())]
        known = Patterns([*used, *data.ignore, *data.label])
        if unused := [name for name in source.schema.names if not known.matching(name)]:
            log.warning(
                "The model does not use the %s %s. To add one, set features.NAME={}; for all, data.infer=true.",
                "new column(s)" if "columns" in base.job else "column(s)",
                _listed(map(repr, unused), ", "),
            )


def misfit_weights(config: RunConfig, base: Checkpoint, inputs_too: bool = True) -> UserError:
    """Why the parent's head cannot be carried over, as the keys that changed."""
    changes = _changed_keys(base.config, config, ["model.*", "sequences.*", "tasks.*", "embedding*.dim"])
    if inputs_too and (inputs := _added_and_dropped(base.config, config)):
        changes += [*inputs, f"the head {config.model.name} (model.name) cannot take that in"]
    reasons = _listed(changes, "; ") or f"the code of the head {config.model.name} (model.name) has changed"
    return UserError(
        f"train.warm_start: the weights of {_run_of(base)} do not fit: {reasons}. "
        "Undo that, or train without a warm start."
    )


def _spelt_as(config: RunConfig, parent: RunConfig) -> RunConfig:
    """With the parent's spelling of every column and task that it knows."""
    data = config.data
    columns = Spellings({*parent.features, *parent.data.contract.columns, *parent.data.label})

    def spelt(name: str) -> str:
        return columns.find(name) or name

    named = {key: spelt(value) for key in ("weight", "group", "time") if (value := getattr(data, key))}
    tasks = {
        Spellings(parent.tasks).find(name) or name: task.replace(label=spelt(task.label)) if task.label else task
        for name, task in config.tasks.items()
    }
    return config.replace(
        data=data.replace(label=list(map(spelt, data.label)), **named),
        features={spelt(name): feature for name, feature in config.features.items()},
        tasks=tasks,
    )


def _without_ignored(config: RunConfig, parent: RunConfig) -> RunConfig:
    """`data.ignore` drops a feature, with its table and the transforms that read it."""
    ignored = Patterns(config.data.ignore)
    if not (dropped := {column for column in parent.features if ignored.matching(column)}):
        return config
    while more := {name for name, own in config.transforms.items() if dropped.intersection(own.of)} - dropped:
        dropped |= more
    features = {column: feature for column, feature in config.features.items() if column not in dropped}
    transforms = {name: transform for name, transform in config.transforms.items() if name not in dropped}
    sequences = {
        name: sequence.replace(columns=kept)
        for name, sequence in config.sequences.items()
        if (kept := [column for column in sequence.columns if column not in dropped]) or not sequence.columns
    }
    unread = dropped | {parent.features[column].table for column in dropped & parent.features.keys()}
    unread -= {feature.table or column for column, feature in features.items()}
    tables = {name: table for name, table in config.embedding.tables.items() if name not in unread}
    embedding = config.embedding.replace(tables=tables)
    return config.replace(features=features, transforms=transforms, sequences=sequences, embedding=embedding)


def _differences(parent: RunConfig, config: RunConfig) -> dict[str, tuple[Any, Any]]:
    """By key, within the features, sequences, transforms, tasks and tables that both have."""
    both = config_values(parent), config_values(config)
    for section in _ENTRIES:
        common = getattr(parent, section).keys() & getattr(config, section).keys()
        for values in both:
            values[section] = {name: own for name, own in values.get(section, {}).items() if name in common}
    for values in both:
        for own in values["sequences"].values():
            own["columns"] = [name for name in own["columns"] if name in parent.features and name in config.features]
        tables = values["embedding"].get("tables", {})
        values["embedding"]["tables"] = {
            name: own
            for name, own in tables.items()
            if name in parent.embedding.tables and name in config.embedding.tables
        }
    before, after = map(flatten, both)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _changed_keys(parent: RunConfig, config: RunConfig, patterns: list[str]) -> list[str]:
    return [
        f"{key} was {before!r} and is now {after!r}"
        for key, (before, after) in _differences(parent, config).items()
        if matching(patterns, key) and not matching([*_OWN_KEYS, "data.contract.*", "data.label", "data.split_*"], key)
    ]


def _added_and_dropped(parent: RunConfig, config: RunConfig) -> list[str]:
    changes = []
    for section in _ENTRIES:
        before = getattr(parent, section)
        after = getattr(config, section)
        changes += [f"{section}.{name} is gone" for name in before if name not in after]
        changes += [f"{section}.{name} is new" for name in after if name not in before]
    return changes


def _listed(items: Iterable[str], separator: str) -> str:
    items = list(items)
    return separator.join([*items[:_SHOWN], *[f"and {len(items) - _SHOWN} more"] * (len(items) > _SHOWN)])


def _run_of(checkpoint: Checkpoint) -> str:
    return str(checkpoint.path.parent.parent)
