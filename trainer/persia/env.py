"""This process's number among the trainers, or among the producers. Without a launcher, it is number 0 of 1."""

import os

from jagline.configs.common.errors import UserError

EMBEDDING_CONFIG_VARIABLE = "PERSIA_EMBEDDING_CONFIG"
GLOBAL_CONFIG_VARIABLE = "PERSIA_GLOBAL_CONFIG"
PRODUCERS_VARIABLE = "JAGLINE_STREAM_PRODUCERS"

_overrides: dict[str, int] = {}


def number(variable: str, lowest: int) -> int:
    """Returns an integer from the environment, or `lowest` if the variable is unset."""
    text = os.environ.get(variable) or str(lowest)
    if not text.isdecimal() or int(text) < lowest:
        raise UserError(f"The environment variable {variable} is {text!r}. Set it to an integer of {lowest} or more.")
    return _overrides.get(variable, int(text))


def get_rank() -> int:
    """Returns this trainer's rank, from `RANK`."""
    return number("RANK", 0)


def get_local_rank() -> int:
    """Returns this trainer's rank on its machine, from `LOCAL_RANK`."""
    return number("LOCAL_RANK", 0)


def get_world_size() -> int:
    """Returns the number of trainers, from `WORLD_SIZE`."""
    return number("WORLD_SIZE", 1)


def get_replica_index() -> int:
    """Returns this producer's number, from `REPLICA_INDEX`."""
    return number("REPLICA_INDEX", 0)


def get_replica_size() -> int:
    """Returns the number of producers, from `REPLICA_SIZE`."""
    return number("REPLICA_SIZE", 1)


def set_env(
    replica_size: int | None = None,
    replica_index: int | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    local_rank: int | None = None,
) -> None:
    """Overrides the environment's values with those given, until the next `set_env` or `reload_env`."""
    values = {
        "REPLICA_SIZE": replica_size,
        "REPLICA_INDEX": replica_index,
        "WORLD_SIZE": world_size,
        "RANK": rank,
        "LOCAL_RANK": local_rank,
    }
    _overrides.clear()
    _overrides.update({variable: value for variable, value in values.items() if value is not None})


def reload_env() -> None:
    """Drops the overrides of `set_env`."""
    _overrides.clear()
