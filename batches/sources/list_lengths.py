"""Finds the longest list of a Parquet column chunk from its repetition levels alone.

Arrow decodes a row whole, and a few hundred stored bytes can expand to a list that fills the memory.
"""

import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources import pages
from jagline.batches.sources.limits import MAX_LIST_LENGTH

# These are field numbers from parquet.thrift, of DataPageHeader and of DataPageHeaderV2.
_LEVEL_ENCODING = 4
_LEVEL_BYTES = 6
# These codecs cannot be read as a stream.
_CODECS = {"SNAPPY": "snappy", "LZ4": "lz4_raw", "LZ4_RAW": "lz4_raw"}


def may_explode(chunk: pq.ColumnChunkMetaData, rows: int) -> bool:
    """Returns whether the chunk holds very many values, stored at less than one bit each."""
    return bool(chunk.num_values - rows > max(4 * MAX_LIST_LENGTH, 8 * chunk.total_compressed_size))


def longest_list(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, max_level: int) -> int:
    """Returns the length of the chunk's longest list. The result may be too low by a few values."""
    width = max_level.bit_length()
    longest = 0
    length = 0
    try:
        for levels in _repetition_levels(stream, chunk):
            runs = io.BytesIO(levels)
            while runs.tell() < len(levels):
                count, packed = divmod(pages.varint(runs), 2)
                values = runs.read(count * width if packed else 1)
                # Level 0 starts a new row, so a list continues only through runs that have no such level.
                if packed:
                    continues = width == 1 and not values.strip(b"\xff")
                    count *= 8
                else:
                    continues = any(values)
                length = length + count if continues else 0
                longest = max(longest, length)
    except pages.PARSE_ERRORS:
        pass
    return longest


def _repetition_levels(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> Iterator[bytes]:
    for header, page in pages.pages(stream, chunk):
        if pages.VERSION_2 in header:
            yield page[: header[pages.VERSION_2][_LEVEL_BYTES]]
        elif header.get(pages.VERSION_1, {}).get(_LEVEL_ENCODING) == pages.RLE:
            plain = pa.BufferReader(page)
            if codec := _CODECS.get(chunk.compression):
                plain = pa.BufferReader(pa.decompress(page, header[pages.PLAIN_SIZE], codec))
            elif chunk.compression != "UNCOMPRESSED":
                plain = pa.CompressedInputStream(plain, chunk.compression.lower())
            yield plain.read(min(int.from_bytes(plain.read(4), "little"), header[pages.PLAIN_SIZE]))
