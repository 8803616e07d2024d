"""A Parquet file's footer, parsed once, and what can be learnt from it without decoding rows."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources.files import DataFile, brief
from jagline.batches.sources.limits import MAX_FOOTER_BYTES, check_columns
from jagline.configs.common.errors import UserError

# Spark writes dates that overflow nanoseconds. Extension types are off because only their storage is used.
READER_OPTIONS = {"coerce_int96_timestamp_unit": "us", "arrow_extensions_enabled": False}
DECODE_ERRORS = (OSError, pa.ArrowException, UnicodeError, OverflowError)


class ValueRange(NamedTuple):
    low: Any  # None if unknown, as is `high`
    high: Any
    complete: bool  # whether it is known that no value is missing


_UNKNOWN_RANGE = ValueRange(None, None, False)


@dataclass(frozen=True)
class Footer:
    metadata: Any  # None for a file of no bytes
    schema: pa.Schema
    group_rows: list[int]

    def chunk(self, group: int, leaf: int) -> pq.ColumnChunkMetaData:
        """Returns a column chunk's metadata. Start to decode the chunk before calling this.

        If the entry is damaged, Arrow raises when decoding, but here it aborts the process.
        """
        return self.metadata.row_group(group).column(leaf)

    def value_range(self, group: int, leaf: int, kind: pa.DataType) -> ValueRange:
        """Returns a column chunk's least and greatest value, in a form that Arrow accepts for the type `kind`."""
        chunk = self.chunk(group, leaf)
        if chunk.physical_type != self.metadata.schema.column(leaf).physical_type:
            return _UNKNOWN_RANGE
        stats = chunk.statistics
        if stats is None or not stats.has_min_max:
            return _UNKNOWN_RANGE
        # Parquet's statistics do not count NaN as missing.
        complete = stats.has_null_count and stats.null_count == 0 and not pa.types.is_floating(kind)
        if pa.types.is_temporal(kind):
            return ValueRange(stats.min_raw, stats.max_raw, complete)
        try:
            return ValueRange(stats.min, stats.max, complete)
        except UnicodeError:  # The writer has truncated the statistic in the middle of a character.
            return _UNKNOWN_RANGE

    def decimal_range(self, group: int, leaf: int) -> tuple[Decimal, Decimal] | None:
        chunk = self.chunk(group, leaf)
        if chunk.physical_type != self.metadata.schema.column(leaf).physical_type:
            return None
        stats = chunk.statistics
        if stats is not None and stats.has_null_count and stats.null_count == chunk.num_values:
            return Decimal(0), Decimal(0)
        usable = stats is not None and stats.has_min_max and isinstance(stats.min, Decimal)
        return (stats.min, stats.max) if usable else None


def read_footer(file: DataFile) -> Footer:
    try:
        with file.open() as stream:
            if stream.size() == 0 and not file.named:
                file.check_may_be_empty()
                file.remember(stream)
                return Footer(None, pa.schema([]), [])
            length = _footer_length(file, stream)
            file.remember(stream, length)
            reader = pq.ParquetReader()
            reader.open(pa.BufferReader(stream.read_at(length, file.size - length)), **READER_OPTIONS)
        metadata = reader.metadata
        check_columns(metadata.num_columns, file.name)
        group_rows = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        schema = reader.schema_arrow
        schema.names  # noqa: B018 (fails here if a name is not UTF-8)
    except DECODE_ERRORS as error:
        raise _damaged(file, brief(error)) from None
    if any(rows < 0 for rows in group_rows) or sum(group_rows) != metadata.num_rows:
        raise _damaged(file, "its row counts contradict each other")
    return Footer(metadata, schema, group_rows)


def _footer_length(file: DataFile, stream: pa.NativeFile) -> int:
    size = stream.size()
    tail = stream.read_at(8, size - 8) if size >= 12 else b""
    if tail.endswith(b"PARE"):
        raise UserError(f"{file.name} is encrypted Parquet, which jagline does not read. Write a decrypted copy.")
    if not tail.endswith(b"PAR1"):
        if size and stream.read_at(24, 0).startswith(b"version https://git-lfs"):
            raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        raise _damaged(file, "it has no footer, so it is cut short, still being written, or in another format")
    length = int.from_bytes(tail[:4], "little") + 8
    if length > min(size, MAX_FOOTER_BYTES):
        raise _damaged(file, f"it claims a footer of {length:,} bytes")
    return length


def _damaged(file: DataFile, reason: str) -> UserError:
    return UserError(f"{file.name} is not readable Parquet: {reason}. Write or copy it again, or leave it out.")
