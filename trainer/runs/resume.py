"""Whether a job is the one that wrote a checkpoint. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jagline.batches.schema.defaults import with_epochs
from jagline.configs.common.errors import UserError
from jagline.configs.data import WHERE_KEYS, Pinned
from jagline.configs.loading import Overrides, config_values, flatten, load_config
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import without_credentials

# These change neither which rows a step trains nor what it learns from them. Data is known by its content.
FREE_KEYS = (
    *(f"data.{key}" for key in ("train", "valid", "test", "on_error", "prefetch", "cache", "stream.*")),
    *(f"embedding.{key}" for key in ("sharding", "tables.*.sharding", "cpu_update", "all_to_all", "gpu_memory")),
    *(f"train.{key}" for key in ("epochs", "max_steps", "patience", "eval_every_steps", "device", "threads")),
    *(
        f"train.{key}"
        for key in ("compile", "trace_steps", "exact_metric_rows", "tensorboard", "run_ahead", "callbacks")
    ),
    "train.timeout_seconds",
    "train.metrics",
    "events.items",
    "events.memory",
    "checkpoint.*",
    "publish.*",
)
_SEARCHED_KEYS = ("train.epochs", "train.patience", "train.eval_every_steps")
_SCORING_KEYS = (
    *("data.text.*", "data.where", "data.joins", "data.group", "train.batch_size", "train.precision", "*.out_of_range"),
    *(f"events.{key}" for key in ("user", "item", "time", "type", "weight", "exclude_seen")),
)


def resumed_config(given: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    """The checkpoint's config with the free keys of `given`, which must otherwise be as first given, or as resolved."""
    values = config_values(given)
    resolved = config_values(checkpoint.config)
    now = flatten(config_values(without_credentials(given)))
    settled = flatten(resolved)
    asked = flatten(config_values(load_config(checkpoint.job["requested"])))
    changes = [
        f"{key} was {settled.get(key, asked.get(key))!r} and is now {now.get(key)!r}"
        for key in {**now, **asked}
        if not matching((*FREE_KEYS, "data.pinned.*"), key) and now.get(key) not in (asked.get(key), settled.get(key))
    ]
    if changes:
        raise _refusal(checkpoint, "the config has changed", changes)
    # A search may have set these, and they hold until the user asks for something else.
    kept = [key for key in _SEARCHED_KEYS if settled.get("train.search") is False and now.get(key) == asked.get(key)]
    if now.get("train.max_steps") != asked.get("train.max_steps"):
        kept = [key for key in kept if key != "train.epochs"]

    def is_free(key: str) -> bool:
        return bool(matching(FREE_KEYS, key)) and key not in kept

    combined = merged(only(resolved, lambda key: not is_free(key)), only(values, is_free))
    config = load_config(combined)
    plan = RunFolder(checkpoint.path.parent.parent).plan()
    if plan is None:  # a stream
        return config.replace(train=config.train.replace(epochs=config.train.epochs or checkpoint.config.train.epochs))
    validates = bool(config.data.valid or config.data.valid_ratio)
    return config.replace(train=with_epochs(config.train, plan.rows, validates))


def scoring_config(stored: RunConfig, overrides: Overrides) -> RunConfig:
    """The run's config for this machine: without the device and threads of its training, under `overrides`."""
    portable = stored.replace(train=stored.train.replace(device="auto", threads=None, compile=False))
    config = load_config(portable, overrides)
    check_keys_may_change(portable, config, (*FREE_KEYS, *_SCORING_KEYS))
    if config.events.items != stored.events.items:
        raise UserError("events.items cannot change once a model is trained. For other items, train or warm-start.")
    return config


def unscoped(config: RunConfig) -> RunConfig:
    """Without the conditions and snapshots of its training, which say nothing of the rows that a model is given."""
    return config.replace(data=config.data.replace(pinned=Pinned(), **dict.fromkeys(WHERE_KEYS.values())))


def check_keys_may_change(trained: RunConfig, config: RunConfig, patterns: Sequence[str]) -> None:
    before = flatten(config_values(trained))
    after = flatten(config_values(config))
    for key in before.keys() | after.keys():
        if before.get(key) != after.get(key) and not matching(patterns, key):
            raise UserError(f"{key} cannot change once a model is trained.")


def check_same_files(files: Mapping[str, list[Any]], checkpoint: Checkpoint) -> None:
    """Files may move, but their content and their order must stay."""
    for split, key in (("train", "data.train"), ("valid", "data.valid"), ("items", "events.items")):
        before, after = (
            {name: content for name, *content in found.get(split, ())} for found in (checkpoint.job["inputs"], files)
        )
        if list(before.values()) != list(after.values()):
            changes = [f"{name} has other content" for name in before if name in after and after[name] != before[name]]
            changes += [
                f"{name} is gone" for name in before if name not in after and before[name] not in after.values()
            ]
            changes += [f"{name} is new" for name in after if name not in before and after[name] not in before.values()]
            raise _refusal(
                checkpoint,
                f"the files of {key} have changed",
                changes or ["they come in another order or number"],
            )


def _refusal(checkpoint: Checkpoint, what: str, changes: list[str]) -> UserError:
    run = checkpoint.path.parent.parent
    more = f"; and {len(changes) - 5} more" * (len(changes) > 5)
    return UserError(
        f"Cannot resume {run}, because {what}: {'; '.join(changes[:5])}{more}. Undo that, or choose another --out "
        f"(with train.warm_start={run} to begin from these weights)."
    )


def only(values: Mapping[str, Any], wanted: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    kept = {
        key: only(value, wanted, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
    }
    return {
        key: value
        for key, value in kept.items()
        if (value != {} if isinstance(value, dict) else wanted(f"{prefix}{key}"))
    }


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    nested = {
        key: merged(base[key], value)
        for key, value in top.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return {**base, **top, **nested}
