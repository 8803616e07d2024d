"""Turns Python values from dicts, JSON or a DataFrame into Arrow arrays, which the converter reads without loss."""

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

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_USUAL_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string())
_EXACT_FLOATS = 2.0**53
_LISTS = (list, tuple, np.ndarray)


def from_objects(values: Sequence[Any], rule: ColumnRule) -> pa.Array:
    """Returns the values as an array. If they all have one type, they keep it.

    Mixed values are all written as text, so that no value changes what another means.
    """
    try:
        array = pa.array(values)
        items = array.values if rule.listed and pa.types.is_list(array.type) else array
        # Among floats, Arrow would round a long integer ID.
        may_be_rounded = (
            items.type == pa.float64()
            and _needs_exact_ids(rule)
            and pc.greater_equal(pc.abs(items), _EXACT_FLOATS).true_count
        )
        if isinstance(array, pa.Array) and items.type in _USUAL_TYPES and not may_be_rounded:
            return array
    except _CONVERSION_ERRORS:
        pass
    if not rule.listed:
        return _as_text_cells(values, rule)
    cells = _as_text_cells([None if isinstance(value, _LISTS) else value for value in values], rule)
    split = as_lists(cells, rule).to_pylist()
    rows = [value if isinstance(value, _LISTS) else items for value, items in zip(values, split, strict=True)]
    lengths = np.array([0 if row is None else len(row) for row in rows], np.int64)
    try:
        entries = _as_text_cells(
            [entry for row in rows if row is not None for entry in row], rule.replace(decimal=None)
        )
    except BadValueError as error:
        error.row = row_of_entry(error.row, lengths)
        raise
    absent = pa.array([row is None for row in rows], pa.bool_())
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), entries, mask=absent)


def is_table(data: Any) -> bool:
    """Returns whether `as_table` accepts `data`."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return hasattr(data, "__arrow_c_stream__") or _library(data) in ("pandas", "polars", "duckdb")


def materialised(data: Any) -> Any:
    """Returns `data` in a form that can be read twice. A lazy query or a stream is run to its end."""
    if _library(data) == "pandas" or isinstance(data, list | tuple | pa.Table):
        return data
    try:
        data = data.collect() if _library(data) == "polars" and hasattr(data, "collect") else data
        return pa.table(data if hasattr(data, "__arrow_c_stream__") else data.to_arrow_table())
    except (*_CONVERSION_ERRORS, AttributeError) as error:
        raise UserError(f"The {type(data).__name__} cannot be read as a table of rows: {error}.") from None


def as_table(data: Any, contract: Contract, skipped: dict[str, str]) -> pa.Table:
    """Returns `data` as an Arrow table. Columns that cannot be converted are added to `skipped`, with the reason."""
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


def densified(values: Any) -> Any:
    """Returns a sparse pandas column with its gaps filled in, as Arrow has no such type, and any other as it is."""
    return values.sparse.to_dense() if hasattr(values, "sparse") else values


def _column(values: Any, rule: ColumnRule | None) -> pa.Array:
    values = densified(values)
    if rule is None or getattr(values, "dtype", object) != np.dtype(object):
        try:
            return pa.array(values, from_pandas=True)
        except _CONVERSION_ERRORS:
            pass
    values = list(values)
    if rule is None:
        rule = ColumnRule(type="text", listed=any(isinstance(value, _LISTS) for value in values))
    return from_objects(values, rule)


def _library(data: Any) -> str:
    libraries = (kind.__module__.partition(".")[0].lstrip("_") for kind in type(data).__mro__)
    return next((name for name in libraries if name in ("pandas", "polars", "duckdb")), "")


def _needs_exact_ids(rule: ColumnRule) -> bool:
    return rule.use == "id" and rule.type != "float" and not rule.float32


def _as_text_cells(values: Sequence[Any], rule: ColumnRule) -> pa.Array:
    cells = []
    for number, value in enumerate(values):
        try:
            cell = _as_text_cell(value, rule)
            # Encoding here makes a lone surrogate fail in its own row.
            cells.append(cell.encode() if isinstance(cell, str) else cell)
        except (ValueError, ArithmeticError) as error:
            problem = str(error) if type(error) is ValueError else "is not a value that this column can take"
            raise BadValueError(f"{value!r:.60} {problem}.", number) from None
    return pa.array(cells, pa.binary() if any(isinstance(value, bytes) for value in values) else pa.string())


def _as_text_cell(value: Any, rule: ColumnRule) -> str | bytes | None:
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
        if not abs(value) < _EXACT_FLOATS and _needs_exact_ids(rule):
            raise ValueError("has lost digits as a floating-point number. Send such an ID as a string")
        text = str(int(value)) if value.is_integer() else repr(value)
        if rule.decimal == "comma" and text[-4:-3] == "." and "e" not in text:
            return text + "0"  # With a decimal comma, 1.125 would be read as 1125, but 1.1250 is not.
        return text
    if not isinstance(value, str | bytes | int):
        raise ValueError(f"is not a single {'ID' if rule.use == 'id' else rule.use}")
    return value if isinstance(value, bytes) else str(value)
