"""The pages of a Parquet column chunk, for the two jobs that Arrow has no call for."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# From parquet.thrift: the fields of PageHeader, and the encoding of levels.
PLAIN_SIZE = 2
STORED_SIZE = 3
CHECKSUM = 4
VERSION_1 = 5
DICTIONARY = 7
VERSION_2 = 8
RLE = 3
# What cannot be parsed is left to Arrow's decoder to report.
PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError, pa.ArrowException)

Header = dict[int, Any]


def pages(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> Iterator[tuple[Header, bytes]]:
    """Each page's header, by the numbers of its fields, and its bytes as they are stored."""
    start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
    content = io.BytesIO(stream.read_at(chunk.total_compressed_size, start))
    while content.tell() < chunk.total_compressed_size:
        header = _struct(content)
        yield header, content.read(max(header[STORED_SIZE], 0))


def _struct(stream: io.BytesIO) -> dict[int, Any]:
    """Thrift's compact protocol, as far as page headers use it."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := stream.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _signed(stream)
        if kind in (4, 5, 6):
            fields[number] = _signed(stream)
        elif kind == 8:
            stream.read(varint(stream))
        elif kind == 12:
            fields[number] = _struct(stream)
        elif kind in (1, 2):  # a boolean lies in the kind itself
            fields[number] = kind == 1
        else:
            raise ValueError(kind)
    return fields


def _signed(stream: io.BytesIO) -> int:
    zigzag = varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := stream.read(1)[0]) & 127) << shift
        if byte < 128:
            return value
    raise ValueError(value)
