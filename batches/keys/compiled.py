"""Decides when the Numba kernels take over from their NumPy equivalents, which give the same results.

Importing Numba and loading its cache take about a second. A process therefore switches only once it has reported enough
work to win that time back. A process that reports no work, such as a server, never switches.
"""

import importlib
import logging
import os
from functools import cache

from jagline.configs.common.errors import UserError

_BREAK_EVEN_VALUES = 30_000_000  # NumPy handles this many values in about a second.
_reported_values = 0


def count_work(values: int) -> None:
    """Reports that this many values are about to be handled."""
    global _reported_values
    _reported_values += values


def active() -> bool:
    """Returns whether to use the Numba kernels. The variable JAGLINE_KERNELS overrides the automatic choice."""
    choice = os.environ.get("JAGLINE_KERNELS") or "auto"
    if choice not in ("auto", "numba", "numpy"):
        raise UserError(f"JAGLINE_KERNELS is {choice!r}. Set it to auto, numba or numpy.")
    return (choice == "numba" or (choice == "auto" and _reported_values >= _BREAK_EVEN_VALUES)) and _numba_importable()


@cache
def _numba_importable() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        logging.getLogger("jagline").warning("Loading data on NumPy alone, which is slower: %s.", error)
        return False
    return True
