"""The classes behind one config key: built in, registered, or named as `module:Class`."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from jagline.configs.common.errors import UserError, suggestion

Base = TypeVar("Base")
_unimportable: dict[str, type] = {}  # by the names that `class_name` gave them


def class_name(value: Any) -> Any:
    """A class as `module:Class`, which this process then knows even if it cannot import it. All else passes through."""
    if not isinstance(value, type):
        return value
    name = f"{value.__module__}:{value.__name__}"
    _unimportable[name] = value
    if getattr(sys.modules.get(value.__module__), value.__name__, None) is value:
        del _unimportable[name]
    return name


class Registry(Generic[Base]):
    """`kind` names an entry in messages. Built-in classes are imported on first use, so a registry is cheap to load."""

    def __init__(self, kind: str, builtins: Mapping[str, str]) -> None:
        self.kind = kind
        self._builtins = dict(builtins)
        self._registered: dict[str, type[Base]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self._builtins, *self._registered])

    def is_builtin(self, name: str) -> bool:
        return name in self._builtins

    def register(self, name: str) -> Callable[[type[Base]], type[Base]]:
        """A class decorator. The name then works in this process; `module:Class` works in any."""
        if name in self._builtins or ":" in name:
            raise ValueError(f"{name!r} cannot name a {self.kind}: it is built in, or holds a colon.")

        def add(entry: type[Base]) -> type[Base]:
            self._registered[name] = entry
            return entry

        return add

    def check_name(self, name: str, key: str = "") -> None:
        """Refuses a name that is neither known nor of the form `module:Class`. Imports nothing."""
        if name in self._builtins or name in self._registered:
            return
        if ":" not in name:
            advice = suggestion(name.lower(), self)
            raise _refusal(key, f"there is no {self.kind} {name!r}. {advice} Name your own as module:Class.")
        module, _, attribute = name.partition(":")
        if module.endswith(".py") or not all(part.isidentifier() for part in [*module.split("."), attribute]):
            raise _refusal(
                key,
                f"{name!r} is not of the form module:Class. For the class Net in heads/mine.py, write heads.mine:Net.",
            )

    def get(self, name: str, key: str = "") -> type[Base]:
        """`key` is the config key that gave the name."""
        self.check_name(name, key)
        if name in _unimportable:
            return _unimportable[name]
        if name in self._registered:
            return self._registered[name]
        module, _, attribute = self._builtins.get(name, name).partition(":")
        found: type[Base] = (
            getattr(importlib.import_module(module), attribute)
            if name in self._builtins
            else _import_own(module, attribute, key)
        )
        return found


def _refusal(key: str, problem: str) -> UserError:
    return UserError(f"{key}: {problem}" if key else problem[0].upper() + problem[1:])


def _import_own(name: str, attribute: str, key: str) -> Any:
    # Appended, so that a file in the current folder cannot shadow a library.
    folder = os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    if name not in sys.modules:
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _refusal(
                key,
                f"there is no module {name!r} in {folder} or among the installed packages. "
                "Run from the folder that holds it, or add that folder to PYTHONPATH.",
            ) from error
        raise _refusal(key, f"importing {name!r} failed with {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        classes = [own for own, value in vars(module).items() if isinstance(value, type) and value.__module__ == name]
        origin = getattr(module, "__file__", None) or name
        raise _refusal(key, f"{origin} has no class {attribute!r}. {suggestion(attribute, classes)}")
    return getattr(module, attribute)
