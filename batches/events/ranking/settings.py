"""Writes the config that trains on prepared rows."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jagline.batches.events.ranking.rows import AGES, COUNTS, HISTORY, RATES, column_names
from jagline.configs.prepare import PrepareConfig

ITEMS = "items.parquet"


def training_config(
    settings: PrepareConfig, task: str, folder: Path, written: Collection[str], unused: Collection[str]
) -> dict[str, Any]:
    """Returns the config for the rows in `folder`.

    `written` names the folder's entries, and `unused` the log's columns that the rows only carry along.
    """
    names = column_names(settings)
    item = str(settings.item)
    features: dict[str, Any] = {
        item: {"type": "id", "table": item},
        names["history_item"]: {"type": "id", "table": item},
    }
    features |= {names[name]: {"type": "number", "scale": "log"} for name in (*COUNTS, *AGES, "history_age")}
    features |= {names[name]: {"type": "number"} for name in (*RATES, "history_label") if name in names}
    data: dict[str, Any] = {split: [str(folder / split)] for split in ("train", "valid", "test") if split in written}
    data |= {"request": names["request"], "ignore": [settings.time, *unused]}
    if ITEMS in written:
        data["joins"] = [{"path": str(folder / ITEMS), "key": item}]
    history = {
        "columns": [names[name] for name in HISTORY if name in names],
        "max_length": settings.history,
        "newest": "last",
    }
    config = {"data": data, "features": features, "sequences": {"history": history}}
    if settings.task is None:
        # All rows of a request share the user's ID, so the model would only learn it by heart.
        data["ignore"].append(settings.user)
        config["tasks"] = {names["label"]: {"type": "binary"}}
        config["train"] = {"loss": "softmax"}
    else:
        data["group"] = settings.user
        features[str(settings.user)] = {"type": "id"}
        task_keys = settings.task.model_dump(exclude_defaults=True)
        if task_keys["type"] != "binary":  # A regression's scale must come from the training rows alone.
            task_keys = {"label": task_keys["label"], "type": task_keys["type"]}
        config["tasks"] = {task: task_keys}
    return config | {"prepare": settings.model_dump(exclude_defaults=True)}


def overlaid(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` merged into it, through all nested mappings."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = overlaid(base[key], value) if both else value
    return merged
