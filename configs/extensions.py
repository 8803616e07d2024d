"""Finds the user's own classes that a config names. Opening a run or a bundle must not import them unasked."""

import re

from jagline.configs.run import RunConfig


def own_classes(config: RunConfig, scoring: bool = False) -> dict[str, str]:
    """Returns each `module:Class` in the config, by its key. With `scoring`, only those that a bundle needs."""
    names = {"model.name": config.model.name}
    names |= {f"events.sources[{index}]": name for index, name in enumerate(config.events.sources or [])}
    names |= {f"features.{column}.type": feature.type or "" for column, feature in config.features.items()}
    for name, transform in config.transforms.items():
        names[f"transforms.{name}.type"] = transform.type
        names[f"transforms.{name}.feature.type"] = transform.feature.type or ""
    names |= {f"tasks.{name}.type": task.type or "" for name, task in config.tasks.items()}
    if not scoring:
        names |= {f"train.metrics[{index}]": name for index, name in enumerate(config.train.metrics)}
        names["train.monitor"] = (config.train.monitor or "").rpartition("/")[2]
        names |= {f"train.callbacks[{index}]": name for index, (name, _) in enumerate(config.train.callback_options())}
        data = config.data
        locations = [*data.train, *data.valid, *data.test, *data.stream.sample, *(config.events.items or ())]
        for location in [*locations, *(join.path for join in data.joins)]:
            if scheme := re.match(r"([\w.]+:\w+)://", location):
                names[f"The source {scheme[1]}"] = scheme[1]
    return {key: name for key, name in names.items() if ":" in name}
