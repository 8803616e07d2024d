"""Brings what an earlier release stored to today's form, as it is opened. No other code knows of older forms."""

from typing import Any

from jagline.batches.features.registry import model_columns
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig


def upgraded_config(config: RunConfig) -> RunConfig:
    """A trained model's config, with the rules that its release followed spelt out."""
    if not config.data.contract.version:
        config = _with_contract(config)
    if config.events.enabled and config.events.same_time is None:
        config = config.replace(events=config.events.replace(same_time="hash"))
    return config


def _with_contract(config: RunConfig) -> RunConfig:
    """With no input contract, each file was inferred anew but for its lists, and padding stayed in place."""
    lists = [name for name, column in model_columns(config).items() if column.listed]
    contract = config.data.contract.replace(version=0, lists=lists)
    sequences = {name: sequence.replace(keep_padding=True) for name, sequence in config.sequences.items()}
    return config.replace(data=config.data.replace(contract=contract), sequences=sequences)


def upgraded_job(job: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `job.json`. Runs from when `auc` was the default monitor hold it as if it had been asked for."""
    requested = load_config(job["requested"])
    if requested.train.monitor == "auc":
        requested = requested.replace(train=requested.train.replace(monitor=None))
    return job | {"requested": config_values(requested)}
