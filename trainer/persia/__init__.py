"""PERSIA's Python API, on sharded tables. See docs/persia.md."""

import importlib
from types import ModuleType

_MODULES = ("ctx", "data", "distributed", "embedding", "env", "helper", "logger", "prelude", "service", "utils")


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
