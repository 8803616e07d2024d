"""A column chunk of dictionary-encoded text, as the dictionary and the indices that the file holds.

Arrow either spells out every row or hashes every entry into a dictionary of its own, and both take longer than all of
the encoding that follows. This reads only the usual layout. Any other goes to Arrow, as all do in a job without Numba.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources import pages
from jagline.batches.sources.pages import Header

# From parquet.thrift: the fields of the three kinds of page header, and the encodings.
_VALUES = 1
_ENCODING = 2
_LEVEL_ENCODING = 3
_V2_ENCODING = 4
_V2_LEVEL_BYTES = 5
_V2_COMPRESSED = 7
_ENTRY_ENCODINGS = (0, 2)
_INDEX_ENCODINGS = (2, 8)

_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP")
_LARGEST_BYTES = 16 << 20  # of a chunk as it is stored, and of a page
_LARGEST_PAGE_ROWS = 1 << 20
_NULL = -1


class DictionaryPages:
    """Raises `pa.ArrowInvalid` or `OSError` for damage, as Arrow's reader does."""

    def __init__(self, found: list[tuple[Header, bytes]], codec: str, nullable: bool, kind: pa.DataType) -> None:
        self._codec = codec
        self._nullable = nullable
        for header, page in found:
            if pages.CHECKSUM in header and zlib.crc32(page) != header[pages.CHECKSUM] % 2**32:
                raise pa.ArrowInvalid("a page does not match its checksum")
        self._dictionary = self._entries(*found[0], kind)
        self._pages: Iterator[tuple[Header, bytes]] = iter(found[1:])
        self._pending = np.zeros(0, np.int32)

    @classmethod
    def open(
        cls, stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, rows: int, nullable: bool, kind: pa.DataType
    ) -> "DictionaryPages | None":
        """For a column that is no list and lies in no struct. None if the chunk has another layout."""
        if chunk.physical_type != "BYTE_ARRAY" or chunk.compression not in _CODECS:
            return None
        if not chunk.has_dictionary_page or chunk.total_compressed_size > _LARGEST_BYTES:
            return None
        try:
            found = list(pages.pages(stream, chunk))
            if not _is_usual([header for header, _ in found], rows, nullable):
                return None
        except pages.PARSE_ERRORS:
            return None
        return cls(found, chunk.compression, nullable, kind)

    def read(self, rows: int) -> pa.DictionaryArray:
        """The next rows."""
        parts = [self._pending]
        held = len(self._pending)
        while held < rows:
            if (page := next(self._pages, None)) is None:
                raise pa.ArrowInvalid("a column has too few rows")
            parts.append(self._indices(*page))
            held += len(parts[-1])
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        indices, self._pending = np.split(joined, [rows])
        validity = None
        if indices.min(initial=0) == _NULL:
            validity = pa.py_buffer(np.packbits(indices != _NULL, bitorder="little"))
            indices = np.maximum(indices, 0)
        coded = pa.Array.from_buffers(pa.int32(), rows, [validity, pa.py_buffer(indices)])
        return pa.DictionaryArray.from_arrays(coded, self._dictionary, safe=False)

    def _plain(self, stored: bytes, size: int) -> np.ndarray:
        content = stored if self._codec == "UNCOMPRESSED" else pa.decompress(stored, size, self._codec.lower())
        return np.frombuffer(content, np.uint8)

    def _entries(self, header: Header, page: bytes, kind: pa.DataType) -> pa.Array:
        from jagline.batches.sources import kernels

        content = self._plain(page, header[pages.PLAIN_SIZE])
        count = header[pages.DICTIONARY][_VALUES]
        offsets = np.empty(count + 1, np.int32)
        text = np.empty(len(content) + 8, np.uint8)
        if not kernels.split_entries(_words(_padded(content)), len(content), offsets, _words(text)):
            raise pa.ArrowInvalid("a dictionary is cut short")
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text[: offsets[-1]])]
        narrow = pa.string() if kind in (pa.string(), pa.large_string()) else pa.binary()
        return pa.Array.from_buffers(narrow, count, buffers)

    def _indices(self, header: Header, page: bytes) -> np.ndarray:
        """One for each of the page's rows, and `_NULL` for a null."""
        if pages.VERSION_1 in header:
            rows = header[pages.VERSION_1][_VALUES]
            content = self._plain(page, header[pages.PLAIN_SIZE])
            end = 4 + int.from_bytes(content[:4].tobytes(), "little") if self._nullable else 0
            levels = content[4:end]
            content = content[end:]
        else:
            fields = header[pages.VERSION_2]
            rows = fields[_VALUES]
            end = fields[_V2_LEVEL_BYTES]
            levels, content = np.split(np.frombuffer(page, np.uint8), [end])
            if fields.get(_V2_COMPRESSED, True) and len(content):
                content = self._plain(page[end:], header[pages.PLAIN_SIZE] - end)
        present = _unpacked(levels, 1, rows, 2) if self._nullable else None
        count = rows if present is None else int(np.count_nonzero(present))
        indices = _unpacked(content[1:], int(content[0]) if len(content) else 0, count, len(self._dictionary))
        if present is None or count == rows:
            return indices
        spread = np.full(rows, _NULL, np.int32)
        spread[present != 0] = indices
        return spread


def _is_usual(headers: list[Header], rows: int, nullable: bool) -> bool:
    """Whether a dictionary comes first, and then pages of indices for exactly these rows."""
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
    """`count` numbers below `limit`, from Parquet's hybrid of repeated and bit-packed runs."""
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
    """The 8-byte word that starts at each byte, up to the start of the padding."""
    return np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
