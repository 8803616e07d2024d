"""When the Numba kernels take over from their NumPy twins, which give the same results.

Importing Numba and loading its cache take about a second. So a process switches only once it has had enough work to
win that back, and one that reports none, such as a server, never does.
"""

import importlib
import logging
import os
from functools import cache

from jagline.configs.common.errors import UserError

_BREAK_EVEN = 30_000_000  # values, which NumPy handles in about that second
_work = 0


def count_work(values: int) -> None:
    """Reports that this many values are about to be handled."""
    global _work
    _work += values


def active() -> bool:
    choice = os.environ.get("JAGLINE_KERNELS") or "auto"
    if choice not in ("auto", "numba", "numpy"):
        raise UserError(f"JAGLINE_KERNELS is {choice!r}. Set it to auto, numba or numpy.")
    return (choice == "numba" or (choice == "auto" and _work >= _BREAK_EVEN)) and _importable()


@cache
def _importable() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        logging.getLogger("jagline").warning("Loading data on NumPy alone, which is slower: %s.", error)
        return False
    return True
