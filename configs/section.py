"""The base of every config section, and the value types that sections share."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# RecBole's headers are `name:type`.
TYPED_NAME = re.compile(r":(token|token_seq|float|float_seq)$")
_FLAG_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_BYTE_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def _flag(value: Any) -> Any:
    return _FLAG_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _name(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def parse_bytes(value: Any) -> Any:
    """Turns `80GB` or `1.5 GiB` into a number of bytes; anything but text passes through."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?)\s*([kmgt]i?)?b?", value.strip().lower())
    if not match:
        raise ValueError("write a size such as 512MB or 80GB")
    return int(float(match[1]) * _BYTE_UNITS[match[2] or ""])


Flag = Annotated[bool, BeforeValidator(_flag)]
Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[Name], Field(fail_fast=True), BeforeValidator(_listed)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def overlay(self, other: "Section") -> Self:
        """This section, with every value that `other` sets (is not None) on top."""
        changes = {}
        for key in type(self).model_fields:
            ours = getattr(self, key)
            theirs = getattr(other, key, None)
            if theirs is not None:
                changes[key] = ours.overlay(theirs) if isinstance(ours, Section) else theirs
        return self.replace(**changes)


def matches(pattern: str, name: str) -> bool:
    """Whether `name` fits a column pattern: `*` is any text, `?` one character, and case does not count."""

    pattern = pattern.casefold()
    name = name.casefold()
    if ":" in name and ":" not in pattern and (typed := TYPED_NAME.search(name)):
        name = name[: typed.start()] if matches(pattern, name[: typed.start()]) else name
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


class Patterns:
    """For matching many names: a resolved config has a pattern for each of thousands of columns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain: dict[str, list[tuple[int, str]]] = {}
        self._wild: list[tuple[int, str]] = []
        for entry in enumerate(patterns):
            wild = "*" in entry[1] or "?" in entry[1]
            (self._wild if wild else self._plain.setdefault(folded(entry[1]), [])).append(entry)

    def matching(self, name: str) -> list[str]:
        return matching([pattern for _, pattern in sorted([*self._wild, *self._plain.get(folded(name), ())])], name)


class Spellings:
    """Column names, to be found in any case and with or without a `:type` ending."""

    def __init__(self, names: Iterable[str]) -> None:
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(folded(name), []).append(name)

    def find(self, name: str) -> str | None:
        """`name` itself, or else the only one like it."""
        alike = self._alike.get(folded(name), [])
        return name if name in alike else alike[0] if len(alike) == 1 else None


def folded(name: str) -> str:
    """Equal for two spellings of one column's name."""
    name = name.casefold()
    return TYPED_NAME.sub("", name) if ":" in name else name


def matching(patterns: Iterable[str], name: str) -> list[str]:
    """The patterns that fit `name`, weakest first: wildcards in their written order, then the exact name."""
    return sorted(
        (pattern for pattern in patterns if matches(pattern, name)),
        key=lambda pattern: (pattern.casefold() == name.casefold(), pattern == name),
    )
