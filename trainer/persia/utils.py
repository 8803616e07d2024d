"""Seeds, YAML files and ports."""

import random
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jagline.configs import yaml_text
from jagline.configs.common.errors import UserError

table_seed = 0


def setup_seed(seed: int) -> None:
    """Seeds Python, NumPy, torch and the tables' first weights, and asks torch for deterministic kernels."""
    import torch

    global table_seed
    table_seed = int(seed)
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(table_seed)
    torch.use_deterministic_algorithms(True, warn_only=True)


def load_yaml(filepath: str | Path) -> Any:
    """Returns the content of a YAML file. Raises `FileNotFoundError` if there is none."""
    if not Path(filepath).exists():
        raise FileNotFoundError(f"There is no file {filepath}.")
    return yaml_text.parse_yaml(yaml_text.read_text(Path(filepath)), str(filepath))


def dump_yaml(content: Any, filepath: str | Path) -> None:
    """Writes `content` to a YAML file."""
    Path(filepath).write_text(yaml_text.dump_yaml(content), encoding="utf-8")


def find_free_port(port: int = 10000, interval: int = 1) -> int:
    """Returns the first of `port`, `port + interval` and so on that is free on the loopback interface."""
    for candidate in range(port, 1 << 16, interval):
        with suppress(OSError), socket.create_server(("127.0.0.1", candidate)):
            return candidate
    raise UserError(f"No port from {port} up is free. Start from a lower one.")
