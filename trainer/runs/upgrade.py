"""Upgrades what an earlier release stored, as it is opened, so that no other code needs to know the older forms."""

from typing import Any

from jagline.batches.features.registry import model_columns
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig


def upgraded_config(config: RunConfig) -> RunConfig:
    """Returns a trained model's config, with the rules that its release followed made explicit."""
    if not config.data.contract.version:
        config = _with_contract(config)
    if config.events.enabled and config.events.same_time is None:
        config = config.replace(events=config.events.replace(same_time="hash"))
    return config


def _with_contract(config: RunConfig) -> RunConfig:
    """Adds a version 0 contract to a config from before input contracts.

    That release inferred each file's types anew, except for which columns are lists, and it kept the padding in
    sequences.
    """
    lists = [name for name, column in model_columns(config).items() if column.listed]
    contract = config.data.contract.replace(version=0, lists=lists)
    sequences = {name: sequence.replace(keep_padding=True) for name, sequence in config.sequences.items()}
    return config.replace(data=config.data.replace(contract=contract), sequences=sequences)


def upgraded_job(job: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's `job.json`.

    When `auc` was the default monitor, runs stored it as if the user had asked for it, so it is unset here.
    """
    requested = load_config(job["requested"])
    if requested.train.monitor == "auc":
        requested = requested.replace(train=requested.train.replace(monitor=None))
    return job | {"requested": config_values(requested)}
