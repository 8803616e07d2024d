"""The config of a warm start: what it inherits from its parent run, and what it may change. It imports no torch."""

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
from jagline.trainer.runs.resume import deep_merge, select_keys

log = logging.getLogger("jagline")

# These keys belong to one job or one machine, as paths and the length of training do.
_UNINHERITED_KEYS = (
    *(f"data.{key}" for key in ("train", "valid", "test", "stream.*", "split_after", "pinned.*")),
    *(f"train.{key}" for key in ("epochs", "max_steps", "eval_every_epochs", "warm_start", "search", "callbacks")),
    *(f"train.{key}" for key in ("device", "threads", "compile", "trace_steps")),
    "publish.to",
)
# The sections that map a name of the user's choice to its settings.
_NAMED_SECTIONS = ("features", "sequences", "transforms", "tasks")
# These keys decide what the stored embedding rows and weights mean, so a warm start cannot change them.
_FIXED_KEYS = (
    "features.*",
    *(f"transforms.*.{key}" for key in ("type", "of", "task", "times", "feature.*")),
    "sequences.*.columns",
    *(f"tasks.*.{key}" for key in ("label", "positive", "threshold", "type", "classes", "scale", "offset", "unit")),
    *(f"embedding*.{key}" for key in ("dim", "encoding", "size", "hash_rounds")),
    "model.name",
    *(f"events.{key}" for key in ("item", "target", "user_features", "max_length")),
)
_ITEMS_SHOWN = 20


def warm_config(given: RunConfig, base: Checkpoint) -> RunConfig:
    """Returns the config of the parent `base`, overridden by the keys that the user has set in `given`."""
    parent = base.config
    inherited = _inherited_values(given, base)
    given = _in_parents_spelling(given, parent)
    changes = _requested_changes(given, base)
    for section in ("train", "embedding"):  # a learning rate suits only the optimizer that it was chosen for
        optimizer = inherited[section].get("optimizer", {})
        if changes.get(section, {}).get("optimizer", {}).get("name") not in (None, optimizer.get("name")):
            inherited[section].pop("optimizer", None)
    config = load_config(deep_merge(inherited, changes))
    # The parent's labels come first, so that its outputs keep their positions.
    labels = [*parent.data.label, *given.data.label, *(task.label or name for name, task in config.tasks.items())]
    config = config.replace(data=config.data.replace(label=list(dict.fromkeys(labels))))
    if "ignore" not in given.data.model_fields_set:
        # A feature that the user adds must not be dropped again by a pattern that the parent ignored.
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


def _inherited_values(given: RunConfig, base: Checkpoint) -> dict[str, Any]:
    """Returns the part of the parent's config that a warm start begins from."""
    parent = base.config
    uninherited = list(_UNINHERITED_KEYS)
    if parent.data.is_stream:
        uninherited.append("data.valid_ratio")
    inherited = select_keys(config_values(parent), lambda key: not matching(uninherited, key))
    inherited["data"]["contract"] = config_values(parent)["data"]["contract"]
    inherited["data"] |= _inherited_split(given, base)
    if parent.data.split == "time" and parent.train.final_pass:  # it follows from the split, which may change
        del inherited["train"]["final_pass"]
    return inherited


def _requested_changes(given: RunConfig, base: Checkpoint) -> dict[str, Any]:
    """Returns the config values that the user has set, without those that repeat what the parent was asked for."""
    changes = given.model_dump(exclude_unset=True)
    # What the user asked for the parent's columns, often by pattern, is already part of its resolved config.
    parents_request = _in_parents_spelling(load_config(base.job["requested"]), base.config)
    for section in _NAMED_SECTIONS:
        earlier_entries = getattr(parents_request, section)
        changes[section] = {}
        for name, entry in getattr(given, section).items():
            if entry == earlier_entries.get(name):
                continue
            parent_has_it = name in earlier_entries and name in getattr(base.config, section)
            earlier = earlier_entries[name].model_dump() if parent_has_it else {}
            settings = entry.model_dump(exclude_defaults=True)
            changes[section][name] = {key: value for key, value in settings.items() if value != earlier.get(key)}
    # A size or dimension that is left unset does not ask to change the one that the parent resolved.
    unset = {key for key, value in flatten(changes).items() if value is None and matching(_FIXED_KEYS, key)}
    for section in changes.keys() & {"embedding", "events"}:
        changes[section] = select_keys(changes[section], lambda key: key not in unset, f"{section}.")
    return changes


def _inherited_split(given: RunConfig, base: Checkpoint) -> dict[str, Any]:
    """Returns the `data` keys that say whether to choose the split again.

    A split that the user named is inherited. One that jagline chose is chosen again, for the new rows.
    """
    data = base.config.data
    if given.data.split is not None:
        return {"split_inferred": False if given.data.split == "random" else None, "split_by": None}
    if data.split_inferred is not None or data.split != "random":
        return {}
    # Earlier releases chose `random` for all rows, and so does a run that splits nothing off.
    return {"split_inferred": "split" not in base.job["requested"].get("data", {})}


