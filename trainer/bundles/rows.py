"""Converts a caller's rows, given as dicts, a DataFrame or Arrow data, to the columns that a model reads."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.features.columns import InputColumn
from jagline.batches.sources.contract import converted, may_be_absent
from jagline.batches.sources.dicts import Row, column_values, key_names
from jagline.batches.sources.objects import densified, from_objects, is_table, materialised
from jagline.batches.sources.plain import layout, one_array
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract, folded
from jagline.configs.section import Spellings
from jagline.trainer.bundles.columns import Columns, absent_column, spelling

_FRACTION = re.compile(r"\s*[-+]?\d*\.\d*[1-9]\d*\s*")


class RowReader:
    """Reads rows under a model's input contract.

    The `optional` columns are those of side tables, which rows may bring for keys that a table lacks.
    """

    def __init__(
        self, columns: Sequence[InputColumn], contract: Contract | None = None, optional: Sequence[InputColumn] = ()
    ) -> None:
        self.columns = list(columns)
        self.optional = list(optional)
        self._contract = contract or Contract()
        self.all_columns = [*columns, *optional]

    def read(self, data: Any) -> Columns:
        if isinstance(data, list | tuple):
            return self.from_dicts(data)
        if not is_table(data):
            raise UserError(f"Pass an Arrow table, a DataFrame or a list of dicts, not a {type(data).__name__}.")
        data = data if isinstance(data, pa.RecordBatch) else materialised(data)
        return self._from_arrow(data) if isinstance(data, pa.Table | pa.RecordBatch) else self._from_frame(data)

    def from_dicts(self, rows: Sequence[Row]) -> Columns:
        """Reads a list of dicts.

        A row that leaves a column out has a missing value there, but a column that no row has is refused.
        """
        check_rows(rows)
        arrays = {}
        for column in self.all_columns:
            if (values := column_values(rows, column.name, self.all_columns)) is not None:
                arrays[column.name] = self.array(values, column)
            elif column not in self.optional:
                arrays[column.name] = self.absent(column, len(rows), key_names(rows))
        return arrays

    def array(self, values: list[Any], column: InputColumn) -> pa.Array:
        """Converts one column's Python values to an Arrow array, by that column's rule."""
        try:
            rule = self._contract.rule(column.name) or _rule_without_contract(values, column)
            array = from_objects(values, rule)
        except BadValueError as error:
            error.column = column.name
            raise
        # The server batches requests only if their types agree, so nulls and whole numbers get the column's usual type.
        if pa.types.is_null(array.type):
            array = _nulls(len(array), column)
        elif array.type == pa.int64() and column.kind == "number" and rule.type != "time":
            with suppress(pa.ArrowInvalid):
                array = array.cast(pa.float64())
        return converted(array, column.name, rule)

    def absent(self, column: InputColumn, rows: int, given: Sequence[str]) -> pa.Array:
        """Returns nulls for a column that no row has. It raises unless the contract lets rows leave that column out."""
        if not may_be_absent(column.name, self._contract, given):
            raise absent_column(column.name, given, (column.name for column in self.all_columns))
        return converted(_nulls(rows, column), column.name, self._contract.rule(column.name))

    def _from_arrow(
        self, table: pa.Table | pa.RecordBatch, already_read: Mapping[str, pa.Array] | None = None
    ) -> Columns:
        """Reads Arrow data. `already_read` has columns that need no more conversion."""
        stored = layout(table.schema)
        arrays = {}
        spellings = cache(lambda: Spellings(stored.columns))
        for column in self.all_columns:
            if already_read and column.name in already_read:
                arrays[column.name] = already_read[column.name]
            elif name := column.name if column.name in stored.columns else spellings().find(column.name):
                source_column = stored.columns[name]
                array = source_column.extract(one_array(table.column(source_column.field)))
                if array.null_count == len(array) and column.listed != is_list(array.type):
                    array = _nulls(len(array), column)
                arrays[column.name] = converted(array, column.name, self._contract.rule(column.name))
            elif reason := stored.skipped.get(spelling(column.name, stored.skipped) or ""):
                raise UserError(f"Column {column.name!r} cannot be used: {reason}.")
            elif column not in self.optional:
                arrays[column.name] = self.absent(column, table.num_rows, list(stored.columns))
        return arrays

    def _from_frame(self, frame: Any) -> Columns:
        """Reads a pandas DataFrame.

        A column of Python objects may mix types, so it is read as the values of dicts are.
        """
        if not hasattr(frame, "columns"):
            raise UserError(f"Pass a DataFrame, not a {type(frame).__name__}.")
        names = [str(label) for label in frame.columns]
        arrays = []
        already_read = Columns()
        spellings = Spellings(names)
        # A model's column `a.b` may be the field `b` of the frame's column `a`, so it is listed under both names.
        columns_by_prefix: dict[str, list[InputColumn]] = {}
        for column in self.all_columns:
            for prefix in accumulate(folded(column.name).split("."), "{}.{}".format):
                columns_by_prefix.setdefault(prefix, []).append(column)
        name_counts = Counter(names)
        for name, (_, series) in zip(names, frame.items(), strict=True):
            readers = columns_by_prefix.get(folded(name), [])
            exact_readers = [
                column for column in readers if spellings.find(column.name) == name and name_counts[name] == 1
            ]
            arrays.append(pa.nulls(len(frame)))  # a column that the model does not read is never converted
            if exact_readers and series.dtype == object:
                already_read |= {column.name: self.array(series.tolist(), column) for column in exact_readers}
            elif readers:
                try:
                    arrays[-1] = pa.array(densified(series), from_pandas=True)
                except (pa.ArrowException, OverflowError, TypeError) as error:
                    raise UserError(f"Column {name!r} cannot be used: {error}.") from None
        return self._from_arrow(pa.Table.from_arrays(arrays, names=names), already_read)


def _nulls(rows: int, column: InputColumn) -> pa.Array:
    id_type = pa.string() if column.text else pa.int64()
    value_type = pa.float64() if column.kind == "number" else id_type
    return pa.nulls(rows, pa.list_(value_type) if column.listed else value_type)


def _rule_without_contract(values: list[Any], column: InputColumn) -> ColumnRule:
    """Infers a column's rule from its values, for a bundle that was stored without a contract.

    Such a bundle cannot say how lists or decimal commas were written in text, so both are refused.
    """
    has_fractions = False
    for row, value in enumerate(values):
        listed = isinstance(value, list | tuple | np.ndarray)
        if column.listed and not listed and isinstance(value, str | int):
            raise BadValueError(f"expected a list, but found {value!r:.60}.", row)
        for item in value if listed else [value]:
            if column.kind == "number" and isinstance(item, str) and "," in item:
                raise BadValueError(f"{item!r:.60} is not a number.", row)
            is_fraction = isinstance(item, float) and item % 1 > 0
            if column.text and (is_fraction or isinstance(item, bool)):
                raise BadValueError(f"{item!r} must be a string, as this column was text in training.", row)
            has_fractions = has_fractions or is_fraction or (isinstance(item, str) and bool(_FRACTION.fullmatch(item)))
    kind: Any = "text" if column.text else "float" if has_fractions else "integer"
    return ColumnRule.model_construct(
        type=kind, use=column.kind, listed=column.listed, float32=column.float32, nulls=[], padded=column.text
    )


def check_rows(rows: Sequence[Any]) -> None:
    """Checks that every row is a mapping."""
    if set(map(type, rows)) - {dict}:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} must map columns to values, but is {row!r:.60}.")
