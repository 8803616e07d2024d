"""One column of the item table, which rules filter on and a shop keeps changing."""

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
from jagline.trainer.retrieval.lists import find_sorted

_MOST_PENDING = 2048  # an Arrow column must be copied to be changed, so up to this many changes wait beside it
_FEW_CHOICES = 4  # up to this many choices are compared one by one, instead of through a hash set


@dataclass(frozen=True)
class Condition:
    """What a value must be, given in the column's own type.

    A list meets the condition if one of its entries does, and none of them is `refused`.
    """

    choices: pa.Array | None = None  # a null among them stands for a missing value
    refused: pa.Array | None = None
    lowest: pa.Scalar | None = None
    highest: pa.Scalar | None = None


class Attribute:
    """Holds one column's values by row, and takes changes to them.

    A row that was never given a value is missing. In a new column, the first value decides the type.
    """

    def __init__(self, name: str, values: pa.Array, rule: ColumnRule | None) -> None:
        self.name = name
        self._values = values
        self._rule = rule
        self._pending: dict[int, Any] = {}
        self._comparable: pa.Array | None = None

    @property
    def type(self) -> pa.DataType:
        return self._values.type

    @property
    def value_type(self) -> pa.DataType:
        return _value_type(self.type)

    def read(self, values: Sequence[Any], as_entries: bool = False) -> pa.Array:
        """Converts a caller's values to the column's type, or with `as_entries` to the type of its lists' entries.

        For a column of integers, fractions come back as floats, and `set` then widens the column. Raises
        `BadValueError` for a value that the column cannot hold.
        """
        data_type = _inferred_type(values) if self.type == pa.null() else self.type
        data_type = _value_type(data_type) if as_entries else data_type
        if data_type == pa.null():
            return pa.nulls(len(values))
        if is_binary(_value_type(data_type)):
            values = list(map(from_hex, values))
        if is_text(data_type) and (
            boolean_rows := [row for row, value in enumerate(values) if isinstance(value, bool)]
        ):
            problem = "the column holds text, and not true or false. Give the value as the items spell it."
            raise BadValueError(problem, boolean_rows[0], self.name)
        rule = _rule_for(data_type, self._rule)
        try:
            array = from_objects(values, rule)
            if array.null_count == len(array):
                return pa.nulls(len(array), data_type)
            array = converted(array, self.name, rule)
            if is_list(data_type):
                return with_values(array, _as_type(array.flatten(), data_type.value_type))
            return _as_type(array, data_type)
        except BadValueError as error:
            error.column = self.name
            raise

    def set(self, rows: np.ndarray, values: pa.Array) -> None:
        """Sets these rows to `values`, which must come from `read`. Of two values for one row, the later wins."""
        if values.type != pa.null() and _value_type(values.type) != self.value_type:
            self._values = self._values.cast(values.type, safe=False)
            self._comparable = None
        self._pending.update(zip(rows.tolist(), values.to_pylist(), strict=True))
        if len(self._pending) > _MOST_PENDING:
            self._values = self.take(np.arange(max(len(self._values), max(self._pending) + 1)))
            self._pending = {}
            self._comparable = None

    def take(self, rows: np.ndarray) -> pa.Array:
        """Returns the current values of these rows."""
        stored = self._values.take(pa.array(rows, mask=rows >= len(self._values)))
        if not self._pending:
            return stored
        pending_rows, pending = self._pending_arrays()
        indices, is_pending = find_sorted(rows, pending_rows)
        chosen = np.where(is_pending, len(rows) + indices, np.arange(len(rows)))
        return pa.concat_arrays([stored, pending]).take(chosen)

    def meets(self, condition: Condition, size: int) -> np.ndarray:
        """Returns whether the value of each of the first `size` rows meets the condition."""
        if self._comparable is None:
            # With a dictionary, each distinct text is compared only once.
            self._comparable = self._values.dictionary_encode() if is_text(self.type) else self._values
        is_met = np.empty(size, bool)
        is_met[: len(self._comparable)] = _meets(self._comparable, condition)
        is_met[len(self._comparable) :] = _meets(pa.nulls(1, self.type), condition)[0]
        if self._pending:
            rows, values = self._pending_arrays()
            is_met[rows] = _meets(values, condition)
        return is_met

    def _pending_arrays(self) -> tuple[np.ndarray, pa.Array]:
        rows = sorted(self._pending)
        return np.array(rows), pa.array([self._pending[row] for row in rows], self.type)


