"""The search space: the config keys that a search may vary, each with its choices or its range."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, flatten, load_config
from jagline.configs.log_defaults import ATTENDING_HEADS
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.configs.yaml_text import parse_yaml, read_text

# A space maps each dotted key to a list of choices, or to {low, high, log}.
Space = dict[str, Any]
SpaceLike = Mapping[str, Any] | str | os.PathLike[str] | None

# If these varied, the trials would not be measured alike.
_FIXED_KEYS = (
    *(f"data.{key}" for key in ("train", "valid", "test", "label", "valid_ratio", "split", "weight", "group")),
    *(f"tasks.*.{key}" for key in ("label", "type", "positive", "negative", "threshold", "weight")),
    *(f"events.{key}" for key in ("user", "item", "time", "type", "target", "weight", "exclude_seen", "valid_users")),
    "train.monitor",
    "publish.*",
)
# These leave the features, vocabularies and scaling as they are.
_KEYS_AFTER_PROFILE = (
    "model.*",
    "train.*",
    *(f"embedding.{key}" for key in ("optimizer.*", "l2", "dim", "init_range")),
)


def load_space(space: SpaceLike, config: RunConfig) -> Space | None:
    """Reads a space, and checks every choice and both ends of every range against `config`."""
    if space is None:
        return None
    values = space if isinstance(space, Mapping) else parse_yaml(read_text(Path(space)), str(space))
    by_key = _by_key(values) if isinstance(values, Mapping) else {}
    if not by_key:
        raise UserError("A search space maps config keys to choices or ranges, as in `model.dropout: [0, 0.2]`.")
    return {key: _checked_options(key, options, config) for key, options in by_key.items()}


def _checked_options(key: str, options: Any, config: RunConfig) -> Any:
    """Returns a key's choices or range once checked. The range of a float key gets float ends."""
    if matching(_FIXED_KEYS, key):
        raise UserError(f"The search cannot vary {key}: all trials must be measured alike.")
    if not _is_choices_or_range(options):
        raise UserError(
            f"The search space of {key} must be a list of choices, or a range such as "
            f"{{low: 0.001, high: 0.1, log: true}}, not {options!r:.80}."
        )
    if isinstance(options, list):
        for choice in options:
            load_config(config, {key: choice})
        return options
    lowest = load_config(config, {key: options["low"]})
    load_config(config, {key: options["high"]})
    if isinstance(_value_of(lowest, key), float):
        return options | {"low": float(options["low"]), "high": float(options["high"])}
    return options


def _is_choices_or_range(options: Any) -> bool:
    is_choices = isinstance(options, list) and options
    is_range = isinstance(options, dict) and options.keys() <= {"low", "high", "log"}
    if not (is_choices or is_range):
        return False
    try:
        _distribution(options)
    except (ValueError, TypeError, KeyError):
        return False
    return True


def default_space(default: RunConfig, given: RunConfig) -> Space:
    """Returns a space around the resolved config `default`, without the keys that the user has set in `given`."""

    def around(value: float, factor: float) -> dict[str, Any] | None:
        return {"low": value / factor, "high": value * factor, "log": True} if value else None

    train = default.train
    tables = default.embedding.table("")
    attends = default.model.name in ATTENDING_HEADS  # Such a head has no hidden layers.
    batch_size = train.batch_size or 1
    widths = [] if attends else default.model.hidden
    weight_decay = {"low": 1e-4, "high": 1.0, "log": True} if train.optimizer.name == "adamw" else None
    space = {
        "train.optimizer.lr": around(train.optimizer.lr, 5),
        "train.optimizer.weight_decay": weight_decay,
        "train.batch_size": sorted({max(batch_size // 2, 1), batch_size, 2 * batch_size}),
        "embedding.optimizer.lr": around(tables.optimizer.lr or 0, 5),
        "embedding.l2": around(tables.l2, 10),
        "embedding.dim": sorted({max(tables.dim // 2, 1), tables.dim, 2 * tables.dim}),
        "model.hidden": [widths, [2 * width for width in widths], [widths[0], *widths]] if widths else None,
        "model.dropout": {"low": 0.0, "high": 0.5},
        "model.temperature": around(default.model.temperature or 0, 2),
    }
    user_keys = flatten(given.model_dump(exclude_unset=True))
    space = {key: options for key, options in space.items() if options and key not in user_keys}
    if not space:
        raise UserError("The config sets every key that the search would vary. Name others with --space.")
    return space


def needs_profile(space: Space) -> bool:
    """Returns whether the space varies a key that may change the features, so that each trial must be fitted anew."""
    return not all(matching(_KEYS_AFTER_PROFILE, key) for key in space)


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {key: _distribution(options) for key, options in space.items()}


def settings_of(space: Space, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Optuna's parameters as config values."""
    return {key: json.loads(value) if isinstance(space[key], list) else value for key, value in parameters.items()}


def parameters_of(space: Space, config: RunConfig) -> dict[str, Any]:
    """Returns those of the config's values that lie in the space, as Optuna's parameters."""
    parameters = {}
    for key, options in space.items():
        value = _value_of(config, key)
        if isinstance(options, list) and value in options:
            parameters[key] = json.dumps(options[options.index(value)])
        elif isinstance(options, dict) and value is not None and options["low"] <= value <= options["high"]:
            parameters[key] = value
    return parameters


def _value_of(config: RunConfig, key: str) -> Any:
    values = flatten(config_values(config))
    return values.get(key, flatten(config.embedding.table("").model_dump(), "embedding.").get(key))


def _distribution(options: Any) -> BaseDistribution:
    if isinstance(options, list):
        return CategoricalDistribution([json.dumps(choice) for choice in options])  # A choice may be a list.
    kind: Any = IntDistribution if type(options["low"]) is type(options["high"]) is int else FloatDistribution
    distribution: BaseDistribution = kind(options["low"], options["high"], log=bool(options.get("log")))
    return distribution


def _by_key(values: Mapping[str, Any], prefix: str = "") -> Space:
    """Flattens sections, which may be nested as in a config, into dotted keys."""
    space: Space = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not {"low", "high"} & value.keys():
            space |= _by_key(value, f"{prefix}{key}.")
        else:
            space[f"{prefix}{key}"] = json.loads(json.dumps(value))
    return space
