"""Parsed cells on disk, by column, so that a text file is parsed once and then read in any order."""

import contextlib
import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from jagline.batches.sources.files import brief
from jagline.configs.common.errors import UserError

_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)

# One block of one column: where it starts, the bytes of its distinct values, of each row's index, and of its text.
Stored = list[int]


class Spool:
    """The file has no name, so the system frees it however the processes that hold it end."""

    def __init__(self) -> None:
        self._size = 0

    def fill(self, parse: Callable[[], Any], key: str | None) -> Any:
        """What `parse` returns, as JSON. Of this machine's processes that give one `key`, the first runs it."""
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
                with contextlib.suppress(OSError, ValueError):  # the first has not come yet, or has gone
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
        narrow = pa.uint8() if distinct <= 1 << 8 else pa.uint16() if distinct <= 1 << 16 else pa.int32()
        values = _packed(column.dictionary)
        indices = _packed(column.indices.cast(narrow))
        self._file.writelines((values, indices))
        self._file.flush()
        start = self._size
        self._size = self._size + len(values) + len(indices)
        return [start, len(values), len(indices), column.dictionary.nbytes * len(column) // distinct]

    def values(self, stored: Stored) -> pa.Array:
        return self._read(stored[0], stored[1])

    def indices(self, stored: Stored) -> pa.Array:
        return self._read(stored[0] + stored[1], stored[2])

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
