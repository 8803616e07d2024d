"""Finds a column in rows that are dicts, such as those of a request or a JSON message."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jagline.batches.encode.arrays import BadValueError
from jagline.configs.contract import folded

if TYPE_CHECKING:
    from jagline.batches.features.columns import InputColumn

Row = Mapping[str, Any]

# At most this many unknown keys are checked for being a misspelled column.
_SUSPECTED_KEYS = 256


def key_names(rows: Sequence[Row]) -> list[str]:
    return sorted(key for key in set().union(*rows) if isinstance(key, str))


def column_values(rows: Sequence[Row], name: str, columns: Sequence["InputColumn"]) -> list[Any] | None:
    """Returns each row's value of the column `name`, or None if no row has it.

    A key may differ in case, and a dotted name may lead into nested objects. `columns` are all that the model reads.
    """
    with suppress(KeyError):
        return [row[name] for row in rows]
    needed = {folded(column.name) for column in columns}
    names = key_names(rows)
    # A key can hold the column if it is the column's name, or the part of it before some dot.
    keys = [key for key in names if f"{folded(name)}.".startswith(f"{folded(key)}.")]
    keys = [key for key in keys if key == name or all(key != column.name for column in columns)]
    if not keys:
        return None
    values = []
    rows_lacking = []
    for number, row in enumerate(rows):
        row_keys = [name] if name in row else [key for key in keys if key in row]
        try:
            if len(row_keys) > 1:
                raise BadValueError(f"it is given twice, as {row_keys[0]!r} and {row_keys[1]!r}.", number, name)
            values.append(_member(row[row_keys[0]], name.split(".")[row_keys[0].count(".") + 1 :]))
        except LookupError:
            values.append(None)
            rows_lacking.append(number)
    if len(rows_lacking) == len(rows):
        return None
    if rows_lacking:
        # A key that resembles the column and never appears together with it is a misspelling, not another column.
        keys_beside = set().union(*(row for row in rows if any(key in row for key in keys)))
        suspects = [key for key in names if key not in keys_beside and folded(key) not in needed][:_SUSPECTED_KEYS]
        for misspelling in difflib.get_close_matches(name, suspects, n=1, cutoff=0.75):
            first = next(number for number in rows_lacking if misspelling in rows[number])
            raise BadValueError(
                f"it is absent, and the unknown {misspelling!r} is there. Correct the name.", first, name
            )
    return values


def _member(value: Any, path: list[str]) -> Any:
    """Follows `path` into a nested value, and raises `KeyError` if it leads nowhere.

    Paths work like Parquet's nested columns: `user.age`, `events.item` for a list of objects, and `tags.keys` for a
    map.
    """
    if not path or value is None:
        return value
    if isinstance(value, list):
        members = []
        has_member = not value
        for item in value:
            try:
                members.append(_member(item, path))
                has_member = True
            except LookupError:
                members.append(None)
        if has_member:
            return members
    elif isinstance(value, Mapping):
        for key in (path[0], *(key for key in value if str(key).casefold() == path[0].casefold())):
            if key in value:
                return _member(value[key], path[1:])
        if path[0] in ("keys", "values"):
            return _member(list(getattr(value, path[0])()), path[1:])
    raise KeyError(path[0])
