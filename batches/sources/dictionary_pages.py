"""Reads a Parquet column chunk of dictionary-encoded text as the dictionary and indices that the file holds.

Arrow either expands every row to its text or hashes every entry into a new dictionary, and both take longer than all
the encoding that follows. This module reads only the usual layout. Any other goes to Arrow, as does every chunk in a
job that does not use Numba.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources import pages
from jagline.batches.sources.pages import Header

# These come from parquet.thrift: field numbers in the three kinds of page header, and then codes of encodings.
_VALUES = 1
_ENCODING = 2
_LEVEL_ENCODING = 3
_V2_ENCODING = 4
_V2_LEVEL_BYTES = 5
_V2_COMPRESSED = 7
# PLAIN and PLAIN_DICTIONARY
_ENTRY_ENCODINGS = (0, 2)
# PLAIN_DICTIONARY and RLE_DICTIONARY
_INDEX_ENCODINGS = (2, 8)

_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP")
_LARGEST_BYTES = 16 << 20  # This limits both a chunk as stored and a page when decompressed.
_LARGEST_PAGE_ROWS = 1 << 20
_NULL = -1


class DictionaryPages:
    """Reads one column chunk. Like Arrow's reader, it raises `pa.ArrowInvalid` or `OSError` for a damaged file."""

    def __init__(self, stored_pages: list[tuple[Header, bytes]], codec: str, nullable: bool, kind: pa.DataType) -> None:
        self._codec = codec
        self._nullable = nullable
        for header, page in stored_pages:
            if pages.CHECKSUM in header and zlib.crc32(page) != header[pages.CHECKSUM] % 2**32:
                raise pa.ArrowInvalid("a page does not match its checksum")
        self._dictionary = self._entries(*stored_pages[0], kind)
        self._pages: Iterator[tuple[Header, bytes]] = iter(stored_pages[1:])
        self._pending = np.zeros(0, np.int32)

    @classmethod
    def open(
        cls, stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, rows: int, nullable: bool, kind: pa.DataType
    ) -> "DictionaryPages | None":
        """Returns a reader of the chunk, or None if its layout is unusual.

        The column must not be in a list or struct.
        """
        if chunk.physical_type != "BYTE_ARRAY" or chunk.compression not in _CODECS:
            return None
        if not chunk.has_dictionary_page or chunk.total_compressed_size > _LARGEST_BYTES:
            return None
        try:
            stored_pages = list(pages.pages(stream, chunk))
            if not _is_usual([header for header, _ in stored_pages], rows, nullable):
                return None
        except pages.PARSE_ERRORS:
            return None
        return cls(stored_pages, chunk.compression, nullable, kind)

    def read(self, rows: int) -> pa.DictionaryArray:
        """Returns the next `rows` rows."""
        parts = [self._pending]
        available = len(self._pending)
        while available < rows:
            if (page := next(self._pages, None)) is None:
                raise pa.ArrowInvalid("a column has too few rows")
            parts.append(self._indices(*page))
            available += len(parts[-1])
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        indices, self._pending = np.split(joined, [rows])
        validity = None
        if indices.min(initial=0) == _NULL:
            validity = pa.py_buffer(np.packbits(indices != _NULL, bitorder="little"))
            indices = np.maximum(indices, 0)
        coded = pa.Array.from_buffers(pa.int32(), rows, [validity, pa.py_buffer(indices)])
        return pa.DictionaryArray.from_arrays(coded, self._dictionary, safe=False)

    def _decompressed(self, stored: bytes, size: int) -> np.ndarray:
        content = stored if self._codec == "UNCOMPRESSED" else pa.decompress(stored, size, self._codec.lower())
        return np.frombuffer(content, np.uint8)

    def _entries(self, header: Header, page: bytes, kind: pa.DataType) -> pa.Array:
        from jagline.batches.sources import kernels

        content = self._decompressed(page, header[pages.PLAIN_SIZE])
        count = header[pages.DICTIONARY][_VALUES]
        offsets = np.empty(count + 1, np.int32)
        text = np.empty(len(content) + 8, np.uint8)
        if not kernels.split_entries(_words(_padded(content)), len(content), offsets, _words(text)):
            raise pa.ArrowInvalid("a dictionary is cut short")
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text[: offsets[-1]])]
        narrow = pa.string() if kind in (pa.string(), pa.large_string()) else pa.binary()
        return pa.Array.from_buffers(narrow, count, buffers)

    def _indices(self, header: Header, page: bytes) -> np.ndarray:
        """Returns the dictionary index of each of the page's rows, with `_NULL` for a null."""
        if pages.VERSION_1 in header:
            rows = header[pages.VERSION_1][_VALUES]
            content = self._decompressed(page, header[pages.PLAIN_SIZE])
            end = 4 + int.from_bytes(content[:4].tobytes(), "little") if self._nullable else 0
            levels = content[4:end]
            content = content[end:]
        else:
            fields = header[pages.VERSION_2]
            rows = fields[_VALUES]
            end = fields[_V2_LEVEL_BYTES]
            levels, content = np.split(np.frombuffer(page, np.uint8), [end])
            if fields.get(_V2_COMPRESSED, True) and len(content):
                content = self._decompressed(page[end:], header[pages.PLAIN_SIZE] - end)
        present = _unpacked(levels, bits=1, count=rows, limit=2) if self._nullable else None
        count = rows if present is None else int(np.count_nonzero(present))
        bit_width = int(content[0]) if len(content) else 0
        indices = _unpacked(content[1:], bit_width, count, len(self._dictionary))
        if present is None or count == rows:
            return indices
        spread = np.full(rows, _NULL, np.int32)
        spread[present != 0] = indices
        return spread


