"""Rows as dicts, from JSON or Python, to Arrow columns. A value means the same whatever its neighbours are."""

import datetime
import decimal
import difflib
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import BadValueError, offsets_of, row_of_entry
from jagline.batches.sources.limits import check_list_lengths
from jagline.batches.sources.plain import with_values
from jagline.configs.common.errors import UserError
from jagline.trainer.serving.columns import Columns, InputColumn, absent_column

Row = Mapping[str, Any]

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_PLAIN_INTEGER = r"^(0|-?[1-9]\d*)$"
# How text spells a value in a column that was not text in training.
_WORDS: dict[str, Any] = {"true": 1, "false": 0} | dict.fromkeys(["", "nan", "null", "none", "na", "n/a"])
_NOT_ONE_TYPE = (pa.ArrowException, OverflowError, TypeError, ValueError)
_EXACT_FLOATS = 2.0**53
_SUSPECTED_KEYS = 256


def read_rows(rows: Sequence[Row], columns: Sequence[InputColumn]) -> Columns:
    """A row may leave a column out, which is then missing there; but some row must have it."""
    check_rows(rows)
    arrays = {}
    for column in columns:
        if (values := column_values(rows, column.name, columns)) is None:
            raise absent_column(column.name, key_names(rows), (column.name for column in columns))
        arrays[column.name] = to_array(values, column)
    return arrays


def check_rows(rows: Sequence[Any]) -> None:
    if set(map(type, rows)) - {dict}:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} must map columns to values, but is {row!r:.60}.")


def key_names(rows: Sequence[Row]) -> list[str]:
    return sorted(key for key in set().union(*rows) if isinstance(key, str))


def column_values(rows: Sequence[Row], name: str, columns: Sequence[InputColumn]) -> list[Any] | None:
    """None if no row has the column, in any case of its letters, or as a member of an object."""
    with suppress(KeyError):
        return [row[name] for row in rows]
    folded, needed = name.casefold(), {column.name.casefold() for column in columns}
    names = key_names(rows)
    keys = [key for key in names if f"{folded}.".startswith(f"{key.casefold()}.")]
    keys = [key for key in keys if key == name or all(key != column.name for column in columns)]
    if not keys:
        return None
    values, lacking = [], []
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
        suspects = [key for key in names if key not in beside and key.casefold() not in needed][:_SUSPECTED_KEYS]
        for slip in difflib.get_close_matches(name, suspects, 1, 0.75):
            first = next(number for number in lacking if slip in rows[number])
            raise BadValueError(f"it is absent, and the unknown {slip!r} is there. Correct the name.", first, name)
    return values


def _member(value: Any, path: list[str]) -> Any:
    """As Parquet's nested columns are named: `user.age`, `events.item` for a list of objects, `tags.keys`."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        members, found = [], not value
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


def to_array(values: list[Any], column: InputColumn) -> pa.Array:
    try:
        if not column.listed:
            array = _usual(_inferred(values), column)
            return _singles(values, column) if array is None else array
        array = _lists(values, column)
    except BadValueError as error:
        error.column = column.name
        raise
    check_list_lengths(array, column.name, "the rows")
    return array


def _inferred(values: list[Any]) -> pa.Array | None:
    try:
        array = pa.array(values)
    except _NOT_ONE_TYPE:
        return None
    return array if isinstance(array, pa.Array) else None


def _usual(array: pa.Array | None, column: InputColumn) -> pa.Array | None:
    """The array in the column's usual type, if its values need no look of their own."""
    if array is None:
        return None
    kind = array.type
    if kind == pa.null():
        usual = pa.float64() if column.kind == "number" else pa.string() if column.text else pa.int64()
        return pa.nulls(len(array), pa.float32() if column.float32 else usual)
    if column.float32 and kind in (pa.int64(), pa.float64()):
        return array.cast(pa.float32(), safe=False)
    if kind == pa.int64() and column.kind == "number":
        with suppress(pa.ArrowInvalid):  # where that is exact, so that requests with 1 and with 1.5 share a batch
            return array.cast(pa.float64())
    if kind == pa.int64() or (kind == pa.float64() and column.kind == "number"):
        return array
    if kind == pa.string() and column.kind == "id":
        return array if column.text or not pc.match_substring_regex(array, _PLAIN_INTEGER).false_count else None
    return None