def for_rows(config: RunConfig, base: Checkpoint, source: Source) -> RunConfig:
    """Checks that the new rows have every feature's column, and returns the config for them.

    A pattern of `data.ignore` is dropped if it matches only columns that the parent knew and that are now gone.
    """
    known = [*base.config.data.ignore, *base.config.features]
    ignored = Patterns(config.data.ignore)
    present = {pattern for name in [*source.schema.names, *source.skipped] for pattern in ignored.matching(name)}
    gone = {pattern for name in known for pattern in ignored.matching(name)} - present
    for column in config.features.keys() & base.config.features.keys():
        if source.find(column) is None and column not in source.skipped:
            raise UserError(
                f"train.warm_start: {source.name} has no column {column!r}, which {_run_of(base)} uses. "
                "To drop that feature, add it to data.ignore."
            )
    return config.replace(data=config.data.replace(ignore=[name for name in config.data.ignore if name not in gone]))


def with_optional_additions(contract: Contract, config: RunConfig, base: Checkpoint) -> Contract:
    """Returns the contract with the columns that the warm start adds marked as optional.

    A server gets the new model before its callers learn of a new column, so their rows must be allowed to lack it.
    """
    added = model_columns(config).keys() - model_columns(base.config).keys()
    rules = {
        name: rule.replace(absent=rule.absent or "missing") for name, rule in contract.columns.items() if name in added
    }
    return contract.replace(columns=contract.columns | rules)


def describe_changes(config: RunConfig, base: Checkpoint, source: Source | None = None) -> None:
    """Logs how the resolved `config` differs from the parent's, and the new columns of `source` that it leaves out."""
    changes = [*_added_and_dropped(base.config, config), *_changed_keys(base.config, config, ["*"])]
    exceptions = f", except: {_listed(changes, '; ')}" if changes else ""
    log.info("Settings are those of %s%s.", _run_of(base), exceptions)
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
    """Returns the error for a head whose parent's weights do not fit it, which lists the keys that changed."""
    changes = _changed_keys(base.config, config, ["model.*", "sequences.*", "tasks.*", "embedding*.dim"])
    if inputs_too and (inputs := _added_and_dropped(base.config, config)):
        changes += [*inputs, f"the head {config.model.name} (model.name) cannot take that in"]
    reasons = _listed(changes, "; ") or f"the code of the head {config.model.name} (model.name) has changed"
    return UserError(
        f"train.warm_start: the weights of {_run_of(base)} do not fit: {reasons}. "
        "Undo that, or train without a warm start."
    )


def _in_parents_spelling(config: RunConfig, parent: RunConfig) -> RunConfig:
    """Returns the config with every column and task that the parent knows spelt as the parent spells it."""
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
    """Drops the parent's features that `data.ignore` names, with their tables and the transforms that read them."""
    ignored = Patterns(config.data.ignore)
    if not (dropped := {column for column in parent.features if ignored.matching(column)}):
        return config
    while (
        dependents := {name for name, transform in config.transforms.items() if dropped.intersection(transform.of)}
        - dropped
    ):
        dropped |= dependents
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
    """Returns the old and new value of each key that differs.

    Features, sequences, transforms, tasks and tables that only one of the configs has are left out.
    """
    common_features = parent.features.keys() & config.features.keys()
    common_tables = parent.embedding.tables.keys() & config.embedding.tables.keys()

    def common_values(run_config: RunConfig) -> dict[str, Any]:
        values = config_values(run_config)
        for section in _NAMED_SECTIONS:
            common = getattr(parent, section).keys() & getattr(config, section).keys()
            values[section] = {name: entry for name, entry in values.get(section, {}).items() if name in common}
        for sequence in values["sequences"].values():
            sequence["columns"] = [name for name in sequence["columns"] if name in common_features]
        tables = values["embedding"].get("tables", {})
        values["embedding"]["tables"] = {name: table for name, table in tables.items() if name in common_tables}
        return flatten(values)

    before = common_values(parent)
    after = common_values(config)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _changed_keys(parent: RunConfig, config: RunConfig, patterns: list[str]) -> list[str]:
    return [
        f"{key} was {before!r} and is now {after!r}"
        for key, (before, after) in _differences(parent, config).items()
        if matching(patterns, key)
        and not matching([*_UNINHERITED_KEYS, "data.contract.*", "data.label", "data.split_*"], key)
    ]


def _added_and_dropped(parent: RunConfig, config: RunConfig) -> list[str]:
    changes = []
    for section in _NAMED_SECTIONS:
        before = getattr(parent, section)
        after = getattr(config, section)
        changes += [f"{section}.{name} is gone" for name in before if name not in after]
        changes += [f"{section}.{name} is new" for name in after if name not in before]
    return changes


def _listed(items: Iterable[str], separator: str) -> str:
    items = list(items)
    if len(items) > _ITEMS_SHOWN:
        items = [*items[:_ITEMS_SHOWN], f"and {len(items) - _ITEMS_SHOWN} more"]
    return separator.join(items)


def _run_of(checkpoint: Checkpoint) -> str:
    return str(checkpoint.path.parent.parent)