def from_hex(value: Any) -> Any:
    """Returns the bytes that hexadecimal text stands for, and any other value as it is.

    JSON has no bytes, so binary IDs travel in that form. A UUID may keep its dashes.
    """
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
        is_met = np.diff(offsets_of(wanted)[bounds]) > 0
        if condition.refused is not None:
            is_met &= np.diff(offsets_of(_is_among(entries, condition.refused))[bounds]) == 0
        # An empty list counts as a missing value.
        return np.where(lengths > 0, is_met, _meets(pa.nulls(1, entries.type), condition)[0])
    is_met = np.ones(len(values), bool)
    if condition.choices is not None:
        is_met &= _is_among(values, condition.choices)
    if condition.refused is not None:
        is_met &= ~_is_among(values, condition.refused)
    for compare, bound in ((pc.greater_equal, condition.lowest), (pc.less_equal, condition.highest)):
        if bound is not None:
            is_met &= values.type != pa.null() and _to_mask(compare(values, bound))
    return is_met


def _is_among(values: pa.Array, choices: pa.Array) -> np.ndarray:
    """Returns whether each value is one of `choices`. A null choice matches missing values and NaN."""
    is_among = _to_mask(values.is_null(nan_is_null=True)) if choices.null_count else np.zeros(len(values), bool)
    choices = choices.drop_null()
    if values.type == pa.null() or not len(choices):
        return is_among
    if len(choices) > _FEW_CHOICES:
        return is_among | _to_mask(pc.is_in(values.cast(choices.type, safe=False), choices))
    for choice in choices:
        is_among |= _to_mask(pc.equal(values, choice))
    return is_among


def _to_mask(flags: pa.Array) -> np.ndarray:
    """Converts Arrow booleans to NumPy, with False for null."""
    flags = flags.fill_null(False)
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(bool)  # many times faster than `to_numpy`


def _value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if is_list(data_type) else data_type


def _inferred_type(values: Sequence[Any]) -> pa.DataType:
    """Returns the type of a new column, judging by its first value that is not None."""
    listed = any(isinstance(value, list | tuple) for value in values)
    entries = (entry for value in values for entry in (value if isinstance(value, list | tuple) else [value]))
    first = next((entry for entry in entries if entry is not None), None)
    if first is None:
        return pa.null()
    arrow_types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    data_type = TIMESTAMP if hasattr(first, "isoformat") else arrow_types.get(type(first), pa.string())
    return pa.list_(data_type) if listed else data_type


def _rule_for(data_type: pa.DataType, stored: ColumnRule | None) -> ColumnRule:
    """Returns the rule by which to read a caller's values for a column of this type.

    The model's `stored` rule says how values are spelt. Its meaning is replaced, since the model may have read numbers
    as IDs, which have no order for `min` and `max`.
    """
    entry = _value_type(data_type)
    meaning: dict[str, Any] = {"type": "float", "use": "number"}
    if is_text(entry):
        meaning = {"type": "text", "use": "id"}
    elif pa.types.is_timestamp(entry):
        meaning = {"type": "time", "use": "time"}
    rule = stored or ColumnRule(type="text", nulls=[], composed=True)
    return rule.replace(**meaning, listed=is_list(data_type) or None, float32=None, absent=None, packed=None)


def _as_type(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Casts the values to the column's type, or to a wider one if they do not fit its integers. NaN becomes null."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        if (row := pc.index(pc.is_inf(values), True).as_py()) >= 0:
            raise BadValueError("the value is infinite. Make it finite, or null.", row)
    if data_type == pa.bool_() and values.type != data_type:
        is_neither = pc.and_(pc.not_equal(values, 0), pc.not_equal(values, 1))
        if (row := pc.index(is_neither, True).as_py()) >= 0:
            raise BadValueError(f"{values[row].as_py()!r:.60} is neither true nor false.", row)
    if not pa.types.is_integer(data_type):
        return values.cast(data_type, safe=False)
    for wider in (data_type, pa.int64()):
        with suppress(pa.ArrowInvalid):
            return values.cast(wider)
    return values.cast(pa.float64(), safe=False)