def _lists(values: list[Any], column: InputColumn) -> pa.Array:
    lists = _inferred(values)
    if lists is not None and pa.types.is_list(lists.type):
        flat = lists.values
        if (entries := _usual(flat, column)) is not None:
            return lists if entries is flat else with_values(lists, entries)
    rows = []
    for number, value in enumerate(values):
        if not isinstance(value, list | tuple | np.ndarray) and _plain(value) is not None:
            raise BadValueError(f"expected a list, but found {value!r:.60}.", number)
        rows.append(value if isinstance(value, list | tuple | np.ndarray) else ())
    lengths = np.array([len(row) for row in rows], np.int64)
    try:
        entries = _singles([entry for row in rows for entry in row], column)
    except BadValueError as error:
        error.row = row_of_entry(error.row, lengths)
        raise
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), entries)


def _singles(values: list[Any], column: InputColumn) -> pa.Array:
    read = {"id": _id, "number": _number, "time": _time}[column.kind]
    plain = []
    for number, value in enumerate(values):
        try:
            value = _plain(value)
            plain.append(None if value is None else read(value, column))
        except (ValueError, ArithmeticError) as error:
            problem = str(error) if type(error) is ValueError else "is not a value that this column can take"
            raise BadValueError(f"{value!r:.60} {problem}.", number) from None
    array = _inferred(plain)
    if array is not None and array.type != pa.binary():
        return array if (usual := _usual(array, column)) is None else usual
    if column.kind != "id":
        return pa.array([None if value is None else float(value) for value in plain], pa.float64())
    # An integer and its digits are one ID, so text can hold any mix of the two.
    for number, value in enumerate(plain):
        if isinstance(value, float):
            raise BadValueError(f"the fraction {value} cannot stand beside text or 64-bit IDs.", number)
    return pa.array([str(value) if isinstance(value, int) else value for value in plain], pa.binary())


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    absent = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType")
    return None if absent else value


def _spelt(text: str) -> Any:
    """The number, or the missing value, that `text` spells; otherwise the text."""
    word = text.strip().lower()
    if len(word) <= 64 and _NUMBER.fullmatch(word):
        whole, _, fraction = word.partition(".")
        return int(whole) if whole.lstrip("+-").isdigit() and not fraction.strip("0") else float(word)
    return _WORDS.get(word, text)


def _id(value: Any, column: InputColumn) -> Any:
    value = _spelt(value) if isinstance(value, str) and not column.text else value
    if isinstance(value, float) and not abs(value) < _EXACT_FLOATS and not column.float32:
        raise ValueError("has lost digits as a floating-point number. Send such an ID as a string")
    if column.text and (isinstance(value, bool) or (isinstance(value, float) and not value.is_integer())):
        raise ValueError("must be a string, as this column was text in training")
    if isinstance(value, int | float):
        return int(value) if value == int(value) else value
    if isinstance(value, datetime.date):
        return round(_moment(value).timestamp() * 1e6)
    if not isinstance(value, str | bytes | None):
        raise ValueError("is not a single ID")
    if isinstance(value, str):
        value.encode()  # half of a surrogate pair is no character
    return value


def _number(value: Any, column: InputColumn) -> int | float | None:
    value = _spelt(value) if isinstance(value, str) else value
    if not isinstance(value, int | float | None):
        raise ValueError("is not a number")
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else float(value)
    return value


def _time(value: Any, column: InputColumn) -> int | None:
    value = _spelt(value) if isinstance(value, str) else value
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.datetime.fromisoformat(value.strip())
    if isinstance(value, datetime.date):
        return math.floor(_moment(value).timestamp())
    if value is not None and not (type(value) in (int, float) and abs(value) < 2**63):
        raise ValueError("is not a time. Write seconds since 1970, or ISO 8601")
    return None if value is None else int(value)


def _moment(value: datetime.date) -> datetime.datetime:
    moment = value if isinstance(value, datetime.datetime) else datetime.datetime(value.year, value.month, value.day)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
