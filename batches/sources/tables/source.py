"""One snapshot of a table: its Parquet files under the table's schema, less the rows that it has deleted."""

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
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


@dataclass
class TableFile:
    file: DataFile
    # By column, the value of all rows in a file that does not store it: its partition's, or the column's default.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    deleted: Callable[[], np.ndarray] | None = None  # gives the positions of its deleted rows


def split_choice(location: str) -> tuple[str, dict[str, str]]:
    """`table#version=3` as the table's location, and the snapshot that the user has chosen."""
    match = _CHOICE.fullmatch(location)
    return (match[1], {match[2]: match[3]}) if match else (location, {})


@contextmanager
def client_errors(action: str) -> Iterator[None]:
    """The clients raise many types, their dependencies' among them, for a table that is damaged or out of reach."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot {action}: {brief(error)}.") from None


def may_match(
    condition: "Condition | None", schema: pa.Schema, files: int, bounds: Callable[[pa.Field], Bounds | None]
) -> list[int]:
    """The files that the table's own statistics cannot rule out. `bounds` gives those of a top-level column."""
    if condition is None:
        return list(range(files))
    spellings = Spellings(schema.names)
    found = {}
    for name in condition.columns:
        column = spellings.find(name)
        if column and not pa.types.is_decimal(schema.field(column).type) and (known := bounds(schema.field(column))):
            low, high = plain_table(pa.table({"low": known.low, "high": known.high})).columns
            found[name] = Bounds(low, high, known.complete)
    return list(map(int, np.flatnonzero(condition.judge(found, files).some)))


def open_table(name: str, schema: pa.Schema, naming: Naming, files: Sequence[TableFile]) -> Source:
    """`name` is the table's location, and `schema` its own. `naming` finds that schema's fields in a file."""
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
            if (stored := footer.schema.remove_metadata().serialize().to_pybytes()) not in by_schema:
                by_schema[stored] = stored_columns(self._table_schema, footer.schema, self._naming, entry.file.name)
            self._columns[number] = by_schema[stored]
        types = {}
        for key, column in wanted.columns.items():
            holders = {number for number, found in self._columns.items() if key in found}
            constants = self._constant_values(key, column, holders)
            self._value_types[key] = kind = self._value_type(key, column, holders, constants)
            types[key] = pa.list_(kind) if column.listed else kind
            if constants is not None:
                self._constants[key] = column.extract(constants, kind)
        return types

    def _constant_values(self, key: str, column: Column, holders: set[int]) -> pa.Array | None:
        """The top-level column's value for each file that does not store `key`. None if all of them do."""
        if len(holders) == len(self._table_files):
            return None
        values = [entry.constants.get(column.field) for entry in self._table_files]
        kind = self._table_schema.field(column.field).type
        return pa.array(values, kind) if any(value is not None for value in values) else pa.nulls(len(values), kind)

    def _value_type(self, key: str, column: Column, holders: set[int], constants: pa.Array | None) -> pa.DataType:
        stored = {self._columns[number][key].stored for number in holders}
        if column.value_type in _TEXT and len(stored) == 1 and stored <= {*_TEXT}:
            is_string = column.value_type in _TEXT[:2]
            if is_string == (stored <= {*_TEXT[:2]}):  # the files' own width needs no cast, and keeps dictionaries
                return stored.pop()
        if column.value_type or not pa.types.is_decimal(column.stored):
            return column.value_type or UNTYPED
        if all(map(pa.types.is_decimal, stored)) and (constants is None or constants.null_count == len(constants)):
            return self._survey_decimals(key, holders) if holders else pa.float64()
        return pa.float64() if column.stored.scale else pa.int64()
