"""One column of the item table, which rules ask about and a shop keeps changing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import (
    BadValueError,
    entry_indices,
    is_binary,
    is_list,
    is_text,
    list_parts,
    offsets_of,
    ranges,
)
from jagline.batches.sources.contract import converted
from jagline.batches.sources.objects import from_objects
from jagline.batches.sources.plain import TIMESTAMP, with_values
from jagline.configs.contract import ColumnRule

_MOST_PENDING = 2048  # changes that are kept beside the column, which is costly to copy
_FEW_CHOICES = 4


@dataclass(frozen=True)
class Condition:
    """What a value must be, in the column's own type. A list meets it if one entry does, and none is `refused`."""

    choices: pa.Array | None = None  # a null among them stands for a missing value
    refused: pa.Array | None = None
    lowest: pa.Scalar | None = None
    highest: pa.Scalar | None = None


class Attribute:
    """Rows that have never been given a value are missing. Without any value, the first one decides the type."""

    def __init__(self, name: str, values: pa.Array, rule: ColumnRule | None) -> None:
        self.name = name
        self._values = values
        self._rule = rule
        self._pending: dict[int, Any] = {}
        self._coded: pa.Array | None = None

    @property
    def type(self) -> pa.DataType:
        return self._values.type

    @property
    def value_type(self) -> pa.DataType:
        return _value_type(self.type)

    def read(self, values: Sequence[Any], as_entries: bool = False) -> pa.Array:
        """A caller's values in the column's type, or with `as_entries` in that of its lists' entries.

        Fractions make a column of integers one of floats. Raises `BadValueError` for what the column cannot hold.
        """
        kind = _shown_type(values) if self.type == pa.null() else self.type
        kind = _value_type(kind) if as_entries else kind
        if kind == pa.null():
            return pa.nulls(len(values))
        if is_binary(_value_type(kind)):
            values = list(map(from_hex, values))
        if is_text(kind) and (flags := [row for row, value in enumerate(values) if isinstance(value, bool)]):
            problem = "the column holds text, and not true or false. Give the value as the items spell it."
            raise BadValueError(problem, flags[0], self.name)
        rule = _rule_for(kind, self._rule)
        try:
            array = from_objects(values, rule)
            if array.null_count == len(array):
                return pa.nulls(len(array), kind)
            array = converted(array, self.name, rule)
            if is_list(kind):
                return with_values(array, _as_type(array.flatten(), kind.value_type))
            return _as_type(array, kind)
        except BadValueError as error:
            error.column = self.name
            raise

    def set(self, rows: np.ndarray, values: pa.Array) -> None:
        """Takes what `read` returned. Of two values for one row, the later counts."""
        if values.type != pa.null() and _value_type(values.type) != self.value_type:
            self._values = self._values.cast(values.type, safe=False)
            self._coded = None
        self._pending.update(zip(rows.tolist(), values.to_pylist(), strict=True))
        if len(self._pending) > _MOST_PENDING:
            self._values = self.take(np.arange(max(len(self._values), max(self._pending) + 1)))
            self._pending = {}
            self._coded = None

    def take(self, rows: np.ndarray) -> pa.Array:
        stored = self._values.take(pa.array(rows, mask=rows >= len(self._values)))
        if not self._pending:
            return stored
        pending_rows, pending = self._changes()
        places = np.minimum(np.searchsorted(pending_rows, rows), len(pending_rows) - 1)
        chosen = np.where(pending_rows[places] == rows, len(rows) + places, np.arange(len(rows)))
        return pa.concat_arrays([stored, pending]).take(chosen)

    def meets(self, condition: Condition, size: int) -> np.ndarray:
        """For each of the first `size` rows, whether its value meets the condition."""
        if self._coded is None:
            # Text is compared once for each distinct value.
            self._coded = self._values.dictionary_encode() if is_text(self.type) else self._values
        met = np.empty(size, bool)
        met[: len(self._coded)] = _meets(self._coded, condition)
        met[len(self._coded) :] = _meets(pa.nulls(1, self.type), condition)[0]
        if self._pending:
            rows, values = self._changes()
            met[rows] = _meets(values, condition)
        return met

    def _changes(self) -> tuple[np.ndarray, pa.Array]:
        rows = sorted(self._pending)
        return np.array(rows), pa.array([self._pending[row] for row in rows], self.type)


