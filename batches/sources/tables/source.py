"""Reads one snapshot of a table: its Parquet files under the table's schema, without the rows that it has deleted."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.sources.base import Source
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.files import DataFile, brief
from jagline.batches.sources.limits import check_columns
from jagline.batches.sources.parquet import ParquetSource
from jagline.batches.sources.plain import UNTYPED, Column, layout, plain_table
from jagline.batches.sources.subset import Kept, SubsetSource
from jagline.batches.sources.tables.projection import Naming, stored_columns
from jagline.configs.common.errors import UserError
from jagline.configs.section import Spellings

if TYPE_CHECKING:
    from jagline.batches.sources.condition import Condition

_CHOICE = re.compile(r"(?s)(.*)#(version|snapshot)=([^#]*)")
_STRINGS = (pa.string(), pa.large_string())
_TEXT = (*_STRINGS, pa.binary(), pa.large_binary())


@dataclass
class TableFile:
    file: DataFile
    # For a column that the file does not store, all its rows have this value: the partition's, or the column's default.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    deleted: Callable[[], np.ndarray] | None = None  # gives the positions of its deleted rows


def split_choice(location: str) -> tuple[str, dict[str, str]]:
    """Splits `table#version=3` into the table's location and the user's choice of snapshot, `{"version": "3"}`."""
    match = _CHOICE.fullmatch(location)
    return (match[1], {match[2]: match[3]}) if match else (location, {})


@contextmanager
def client_errors(action: str) -> Iterator[None]:
    """Turns a client library's errors into `UserError`. They raise many types for a damaged or unreachable table."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot {action}: {brief(error)}.") from None


def may_match(
    condition: "Condition | None", schema: pa.Schema, file_count: int, bounds: Callable[[pa.Field], Bounds | None]
) -> list[int]:
    """Returns the numbers of the files that the table's statistics cannot rule out.

    `bounds` returns the statistics of a top-level column.
    """
    if condition is None:
        return list(range(file_count))
    spellings = Spellings(schema.names)
    plain_bounds = {}
    for name in condition.columns:
        column = spellings.find(name)
        if (
            column
            and not pa.types.is_decimal(schema.field(column).type)
            and (stored_bounds := bounds(schema.field(column)))
        ):
            low, high = plain_table(pa.table({"low": stored_bounds.low, "high": stored_bounds.high})).columns
            plain_bounds[name] = Bounds(low, high, stored_bounds.complete)
    return list(map(int, np.flatnonzero(condition.judge(plain_bounds, file_count).some)))


def open_table(name: str, schema: pa.Schema, naming: Naming, files: Sequence[TableFile]) -> Source:
    """Returns a source over these files of a table. `naming` says how to find the fields of `schema` in a file."""
    try:
        source = _TableSource(name, schema, naming, files)
    except UserError:
        if gone := next((entry.file for entry in files if not entry.file.exists()), None):
            raise UserError(
                f"{gone.name} is gone, although this snapshot of {name} holds it. A vacuum, or expiring snapshots, "
                "deletes such files. Start a new run, with train.warm_start to keep the weights of an earlier one."
            ) from None
        raise
    if not any(entry.deleted for entry in files):
        return source
    kept: list[Kept] = []
    for number, row_groups in groupby(source.row_groups, lambda row_group: row_group.file):
        marks = np.ones(source.files[number].rows, bool)
        if deleted := files[number].deleted:
            with client_errors(f"tell which rows of {files[number].file.name} are deleted"):
                marks[deleted()] = False
        kept += [Kept(group, marks[group.first_row : group.first_row + group.rows]) for group in row_groups]
    return SubsetSource(source, kept)


class _TableSource(ParquetSource):
    def __init__(self, name: str, schema: pa.Schema, naming: Naming, files: Sequence[TableFile]) -> None:
        self._table_schema = schema
        self._naming = naming
        self._table_files = files
        super().__init__(name, [entry.file for entry in files])

    def _find_columns(self, text_columns: Collection[str]) -> dict[str, pa.DataType]:
        check_columns(len(self._table_schema), self.name)
        wanted = layout(self._table_schema)
        self.skipped |= wanted.skipped
        by_schema: dict[bytes, dict[str, Column]] = {}
        for number, (entry, footer) in enumerate(zip(self._table_files, self._footers, strict=True)):
            stored = footer.schema.remove_metadata().serialize().to_pybytes()
            if stored not in by_schema:
                by_schema[stored] = stored_columns(self._table_schema, footer.schema, self._naming, entry.file.name)
            self._columns[number] = by_schema[stored]
        types = {}
        for key, column in wanted.columns.items():
            files_with_column = {number for number, columns in self._columns.items() if key in columns}
            constants = self._constant_values(key, column, files_with_column)
            kind = self._value_type(key, column, files_with_column, constants)
            self._value_types[key] = kind
            types[key] = pa.list_(kind) if column.listed else kind
            if constants is not None:
                self._constants[key] = column.extract(constants, kind)
        return types

    def _constant_values(self, key: str, column: Column, files_with_column: set[int]) -> pa.Array | None:
        """Returns each file's constant for the top-level column, or None if all files store `key` and need none."""
        if len(files_with_column) == len(self._table_files):
            return None
        values = [entry.constants.get(column.field) for entry in self._table_files]
        kind = self._table_schema.field(column.field).type
        return pa.array(values, kind) if any(value is not None for value in values) else pa.nulls(len(values), kind)

    def _value_type(
        self, key: str, column: Column, files_with_column: set[int], constants: pa.Array | None
    ) -> pa.DataType:
        stored = {self._columns[number][key].stored for number in files_with_column}
        if column.value_type in _TEXT and len(stored) == 1 and stored <= {*_TEXT}:
            is_string = column.value_type in _STRINGS
            if is_string == (stored <= {*_STRINGS}):
                # Keeping the files' offset width avoids a cast, and lets the column be read as a dictionary.
                return stored.pop()
        if column.value_type or not pa.types.is_decimal(column.stored):
            return column.value_type or UNTYPED
        if all(map(pa.types.is_decimal, stored)) and (constants is None or constants.null_count == len(constants)):
            return self._survey_decimals(key, files_with_column) if files_with_column else pa.float64()
        return pa.float64() if column.stored.scale else pa.int64()
