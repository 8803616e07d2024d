"""Reads a config file that may lie in an object store, as a run's `config.yaml` may."""

from typing import cast

from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import StorePath
from jagline.configs.loading import ConfigLike, Overrides, load_config
from jagline.configs.run import RunConfig
from jagline.configs.yaml_text import parse_yaml
from jagline.trainer.storage.locations import location


def read_config(config: ConfigLike | StorePath, overrides: Overrides = ()) -> RunConfig:
    """Loads a config from anything that `load_config` takes, or from the URI of a YAML file."""
    if not (isinstance(config, str | StorePath) and isinstance(path := location(config), StorePath)):
        return load_config(cast(ConfigLike, config), overrides)
    try:
        values = parse_yaml(path.read_text("utf-8-sig"), str(path))
    except FileNotFoundError:
        raise UserError(f"The config {path} does not exist.") from None
    except UnicodeDecodeError:
        values = None
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a config, which is YAML in UTF-8 with sections such as `data:`.")
    return load_config(values, overrides)