def from_hex(value: Any) -> Any:
    """JSON has no bytes, so binary IDs travel as hexadecimal text. A UUID may keep its dashes."""
    if isinstance(value, str | UUID):
        with suppress(ValueError):
            return bytes.fromhex(str(value).replace("-", ""))
    return value


def _meets(values: pa.Array, condition: Condition) -> np.ndarray:
    if isinstance(values, pa.DictionaryArray):
        distinct = pa.concat_arrays([values.dictionary, pa.nulls(1, values.dictionary.type)])
        return np.asarray(_meets(distinct, condition).take(entry_indices(values)))
    if is_list(values.type):
        entries, starts, lengths = list_parts(values)
        entries = entries.take(ranges(starts, lengths))
        bounds = offsets_of(lengths)
        wanted = _meets(entries, Condition(condition.choices, None, condition.lowest, condition.highest))
        met = np.diff(offsets_of(wanted)[bounds]) > 0
        if condition.refused is not None:
            met &= np.diff(offsets_of(_is_among(entries, condition.refused))[bounds]) == 0
        return np.where(lengths > 0, met, _meets(pa.nulls(1, entries.type), condition)[0])
    met = np.ones(len(values), bool)
    if condition.choices is not None:
        met &= _is_among(values, condition.choices)
    if condition.refused is not None:
        met &= ~_is_among(values, condition.refused)
    for compare, bound in ((pc.greater_equal, condition.lowest), (pc.less_equal, condition.highest)):
        if bound is not None:
            met &= values.type != pa.null() and _flags(compare(values, bound))
    return met


def _is_among(values: pa.Array, choices: pa.Array) -> np.ndarray:
    found = _flags(values.is_null(nan_is_null=True)) if choices.null_count else np.zeros(len(values), bool)
    choices = choices.drop_null()
    if values.type == pa.null() or not len(choices):
        return found
    if len(choices) > _FEW_CHOICES:
        return found | _flags(pc.is_in(values.cast(choices.type, safe=False), choices))
    for choice in choices:
        found |= _flags(pc.equal(values, choice))
    return found


def _flags(flags: pa.Array) -> np.ndarray:
    flags = flags.fill_null(False)
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(bool)  # many times faster than `to_numpy`


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def _shown_type(values: Sequence[Any]) -> pa.DataType:
    """The type of a new column, by its first value."""
    listed = any(isinstance(value, list | tuple) for value in values)
    entries = (entry for value in values for entry in (value if isinstance(value, list | tuple) else [value]))
    first = next((entry for entry in entries if entry is not None), None)
    if first is None:
        return pa.null()
    kinds = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    kind = TIMESTAMP if hasattr(first, "isoformat") else kinds.get(type(first), pa.string())
    return pa.list_(kind) if listed else kind


def _rule_for(kind: pa.DataType, stored: ColumnRule | None) -> ColumnRule:
    """The model's own rule says how values are spelt. It may have read numbers as IDs, which a range cannot take."""
    entry = _value_type(kind)
    meaning: dict[str, Any] = {"type": "float", "use": "number"}
    if is_text(entry):
        meaning = {"type": "text", "use": "id"}
    elif pa.types.is_timestamp(entry):
        meaning = {"type": "time", "use": "time"}
    rule = stored or ColumnRule(type="text", nulls=[], composed=True)
    return rule.replace(**meaning, listed=is_list(kind) or None, float32=None, absent=None, packed=None)


def _as_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        if (row := pc.index(pc.is_inf(values), True).as_py()) >= 0:
            raise BadValueError("the value is infinite. Make it finite, or null.", row)
    if kind == pa.bool_() and values.type != kind:
        other = pc.and_(pc.not_equal(values, 0), pc.not_equal(values, 1))
        if (row := pc.index(other, True).as_py()) >= 0:
            raise BadValueError(f"{values[row].as_py()!r:.60} is neither true nor false.", row)
    if not pa.types.is_integer(kind):
        return values.cast(kind, safe=False)
    for wider in (kind, pa.int64()):
        with suppress(pa.ArrowInvalid):
            return values.cast(wider)
    return values.cast(pa.float64(), safe=False)
