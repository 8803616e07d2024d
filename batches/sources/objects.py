"""Python's values, from dicts, JSON or a DataFrame, as an Arrow array that the converter reads exactly."""

import datetime
import decimal
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import BadValueError, offsets_of, row_of_entry
from jagline.batches.sources.convert import as_lists
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract

_NOT_ONE_TYPE = (pa.ArrowException, OverflowError, TypeError, ValueError)
_USUAL = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string())
_EXACT_FLOATS = 2.0**53
_LISTS = (list, tuple, np.ndarray)


def from_objects(values: Sequence[Any], rule: ColumnRule) -> pa.Array:
    """Values of one type keep it. A mix is spelt out as text, so that no value changes what another means."""
    try:
        array = pa.array(values)
        items = array.values if rule.listed and pa.types.is_list(array.type) else array
        rounded = items.type == pa.float64() and _is_exact(rule) and pc.greater_equal(pc.abs(items), _EXACT_FLOATS)
        if isinstance(array, pa.Array) and items.type in _USUAL and not (rounded and rounded.true_count):
            return array
    except _NOT_ONE_TYPE:
        pass
    if not rule.listed:
        return _spelt_out(values, rule)
    cells = _spelt_out([None if isinstance(value, _LISTS) else value for value in values], rule)
    split = as_lists(cells, rule).to_pylist()
    rows = [value if isinstance(value, _LISTS) else items for value, items in zip(values, split, strict=True)]
    lengths = np.array([0 if row is None else len(row) for row in rows], np.int64)
    try:
        entries = _spelt_out([entry for row in rows if row is not None for entry in row], rule.replace(decimal=None))
    except BadValueError as error:
        error.row = row_of_entry(error.row, lengths)
        raise
    absent = pa.array([row is None for row in rows], pa.bool_())
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), entries, mask=absent)


def is_table(data: Any) -> bool:
    """Whether `as_table` takes it."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return hasattr(data, "__arrow_c_stream__") or _library(data) in ("pandas", "polars", "duckdb")


def materialised(data: Any) -> Any:
    """`data` in a form that can be read twice: a query's result or a stream is run to its end."""
    if _library(data) == "pandas" or isinstance(data, list | tuple | pa.Table):
        return data
    try:
        data = data.collect() if _library(data) == "polars" and hasattr(data, "collect") else data
        return pa.table(data if hasattr(data, "__arrow_c_stream__") else data.to_arrow_table())
    except (*_NOT_ONE_TYPE, AttributeError) as error:
        raise UserError(f"The {type(data).__name__} cannot be read as a table of rows: {error}.") from None


def as_table(data: Any, contract: Contract, skipped: dict[str, str]) -> pa.Table:
    """`skipped` gains the columns that Arrow has no type for."""
    data = materialised(data)
    if isinstance(data, pa.Table):
        return data
    columns: Iterable[tuple[Any, Any]]
    if isinstance(data, list | tuple):
        if not all(isinstance(row, Mapping) for row in data):
            raise UserError("Every row must map columns to values.")
        columns = ((key, [row.get(key) for row in data]) for key in dict.fromkeys(k for row in data for k in row))
    elif hasattr(data, "columns"):
        columns = data.items()
    else:
        raise UserError(f"Pass a DataFrame, not a {type(data).__name__}.")
    arrays = []
    names = []
    for name, values in columns:
        try:
            arrays.append(_column(values, contract.rule(str(name))))
            names.append(str(name))
        except BadValueError as error:
            skipped[str(name)] = f"in row {error.row}, {error.problem.rstrip('.')}"
    if not arrays and not skipped:
        raise UserError("The DataFrame has no column. Its index does not count as one: call reset_index().")
    return pa.Table.from_arrays(arrays, names=names)


def _column(values: Any, rule: ColumnRule | None) -> pa.Array:
    if rule is None or getattr(values, "dtype", object) != np.dtype(object):
        try:
            return pa.array(values, from_pandas=True)
        except _NOT_ONE_TYPE:
            pass
    values = list(values)
    return from_objects(values, rule or ColumnRule(type="text", listed=any(isinstance(v, _LISTS) for v in values)))


def _library(data: Any) -> str:
    libraries = (kind.__module__.partition(".")[0].lstrip("_") for kind in type(data).__mro__)
    return next((name for name in libraries if name in ("pandas", "polars", "duckdb")), "")


def _is_exact(rule: ColumnRule) -> bool:
    return rule.use == "id" and rule.type != "float" and not rule.float32


def _spelt_out(values: Sequence[Any], rule: ColumnRule) -> pa.Array:
    cells = []
    for number, value in enumerate(values):
        try:
            cell = _spelling(value, rule)
            cells.append(cell.encode() if isinstance(cell, str) else cell)  # half of a surrogate pair is no character
        except (ValueError, ArithmeticError) as error:
            problem = str(error) if type(error) is ValueError else "is not a value that this column can take"
            raise BadValueError(f"{value!r:.60} {problem}.", number) from None
    return pa.array(cells, pa.binary() if any(isinstance(value, bytes) for value in values) else pa.string())


def _spelling(value: Any, rule: ColumnRule) -> str | bytes | None:
    if isinstance(value, np.generic):
        value = (value.astype("datetime64[us]") if isinstance(value, np.datetime64) else value).item()
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float) and math.isnan(value))
    ):
        return None
    if isinstance(value, datetime.date):
        if rule.use == "time" or rule.type in ("time", "text"):
            return str(value).removesuffix(" 00:00:00")
        return str(pa.array([value]).cast(pa.timestamp("us"))[0].value)
    if isinstance(value, float):
        if not abs(value) < _EXACT_FLOATS and _is_exact(rule):
            raise ValueError("has lost digits as a floating-point number. Send such an ID as a string")
        text = str(int(value)) if value.is_integer() else repr(value)
        return text + "0" * (rule.decimal == "comma" and text[-4:-3] == "." and "e" not in text)  # not thousands
    if not isinstance(value, str | bytes | int):
        raise ValueError(f"is not a single {'ID' if rule.use == 'id' else rule.use}")
    return value if isinstance(value, bytes) else str(value)
