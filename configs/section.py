"""The base of every config section, and the value types that sections share."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# RecBole's files give each column's type in its header, as `name:type`.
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


def _parse_flag(value: Any) -> Any:
    return _FLAG_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _parse_name(value: Any) -> Any:
    """Lets a column be called 2020, which YAML reads as an integer."""
    return str(value) if type(value) is int else value


def as_list(value: Any) -> list[Any]:
    """Returns a setting as a list. None is an empty list, and any other single value is a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_bytes(value: Any) -> Any:
    """Turns text such as `80GB` or `1.5 GiB` into a number of bytes. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?)\s*([kmgt]i?)?b?", value.strip().lower())
    if not match:
        raise ValueError("write a size such as 512MB or 80GB")
    return int(float(match[1]) * _BYTE_UNITS[match[2] or ""])


Flag = Annotated[bool, BeforeValidator(_parse_flag)]
Name = Annotated[str, BeforeValidator(_parse_name)]
Names = Annotated[list[Name], Field(fail_fast=True), BeforeValidator(as_list)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]


class Section(BaseModel):
    """A frozen part of the config, which refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these keys changed. The new values are not validated."""
        return self.model_copy(update=changes)

    def overlay(self, other: "Section") -> Self:
        """Returns a copy in which every key that is not None in `other` has its value from there."""
        changes = {}
        for key in type(self).model_fields:
            current = getattr(self, key)
            override = getattr(other, key, None)
            if override is not None:
                changes[key] = current.overlay(override) if isinstance(current, Section) else override
        return self.replace(**changes)


def matches(pattern: str, name: str) -> bool:
    """Returns whether `name` matches a pattern, in which `*` is any text and `?` one character. Case is ignored."""

    pattern = pattern.casefold()
    name = name.casefold()
    # A pattern without a type also matches a column whose name ends in one.
    type_suffix = TYPED_NAME.search(name) if ":" in name and ":" not in pattern else None
    if type_suffix and matches(pattern, name[: type_suffix.start()]):
        return True
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


class Patterns:
    """Matches many names quickly. A resolved config may have an exact name for each of thousands of columns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        # Each pattern is kept with its position, since a later one takes precedence.
        self._exact: dict[str, list[tuple[int, str]]] = {}
        self._wildcards: list[tuple[int, str]] = []
        for position, pattern in enumerate(patterns):
            if "*" in pattern or "?" in pattern:
                self._wildcards.append((position, pattern))
            else:
                self._exact.setdefault(folded(pattern), []).append((position, pattern))

    def matching(self, name: str) -> list[str]:
        """Returns what the function `matching` would for all of these patterns."""
        candidates = sorted([*self._wildcards, *self._exact.get(folded(name), ())])
        return matching([pattern for _, pattern in candidates], name)


class Spellings:
    """Finds a column by its name in any case, and with or without a `:type` ending."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_folded_name: dict[str, list[str]] = {}
        for name in names:
            self._by_folded_name.setdefault(folded(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Returns `name` if a column is spelled exactly so, or else the only column that is spelled alike, if any."""
        alike = self._by_folded_name.get(folded(name), [])
        if name in alike:
            return name
        return alike[0] if len(alike) == 1 else None


def folded(name: str) -> str:
    """Returns the name without its case and its `:type` ending, so that two spellings of one column are equal."""
    name = name.casefold()
    return TYPED_NAME.sub("", name) if ":" in name else name


def matching(patterns: Iterable[str], name: str) -> list[str]:
    """Returns the patterns that match `name`, weakest first: wildcards in their written order, then exact names."""
    return sorted(
        (pattern for pattern in patterns if matches(pattern, name)),
        key=lambda pattern: (pattern.casefold() == name.casefold(), pattern == name),
    )
