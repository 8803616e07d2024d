"""Loads a `RunConfig` from the defaults, YAML and dotted overrides, and writes one back as YAML."""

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
    """Loads and checks a config.

    Args:
        config: The path of a YAML file, the name of a built-in recipe, a nested mapping, or another config. With
            `None`, every key has its default.
        overrides: Values to set on top of it, either as texts such as `train.epochs=3`, whose values are YAML, or as
            a mapping from dotted keys to values.

    Returns:
        The frozen config. Keys that are still unset are inferred when training starts.

    Raises:
        UserError: If the file cannot be read, is not valid YAML or is too large, or if a key is unknown or has a value
            that it cannot take.

    Example:
        ```python
        from jagline.configs import load_config

        config = load_config({"model": {"name": "dcnv2"}}, ["train.epochs=3", "model.hidden=[64, 32]"])
        assert config.model.hidden == [64, 32]
        ```
    """
    origin = "The config"
    if isinstance(config, str | os.PathLike):
        path = _file_or_recipe(config)
        origin = str(path)
        values = _read_values(path)
    elif isinstance(config, RunConfig):
        # The search needs to know which keys the user has set, so a plain config passes on only those. A resolved
        # config passes on every key, since its class has other defaults.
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
        raise UserError(f"{origin}: {_describe_error(error.errors(include_url=False)[0])}") from None


def config_values(config: RunConfig) -> dict[str, Any]:
    """Returns the config as nested plain values. A key that is None is left out if that is also its default."""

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
    """Returns nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _file_or_recipe(name: str | os.PathLike[str]) -> Path:
    """Returns the built-in recipe that has this bare name, unless a file has it too."""
    path = Path(name)
    recipe = RECIPES / f"{path.stem}.yaml"
    names_recipe = str(name) in (path.stem, recipe.name) and recipe.exists()
    return recipe if names_recipe and not path.exists() else path


def _read_values(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_text(path), str(path))
    if values is None:
        raise UserError(f"{path} is empty. Leave the config out to have one inferred.")
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a config, which has sections such as `data:`. Pass data with --data.")
    return values


def _check_size(values: dict[str, Any], origin: str) -> None:
    """Applies a config file's limits to settings that came from no file, since the run will store them in one."""
    level: list[Any] = [values]
    count = 0
    characters = 0
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, Mapping):
                next_level += [*value.keys(), *value.values()]
            elif isinstance(value, list | tuple):
                next_level += value
            if count + len(next_level) > MAX_VALUES or characters > MAX_BYTES:
                raise UserError(f"{origin} has over {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB of text.")
        if not next_level:
            return
        level = next_level
        count += len(next_level)
    raise UserError(f"{origin} nests deeper than {MAX_DEPTH} levels.")


def _without_empty_sections(values: dict[str, Any]) -> dict[str, Any]:
    """Reads a section with nothing after its colon, as in `train:` or `features: {age: }`, as its defaults."""
    cleaned = {key: value for key, value in values.items() if value is not None or key not in RunConfig.model_fields}
    for section in ("features", "tasks"):
        if isinstance(entries := cleaned.get(section), dict):
            cleaned[section] = {name: {} if entry is None else entry for name, entry in entries.items()}
    return cleaned


def _parse_override(text: str) -> tuple[str, Any]:
    """Splits `key=value`. A value that is not valid YAML is plain text, unless it starts like a list or a mapping."""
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
    """Sets the dotted `key` in nested `values`, and creates the sections on its way."""
    parts = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|([^."]+)', key)] or [key]
    if parts[0] in ("features", "sequences", "tasks") and len(parts) > 3 and "options" not in parts[2:-1]:
        # The middle parts are one name that has dots in it, as the names of nested columns do.
        parts = [parts[0], ".".join(parts[1:-1]), parts[-1]]
    if len(parts) >= MAX_DEPTH:
        raise UserError(f"The key {key[:80]}... nests deeper than {MAX_DEPTH} levels.")
    for part in parts[:-1]:
        if values.get(part) is None:
            values[part] = {}
        values = values[part]
        if not isinstance(values, dict):
            raise UserError(f"Cannot set {key}: {part} is a value, not a section.")
    values[parts[-1]] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe_error(error: Any) -> str:
    """Returns one of Pydantic's errors as a sentence for the user."""
    # Pydantic puts the member of a union that it tried into the path.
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
    problem = problem.removeprefix("Value error, ").replace("Input", "it")
    return f"{key[:200]} cannot be {error['input']!r:.80}: {problem}."


def _section_at(path: list[Any]) -> type[BaseModel]:
    """Returns the class of the section at this path, which may lead through mappings and lists."""
    kind: Any = RunConfig
    for part in path:
        kind = typing.get_args(kind)[-1] if typing.get_origin(kind) else kind.model_fields[part].annotation
    return typing.cast(type[BaseModel], kind)
