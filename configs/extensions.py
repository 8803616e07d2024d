"""The code outside jagline that a config names, which reading a stored run or bundle must not import unasked."""

from jagline.configs.run import RunConfig


def own_classes(config: RunConfig, scoring: bool = False) -> dict[str, str]:
    """Each `module:Class` by its key. With `scoring`, only those that a bundle needs."""
    names = {"model.name": config.model.name}
    names |= {f"features.{column}.type": feature.type or "" for column, feature in config.features.items()}
    if not scoring:
        names |= {f"train.callbacks[{index}]": name for index, name in enumerate(config.train.callbacks)}
    return {key: name for key, name in names.items() if ":" in name}
