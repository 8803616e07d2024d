"""Decides whether a job may resume from a checkpoint, and with what config. It imports no torch."""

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

# The keys that may change when a job resumes, as they affect neither which rows a step trains nor what it learns. The
# data's paths are among them, since `check_same_files` compares the files by content.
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
# Free keys that the automatic search may have set.
_SEARCHED_KEYS = ("train.epochs", "train.patience", "train.eval_every_steps")
# Further keys that may be overridden when a trained model scores rows.
_SCORING_KEYS = (
    *("data.text.*", "data.where", "data.joins", "data.group", "train.batch_size", "train.precision", "*.out_of_range"),
    *(f"events.{key}" for key in ("user", "item", "time", "type", "weight", "exclude_seen")),
)
_CHANGES_SHOWN = 5


def resumed_config(given: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    """Returns the checkpoint's config with the free keys taken from `given`.

    Every other key of `given` must be as the user first gave it, or as the run resolved it.
    """
    given_values = config_values(given)
    stored_values = config_values(checkpoint.config)
    requested_now = flatten(config_values(without_credentials(given)))
    stored = flatten(stored_values)
    requested_before = flatten(config_values(load_config(checkpoint.job["requested"])))
    changes = [
        f"{key} was {stored.get(key, requested_before.get(key))!r} and is now {requested_now.get(key)!r}"
        for key in {**requested_now, **requested_before}
        if not matching((*FREE_KEYS, "data.pinned.*"), key)
        and requested_now.get(key) not in (requested_before.get(key), stored.get(key))
    ]
    if changes:
        raise _refusal(checkpoint, "the config has changed", changes)
    # A search may have set these keys, and its values hold until the user asks for others.
    kept = [
        key
        for key in _SEARCHED_KEYS
        if stored.get("train.search") is False and requested_now.get(key) == requested_before.get(key)
    ]
    if requested_now.get("train.max_steps") != requested_before.get("train.max_steps"):
        kept = [key for key in kept if key != "train.epochs"]

    def is_free(key: str) -> bool:
        return bool(matching(FREE_KEYS, key)) and key not in kept

    combined = deep_merge(select_keys(stored_values, lambda key: not is_free(key)), select_keys(given_values, is_free))
    config = load_config(combined)
    plan = RunFolder(checkpoint.path.parent.parent).plan()
    if plan is None:  # a run on a stream has no plan
        return config.replace(train=config.train.replace(epochs=config.train.epochs or checkpoint.config.train.epochs))
    validates = bool(config.data.valid or config.data.valid_ratio)
    return config.replace(train=with_epochs(config.train, plan.rows, validates))


def scoring_config(stored: RunConfig, overrides: Overrides) -> RunConfig:
    """Returns a run's config for scoring on this machine: without its training's device and threads, and with
    `overrides`.
    """
    portable = stored.replace(train=stored.train.replace(device="auto", threads=None, compile=False))
    config = load_config(portable, overrides)
    check_keys_may_change(portable, config, (*FREE_KEYS, *_SCORING_KEYS))
    if config.events.items != stored.events.items:
        raise UserError("events.items cannot change once a model is trained. For other items, train or warm-start.")
    return config


def unscoped(config: RunConfig) -> RunConfig:
    """Returns the config without its `where` conditions and snapshots, which apply to the training data alone."""
    return config.replace(data=config.data.replace(pinned=Pinned(), **dict.fromkeys(WHERE_KEYS.values())))


def check_keys_may_change(trained: RunConfig, config: RunConfig, patterns: Sequence[str]) -> None:
    """Refuses a difference between the two configs in any key that matches none of the `patterns`."""
    before = flatten(config_values(trained))
    after = flatten(config_values(config))
    for key in before.keys() | after.keys():
        if before.get(key) != after.get(key) and not matching(patterns, key):
            raise UserError(f"{key} cannot change once a model is trained.")


def check_same_files(files: Mapping[str, list[Any]], checkpoint: Checkpoint) -> None:
    """Checks that the job reads what the checkpoint's job read.

    Files may move, but their content and order must stay.
    """
    for split, key in (("train", "data.train"), ("valid", "data.valid"), ("items", "events.items")):
        before = {name: content for name, *content in checkpoint.job["inputs"].get(split, ())}
        after = {name: content for name, *content in files.get(split, ())}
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
    more = f"; and {len(changes) - _CHANGES_SHOWN} more" if len(changes) > _CHANGES_SHOWN else ""
    listed = "; ".join(changes[:_CHANGES_SHOWN])
    return UserError(
        f"Cannot resume {run}, because {what}: {listed}{more}. Undo that, or choose another --out "
        f"(with train.warm_start={run} to begin from these weights)."
    )


def select_keys(values: Mapping[str, Any], wanted: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    """Returns the nested config values whose dotted keys are `wanted`. Sections that end up empty are dropped."""
    selected = {}
    for key, value in values.items():
        if isinstance(value, dict):
            if section := select_keys(value, wanted, f"{prefix}{key}."):
                selected[key] = section
        elif wanted(f"{prefix}{key}"):
            selected[key] = value
    return selected


def deep_merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the values of `top` laid over it, section by section."""
    nested = {
        key: deep_merge(base[key], value)
        for key, value in top.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return {**base, **top, **nested}
