"""Reads the raw pages of a Parquet column chunk, for `dictionary_pages.py` and `list_lengths.py`. Arrow cannot."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# These come from parquet.thrift: the field numbers of PageHeader, and the code of the encoding of levels.
PLAIN_SIZE = 2
STORED_SIZE = 3
CHECKSUM = 4
VERSION_1 = 5
DICTIONARY = 7
VERSION_2 = 8
RLE = 3
# Callers catch these and leave the chunk to Arrow's decoder, which reports the damage.
PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError, pa.ArrowException)
# These are type codes of Thrift's compact protocol. A boolean's value is part of its code.
_TRUE = 1
_FALSE = 2
_INTEGERS = (4, 5, 6)
_BINARY = 8
_STRUCT = 12

Header = dict[int, Any]


def pages(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> Iterator[tuple[Header, bytes]]:
    """Yields each page's header, keyed by field number, and its bytes as they are stored."""
    start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
    content = io.BytesIO(stream.read_at(chunk.total_compressed_size, start))
    while content.tell() < chunk.total_compressed_size:
        header = _struct(content)
        yield header, content.read(max(header[STORED_SIZE], 0))


def _struct(stream: io.BytesIO) -> dict[int, Any]:
    """Reads a struct in Thrift's compact protocol. Only the types that page headers use are supported."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := stream.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _signed(stream)
        if kind in _INTEGERS:
            fields[number] = _signed(stream)
        elif kind == _BINARY:
            stream.read(varint(stream))
        elif kind == _STRUCT:
            fields[number] = _struct(stream)
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            raise ValueError(kind)
    return fields


def _signed(stream: io.BytesIO) -> int:
    zigzag = varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError(value)
