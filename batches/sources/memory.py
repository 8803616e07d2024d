"""Rows that are already in memory."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jagline.batches.sources.base import RowGroup, Source, SourceFile
from jagline.batches.sources.connector import Connector, ReadOptions
from jagline.batches.sources.decimals import DecimalSurvey
from jagline.batches.sources.limits import check_columns, check_list_lengths
from jagline.batches.sources.objects import as_table, is_table
from jagline.batches.sources.plain import UNTYPED, layout, one_array, rows_only, stored_values
from jagline.configs.contract import Contract

_PART_ROWS = 1 << 16
_SAMPLED_RUNS = 64
_RUN_ROWS = 256


class Frames(Connector):
    """Opens a DataFrame, a list of dicts, or anything with Arrow's stream interface."""

    @classmethod
    def claims(cls, location: Any) -> bool:
        return is_table(location)

    def open(self, options: ReadOptions) -> Source:
        return MemorySource(self.location, contract=options.contract)


class MemorySource(Source):
    """A source over Arrow data, a DataFrame or a list of dicts.

    Columns are converted to plain types as they are read, so that an Arrow table is never copied whole.
    """

    def __init__(self, table: Any, name: str = "the in-memory table", contract: Contract | None = None) -> None:
        self.name = name
        self.skipped = {}
        self._table = as_table(table, contract or Contract(), self.skipped)
        check_columns(self._table.num_columns, name)
        self.categorical = frozenset(field.name for field in self._table.schema if pa.types.is_dictionary(field.type))
        plain_layout = layout(self._table.schema)
        self.skipped |= plain_layout.skipped
        self._columns = plain_layout.columns
        self._types = {key: column.value_type or self._type_from_values(key) for key, column in self._columns.items()}
        self.schema = pa.schema(
            (key, pa.list_(kind) if self._columns[key].listed else kind) for key, kind in self._types.items()
        )
        rows = self._table.num_rows
        self.row_groups = [
            RowGroup(0, index, start, min(_PART_ROWS, rows - start))
            for index, start in enumerate(range(0, rows, _PART_ROWS))
        ]

    @functools.cached_property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        return [SourceFile(self.name, self.rows, self._fingerprint())]

    @property
    def rows(self) -> int:
        return self._table.num_rows

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        end = row_group.first_row + row_group.rows
        for start in range(row_group.first_row, end, chunk_rows):
            rows = min(chunk_rows, end - start)
            arrays = [self._array(key, start, rows) for key in columns]
            for key, array in zip(columns, arrays, strict=True):
                check_list_lengths(array, key, self.name)
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if columns else rows_only(rows)

    def row_bytes(self, columns: Sequence[str]) -> float:
        fields = {self._columns[key].field for key in columns}
        return max(1.0, sum(self._table.column(field).nbytes for field in fields) / max(1, self.rows))

    def _array(self, key: str, start: int, rows: int) -> pa.Array:
        if key not in self._columns:
            key = self.require(key)
        column = self._columns[key]
        return column.extract(one_array(self._table.column(column.field).slice(start, rows)), self._types[key])

    def _type_from_values(self, key: str) -> pa.DataType:
        column = self._columns[key]
        if pa.types.is_null(column.stored):
            return UNTYPED
        survey = DecimalSurvey()
        for chunk in self._table.column(column.field).chunks:
            survey.add(stored_values(chunk, column.members))
        return survey.type

    def _fingerprint(self) -> str:
        """Returns a hash of the table's shape and of evenly spread runs of rows, whatever its chunks."""
        digest = hashlib.sha256(f"{self.rows} {self.schema}".encode())
        step = max(_RUN_ROWS, self.rows // _SAMPLED_RUNS)
        starts = [*range(0, self.rows, step), max(0, self.rows - _RUN_ROWS)]
        for key in self._columns:
            _digest_values(digest, pa.concat_arrays([self._array(key, start, _RUN_ROWS) for start in starts]))
        return digest.hexdigest()[:32]


def _digest_values(digest: Any, array: pa.Array) -> None:
    digest.update(array.is_null().to_numpy(zero_copy_only=False).tobytes())
    array = array.drop_null()
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        _digest_values(digest, array.value_lengths())
        _digest_values(digest, array.flatten())
    elif pa.types.is_primitive(array.type):
        digest.update(array.to_numpy(zero_copy_only=False).tobytes())
    else:
        digest.update(b"\0".join(array.cast(pa.large_binary()).to_pylist()))