def _is_usual(headers: list[Header], rows: int, nullable: bool) -> bool:
    """Returns whether a dictionary page comes first, followed by pages of indices for exactly this many rows."""
    dictionary = headers[0][pages.DICTIONARY]
    usual = dictionary[_ENCODING] in _ENTRY_ENCODINGS and 0 <= 4 * dictionary[_VALUES] <= headers[0][pages.PLAIN_SIZE]
    for header in headers[1:]:
        if pages.VERSION_1 in header:
            fields = header[pages.VERSION_1]
            usual &= fields[_ENCODING] in _INDEX_ENCODINGS and (not nullable or fields[_LEVEL_ENCODING] == pages.RLE)
        else:
            fields = header[pages.VERSION_2]
            usual &= fields[_V2_ENCODING] in _INDEX_ENCODINGS
            usual &= 0 <= fields[_V2_LEVEL_BYTES] <= header[pages.PLAIN_SIZE]
        usual &= 0 <= fields[_VALUES] <= _LARGEST_PAGE_ROWS
        rows -= fields[_VALUES]
    sized = all(0 <= header[pages.PLAIN_SIZE] <= _LARGEST_BYTES for header in headers)
    return usual and sized and not rows and all(isinstance(header.get(pages.CHECKSUM, 0), int) for header in headers)


def _unpacked(runs: np.ndarray, bits: int, count: int, limit: int) -> np.ndarray:
    """Decodes `count` numbers, each below `limit`, from Parquet's hybrid of run-length and bit-packed runs."""
    from jagline.batches.sources import kernels

    numbers = np.empty(count, np.uint32)
    if not count:
        return numbers.view(np.int32)
    if bits > 32 or not kernels.unpack_runs(_words(_padded(runs)), len(runs), bits, numbers):
        raise pa.ArrowInvalid("a page is cut short")
    if numbers.max() >= limit:
        raise pa.ArrowInvalid("an index lies outside its dictionary")
    return numbers.view(np.int32)


def _padded(content: np.ndarray) -> np.ndarray:
    return np.concatenate([content, np.zeros(8, np.uint8)])


def _words(padded: np.ndarray) -> np.ndarray:
    """Returns a view whose element n is the 8-byte word that starts at byte n. The bytes must come from `_padded`."""
    return np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
