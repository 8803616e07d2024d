"""A `RunConfig` from defaults, then YAML, then dotted overrides; and back to YAML."""

import copy
import os
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.run import RunConfig
from jagline.configs.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES, dump_yaml, parse_yaml, read_text

RECIPES = Path(__file__).parent / "recipes"

ConfigLike = RunConfig | Mapping[str, Any] | str | os.PathLike[str] | None
Overrides = Sequence[str] | Mapping[str, Any]


def load_config(config: ConfigLike = None, overrides: Overrides = ()) -> RunConfig:
    """`config` is a YAML file, a recipe's name, a mapping or a config. Overrides are `a.b=value` texts or a mapping."""
    origin = "The config"
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        recipe = RECIPES / f"{path.stem}.yaml"
        if not path.exists() and str(config) in (path.stem, recipe.name) and recipe.exists():
            path = recipe
        origin = str(path)
        values = parse_yaml(read_text(path), origin)
        if values is None:
            raise UserError(f"{path} is empty. Leave the config out to have one inferred.")
        if not isinstance(values, dict):
            raise UserError(f"{path} is not a config, which has sections such as `data:`. Pass data with --data.")
    elif isinstance(config, RunConfig):
        # The search must still know which keys the user has set. A resolved config has other defaults.
        values = config.model_dump(exclude_unset=type(config) is RunConfig)
    else:
        values = dict(config or {})
        _check_size(values, origin)
        values = copy.deepcopy(values)
    values = _without_empty_sections(values)
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        _assign(values, key, value)
    if overrides:
        _check_size(values, origin)
    try:
        return RunConfig.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{origin}: {_explain(error.errors(include_url=False)[0])}") from None


def config_values(config: RunConfig) -> dict[str, Any]:
    """Every setting as plain values, less those that are unset and default to unset."""

    def plain(value: Any) -> Any:
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            items = {key: plain(item) for key, item in value if item is not None or fields[key].default is not None}
            return {key: item for key, item in items.items() if item != {}}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else value

    return dict(plain(config))


def dump_config(config: RunConfig) -> str:
    return dump_yaml(config_values(config))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _check_size(values: dict[str, Any], origin: str) -> None:
    """Holds settings that came from no file to a file's limits, as the run will store them in one."""
    level: list[Any] = [values]
    count = characters = 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, Mapping):
                inner += [*value.keys(), *value.values()]
            elif isinstance(value, list | tuple):
                inner += value
            if count + len(inner) > MAX_VALUES or characters > MAX_BYTES:
                raise UserError(f"{origin} has over {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB of text.")
        if not inner:
            return
        level = inner
        count += len(inner)
    raise UserError(f"{origin} nests deeper than {MAX_DEPTH} levels.")


def _without_empty_sections(values: dict[str, Any]) -> dict[str, Any]:
    """`train:` or `features: {age: }` with nothing after the colon means the defaults."""
    cleaned = {key: value for key, value in values.items() if value is not None or key not in RunConfig.model_fields}
    for section in ("features", "tasks"):
        if isinstance(entries := cleaned.get(section), dict):
            cleaned[section] = {name: {} if entry is None else entry for name, entry in entries.items()}
    return cleaned


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UserError(f"{text!r} is not an override. Write key=value, such as train.epochs=3.")
    try:
        return key.strip(), parse_yaml(value, f"The value of {key}")
    except UserError:
        if value.lstrip().startswith(("[", "{")):
            raise
        return key.strip(), value


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    parts = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|([^."]+)', key)] or [key]
    if parts[0] in ("features", "sequences", "tasks") and len(parts) > 3 and "options" not in parts[2:-1]:
        parts = [parts[0], ".".join(parts[1:-1]), parts[-1]]  # a name with dots, as nested columns have
    if len(parts) >= MAX_DEPTH:
        raise UserError(f"The key {key[:80]}... nests deeper than {MAX_DEPTH} levels.")
    for part in parts[:-1]:
        if values.get(part) is None:
            values[part] = {}
        values = values[part]
        if not isinstance(values, dict):
            raise UserError(f"Cannot set {key}: {part} is a value, not a section.")
    values[parts[-1]] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(error: Any) -> str:
    path = [part for part in error["loc"] if part not in ("bool", "int", "float", "str")]
    key = ".".join(map(str, path))
    if error["type"] == "extra_forbidden":
        prefix = key.removesuffix(str(path[-1]))
        siblings = list(_section_at(path[:-1]).model_fields)
        elsewhere = [known for known in flatten(RunConfig().model_dump()) if known.endswith(f".{path[-1]}")]
        advice = suggestion(str(path[-1])[:80], siblings).replace("mean '", f"mean '{prefix}")
        if elsewhere and not advice.startswith("Did"):
            advice = f"Did you mean {elsewhere[0]!r}?"
        return f"unknown key {key[:200]!r}. {advice}"
    if error["type"] == "missing":
        return f"{key} is required."
    problem = "it should be a section of keys" if error["type"] == "model_type" else error["msg"]
    return (
        f"{key[:200]} cannot be {error['input']!r:.80}: {problem.removeprefix('Value error, ').replace('Input', 'it')}."
    )


def _section_at(path: list[Any]) -> type[BaseModel]:
    kind: Any = RunConfig
    for part in path:
        kind = typing.get_args(kind)[-1] if typing.get_origin(kind) else kind.model_fields[part].annotation
    return typing.cast(type[BaseModel], kind)
