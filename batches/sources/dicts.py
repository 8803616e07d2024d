"""Finds a column in rows that are dicts, as those of a request or of a JSON message are."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jagline.batches.encode.arrays import BadValueError
from jagline.configs.contract import folded

if TYPE_CHECKING:
    from jagline.batches.features.columns import InputColumn

Row = Mapping[str, Any]

_SUSPECTED_KEYS = 256


def key_names(rows: Sequence[Row]) -> list[str]:
    return sorted(key for key in set().union(*rows) if isinstance(key, str))


def column_values(rows: Sequence[Row], name: str, columns: Sequence["InputColumn"]) -> list[Any] | None:
    """None if no row has the column, in any case of its letters, or as a member of an object."""
    with suppress(KeyError):
        return [row[name] for row in rows]
    needed = {folded(column.name) for column in columns}
    names = key_names(rows)
    keys = [key for key in names if f"{folded(name)}.".startswith(f"{folded(key)}.")]
    keys = [key for key in keys if key == name or all(key != column.name for column in columns)]
    if not keys:
        return None
    values = []
    lacking = []
    for number, row in enumerate(rows):
        held = [name] if name in row else [key for key in keys if key in row]
        try:
            if len(held) > 1:
                raise BadValueError(f"it is given twice, as {held[0]!r} and {held[1]!r}.", number, name)
            values.append(_member(row[held[0]], name.split(".")[held[0].count(".") + 1 :]))
        except LookupError:
            values.append(None)
            lacking.append(number)
    if len(lacking) == len(rows):
        return None
    if lacking:
        # A key that looks like the column, and never stands beside it, is a slip rather than another column.
        beside = set().union(*(row for row in rows if any(key in row for key in keys)))
        suspects = [key for key in names if key not in beside and folded(key) not in needed][:_SUSPECTED_KEYS]
        for slip in difflib.get_close_matches(name, suspects, 1, 0.75):
            first = next(number for number in lacking if slip in rows[number])
            raise BadValueError(f"it is absent, and the unknown {slip!r} is there. Correct the name.", first, name)
    return values


def _member(value: Any, path: list[str]) -> Any:
    """As Parquet's nested columns are named: `user.age`, `events.item` for a list of objects, `tags.keys`."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        members = []
        found = not value
        for item in value:
            try:
                members.append(_member(item, path))
                found = True
            except LookupError:
                members.append(None)
        if found:
            return members
    elif isinstance(value, Mapping):
        for key in (path[0], *(key for key in value if str(key).casefold() == path[0].casefold())):
            if key in value:
                return _member(value[key], path[1:])
        if path[0] in ("keys", "values"):
            return _member(list(getattr(value, path[0])()), path[1:])
    raise KeyError(path[0])
