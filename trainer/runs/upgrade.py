"""Brings what an earlier release stored to today's form, as it is opened. No other code knows of older forms."""

from typing import Any

from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig


def upgraded_config(config: RunConfig) -> RunConfig:
    """A trained model's config, with the rules that its release followed spelt out."""
    contract = config.data.contract
    if contract.version is None:
        config = config.replace(data=config.data.replace(contract=contract.replace(version=0)))
    if config.events.enabled and config.events.same_time is None:
        config = config.replace(events=config.events.replace(same_time="hash"))
    return config


def upgraded_job(job: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `job.json`. Runs from when `auc` was the default monitor hold it as if it had been asked for."""
    requested = load_config(job["requested"])
    if requested.train.monitor == "auc":
        requested = requested.replace(train=requested.train.replace(monitor=None))
    return job | {"requested": config_values(requested)}
