"""Registries of the classes that a config key can name: built-in ones, registered ones, or any `module:Class`."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

from jagline.configs.common.errors import UserError, suggestion

Base = TypeVar("Base")
# Classes that cannot be imported by their names, such as those defined inside a function, by the names that
# `class_name` gave them.
_unimportable: dict[str, type] = {}


def class_name(value: Any) -> Any:
    """Returns a class's `module:Class` name, and any other value as it is.

    Registries in this process then find the class by that name, even if it cannot be imported.
    """
    if not isinstance(value, type):
        return value
    name = f"{value.__module__}:{value.__name__}"
    _unimportable[name] = value
    if getattr(sys.modules.get(value.__module__), value.__name__, None) is value:
        del _unimportable[name]
    return name


class Registry(Generic[Base]):
    """Maps names to the classes of one kind, such as feature types or transforms.

    Iterating over a registry gives its names. Built-in classes are imported on first use, so it is cheap to load.

    Args:
        kind: What an entry is called in messages.
        builtins: The `module:Class` of each built-in class, by name.
    """

    def __init__(self, kind: str, builtins: Mapping[str, str]) -> None:
        self.kind = kind
        self._builtins = dict(builtins)
        self._registered: dict[str, type[Base]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self._builtins, *self._registered])

    def is_builtin(self, name: str) -> bool:
        """Returns whether jagline itself provides the class with this name."""
        return name in self._builtins

    def register(self, name: str) -> Callable[[type[Base]], type[Base]]:
        """Returns a class decorator that adds the class under `name`.

        The name works only in processes that run the decorator, whereas `module:Class` works in any.

        Args:
            name: The name by which a config refers to the class.

        Raises:
            ValueError: If the name is built in, or holds a colon.
        """
        if name in self._builtins or ":" in name:
            raise ValueError(f"{name!r} cannot name a {self.kind}: it is built in, or holds a colon.")

        def add(entry: type[Base]) -> type[Base]:
            self._registered[name] = entry
            return entry

        return add

    def check_name(self, name: str, key: str = "") -> None:
        """Refuses a name that is neither known nor of the form `module:Class`, without importing anything."""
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
        """Returns the class with this name, and imports it if need be.

        Args:
            name: A built-in or registered name, or `module:Class`.
            key: The config key that gave the name, for messages.

        Raises:
            UserError: If there is no such class, or its module cannot be imported.
        """
        self.check_name(name, key)
        if name in _unimportable:
            return _unimportable[name]
        if name in self._registered:
            return self._registered[name]
        module, _, attribute = self._builtins.get(name, name).partition(":")
        if name in self._builtins:
            return cast(type[Base], getattr(importlib.import_module(module), attribute))
        return cast(type[Base], _import_custom(module, attribute, key))


def _refusal(key: str, problem: str) -> UserError:
    return UserError(f"{key}: {problem}" if key else problem[0].upper() + problem[1:])


def _import_custom(name: str, attribute: str, key: str) -> Any:
    """Imports a class of the user's from the module `name`, which may also be in the current folder."""
    # The folder goes at the end of the path, so that a file in it cannot shadow a library.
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
        classes = [
            member for member, value in vars(module).items() if isinstance(value, type) and value.__module__ == name
        ]
        origin = getattr(module, "__file__", None) or name
        raise _refusal(key, f"{origin} has no class {attribute!r}. {suggestion(attribute, classes)}")
    return getattr(module, attribute)
