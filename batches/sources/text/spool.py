"""Parsed cells on disk, by column, so that a text file is parsed once and then read in any order."""

import os
import tempfile
import weakref
from dataclasses import dataclass

import pyarrow as pa

from jagline.batches.sources.files import brief
from jagline.configs.common.errors import UserError

_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


@dataclass(frozen=True, slots=True)
class Stored:
    """Where one block of one column lies: its distinct values, then each row's index into them."""

    offset: int
    values_bytes: int
    indices_bytes: int
    text_bytes: int  # an estimate of the cells' total length


class Spool:
    """The file has no name, so the system frees it however the process ends."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None
        weakref.finalize(self, self._file.close)
        self._size = 0

    def write(self, column: pa.DictionaryArray) -> Stored:
        distinct = len(column.dictionary)
        narrow = pa.uint8() if distinct <= 1 << 8 else pa.uint16() if distinct <= 1 << 16 else pa.int32()
        values, indices = _packed(column.dictionary), _packed(column.indices.cast(narrow))
        try:
            self._file.writelines((values, indices))
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from None
        stored = Stored(self._size, len(values), len(indices), column.dictionary.nbytes * len(column) // distinct)
        self._size += len(values) + len(indices)
        return stored

    def values(self, stored: Stored) -> pa.Array:
        return self._read(stored.offset, stored.values_bytes)

    def indices(self, stored: Stored) -> pa.Array:
        return self._read(stored.offset + stored.values_bytes, stored.indices_bytes)

    def _read(self, offset: int, count: int) -> pa.Array:
        data = os.pread(self._file.fileno(), count, offset)
        return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch().column(0)


def _packed(array: pa.Array) -> bytes:
    batch, sink = pa.RecordBatch.from_arrays([array], names=[""]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _no_room(error: OSError) -> UserError:
    return UserError(
        f"Text data is parsed into a temporary file, which cannot be written: {brief(error)}. "
        "Point TMPDIR at a disk with about as much room as the uncompressed text."
    )
