"""Keeps parsed cells on disk by column, so that a text file is parsed once and can then be read in any order."""

import contextlib
import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from jagline.batches.sources.files import brief
from jagline.configs.common.errors import UserError

_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Stored(NamedTuple):
    """Where one block of one column is in the spool. Its distinct values come first, and then each row's index."""

    start: int
    value_bytes: int
    index_bytes: int
    text_bytes: int  # an estimate of the size of all its rows' text


class Spool:
    """A temporary file of column blocks. It has no name, so the system frees it however its processes end."""

    def __init__(self) -> None:
        self._size = 0

    def fill(self, parse: Callable[[], Any], key: str | None) -> Any:
        """Calls `parse`, which writes to the spool, and returns its result after a round trip through JSON.

        Of the processes on this machine that give the same `key`, only the first calls `parse`. It leaves the result in
        a note, from which the others also learn how to open its spool.
        """
        try:
            if key is None:
                self._hold(tempfile.TemporaryFile())  # noqa: SIM115
                return json.loads(json.dumps(parse()))
            path = os.path.join(tempfile.gettempdir(), f"jagline-{os.getuid()}-{key}")
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as note:
                if os.fstat(note.fileno()).st_uid != os.getuid():
                    return self.fill(parse, None)
                fcntl.flock(note, fcntl.LOCK_EX)
                weakref.finalize(self, _remove, path)
                # These arise if no process has parsed yet, or if the one that did has ended.
                with contextlib.suppress(OSError, ValueError):
                    link, identity, parsed = json.load(note)
                    if self._hold(open(link, "rb")) == identity:  # noqa: SIM115
                        return parsed
                parsed = self.fill(parse, None)
                note.seek(0)
                note.truncate()
                json.dump([f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._identity(), parsed], note)
                return parsed
        except OSError as error:
            raise _no_room(error) from None

    def write(self, column: pa.DictionaryArray) -> Stored:
        distinct = len(column.dictionary)
        if distinct <= 1 << 8:
            index_type = pa.uint8()
        elif distinct <= 1 << 16:
            index_type = pa.uint16()
        else:
            index_type = pa.int32()
        values = _packed(column.dictionary)
        indices = _packed(column.indices.cast(index_type))
        self._file.writelines((values, indices))
        self._file.flush()
        start = self._size
        self._size += len(values) + len(indices)
        return Stored(start, len(values), len(indices), column.dictionary.nbytes * len(column) // distinct)

    def values(self, stored: Stored) -> pa.Array:
        return self._read(stored.start, stored.value_bytes)

    def indices(self, stored: Stored) -> pa.Array:
        return self._read(stored.start + stored.value_bytes, stored.index_bytes)

    def _hold(self, file: Any) -> list[int]:
        self._file = file
        weakref.finalize(self, file.close)
        return self._identity()

    def _identity(self) -> list[int]:
        status = os.fstat(self._file.fileno())
        return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns]

    def _read(self, offset: int, count: int) -> pa.Array:
        data = os.pread(self._file.fileno(), count, offset)
        return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch().column(0)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _packed(array: pa.Array) -> bytes:
    batch = pa.RecordBatch.from_arrays([array], names=[""])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _no_room(error: OSError) -> UserError:
    return UserError(
        f"Text data is parsed into a temporary file, which cannot be written: {brief(error)}. "
        "Point TMPDIR at a disk with about as much room as the uncompressed text."
    )
