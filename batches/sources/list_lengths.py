"""The longest list of a Parquet column chunk, from its repetition levels alone.

Arrow decodes a row whole, and a few hundred bytes can stand for a list that fills the memory.
"""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources.limits import MAX_LIST_LENGTH

# From parquet.thrift: the fields of PageHeader, and of DataPageHeader and DataPageHeaderV2.
_PLAIN_SIZE, _STORED_SIZE, _VERSION_1, _VERSION_2 = 2, 3, 5, 8
_LEVEL_ENCODING, _LEVEL_BYTES, _RLE = 4, 6, 3
_CODECS = {"SNAPPY": "snappy", "LZ4": "lz4_raw", "LZ4_RAW": "lz4_raw"}  # those that cannot be read as a stream


def may_explode(chunk: pq.ColumnChunkMetaData, rows: int) -> bool:
    """Whether it holds very many values, at under a bit each."""
    return bool(chunk.num_values - rows > max(4 * MAX_LIST_LENGTH, 8 * chunk.total_compressed_size))


def longest_list(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, max_level: int) -> int:
    """A lower bound, short by a few values at most. What cannot be parsed is left to Arrow's decoder to report."""
    start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
    width, longest, length = max_level.bit_length(), 0, 0
    try:
        for levels in _repetition_levels(io.BytesIO(stream.read_at(chunk.total_compressed_size, start)), chunk):
            runs = io.BytesIO(levels)
            while runs.tell() < len(levels):
                count, packed = divmod(_varint(runs), 2)
                values = runs.read(count * width if packed else 1)
                goes_on = width == 1 and not values.strip(b"\xff") if packed else any(values)  # level 0 starts a row
                length = length + count * (8 if packed else 1) if goes_on else 0
                longest = max(longest, length)
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError, pa.ArrowException):
        pass
    return longest


def _repetition_levels(pages: io.BytesIO, chunk: pq.ColumnChunkMetaData) -> Iterator[bytes]:
    while pages.tell() < chunk.total_compressed_size:
        header = _struct(pages)
        page = pages.read(max(header[_STORED_SIZE], 0))
        if _VERSION_2 in header:
            yield page[: header[_VERSION_2][_LEVEL_BYTES]]
        elif header.get(_VERSION_1, {}).get(_LEVEL_ENCODING) == _RLE:
            plain = pa.BufferReader(page)
            if codec := _CODECS.get(chunk.compression):
                plain = pa.BufferReader(pa.decompress(page, header[_PLAIN_SIZE], codec))
            elif chunk.compression != "UNCOMPRESSED":
                plain = pa.CompressedInputStream(plain, chunk.compression.lower())
            yield plain.read(min(int.from_bytes(plain.read(4), "little"), header[_PLAIN_SIZE]))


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
            stream.read(_varint(stream))
        elif kind == 12:
            fields[number] = _struct(stream)
        elif kind not in (1, 2):  # a boolean lies in the kind itself
            raise ValueError(kind)
    return fields


def _signed(stream: io.BytesIO) -> int:
    zigzag = _varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := stream.read(1)[0]) & 127) << shift
        if byte < 128:
            return value
    raise ValueError(value)
