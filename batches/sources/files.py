"""A data file on a local disk or in an object store, with a check that it has not changed since it was opened."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa
import pyarrow.fs

from jagline.configs.common.errors import UserError

_SAMPLES = 4
_SAMPLE_BYTES = 16 << 10
_REMOTE_THREADS = 16
# This matches `scheme://user:secret@`, and captures the three parts. A secret key may contain a raw slash. HDFS has a
# port after its colon, and Azure a container before its @.
CREDENTIALS = re.compile(r"^([\w+.-]+://)(?!(?<=hdfs://)[^/@]*:\d+/)(?:([^/@:]*):([^@]*(?:@[^/@?]*)*)|[^/@:]*)@")
_SECRET_OPTION = re.compile(r"(?i)[^=]*(secret|token|passw|key|credential)[^=]*=|sig(nature)?=|x-amz-")
# Hive leaves a file of no bytes for an empty bucket. Spark and Hadoop do so for an empty part of text data.
_EMPTY_PART = re.compile(r"\d{6}_\d+(_copy_\d+)?|part-(?!.*\.(parquet|orc)$).*")

Result = TypeVar("Result")


def redact(uri: str) -> str:
    """Returns `uri` without its user name, password and secret options. Anything that is not a URI is unchanged."""
    if "://" not in uri:
        return uri
    if re.match(r"abfss?://[^:/@]*@", uri) is None:
        uri = CREDENTIALS.sub(r"\1", uri)
    address, mark, query = uri.partition("?")
    options = [option for option in query.split("&") if not _SECRET_OPTION.match(option)]
    return address + mark + "&".join(options) if options else address


def brief(error: BaseException) -> str:
    """Returns a library's error message as one short, printable line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return "".join(char if char.isprintable() else "?" for char in text[:240]).rstrip(".")


class _WatchedStream(io.RawIOBase):
    """Records whether a read failed. A decoder reports a failed read in the same way as damaged bytes."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream
        self.failed = False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._stream.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        try:
            return bytes(self._stream.read(size))
        except Exception:
            self.failed = True
            raise


@dataclass
class DataFile:
    name: str  # for messages, so it has no credentials
    path: str
    filesystem: pyarrow.fs.FileSystem | None = None  # None for the local disk
    partition: dict[str, str | None] = field(default_factory=dict)  # from `key=value` folders
    named: bool = True  # whether the user named this very file, rather than a folder or pattern that holds it
    size: int = 0
    fingerprint: str = ""
    # the size and times of change, which are cheaper to compare than the fingerprint
    _stamp: tuple[int, ...] = ()
    _tail_bytes: int = 0

    def open(self) -> pa.NativeFile:
        try:
            if self.filesystem is None:
                return pa.OSFile(os.fsencode(self.path))
            return self.filesystem.open_input_file(self.path)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"Cannot open {self.name}: {brief(error)}.") from None

    def exists(self) -> bool:
        return bool(self._current_stamp())

    def check_may_be_empty(self) -> None:
        """Raises for a file that is empty, unless it is named like the empty parts that Hive and Spark leave."""
        if self.named or not _EMPTY_PART.fullmatch(os.path.basename(self.name)):
            raise UserError(f"{self.name} is empty, as a failed write leaves a file. Write it again, or leave it out.")

    def head(self, count: int) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    def rule_out_outage(self, error: BaseException, decode: Callable[[pa.NativeFile], Iterable[object]]) -> None:
        """Raises `UserError` if `error` came from an outage of the store, and returns if the file is damaged.

        The file counts as damaged only if `decode` fails again although every read succeeds.
        """
        if self.filesystem is None:
            return
        with self.open() as stream:
            watched = _WatchedStream(stream)
            decoded = False
            source = pa.PythonFile(watched, "r")
            with suppress(OSError, type(error)):
                decoded = all(True for _ in decode(source))
        if decoded or watched.failed:
            raise UserError(
                f"Cannot reach {self.name}: {brief(error)}. Once the store is back, run the same command again."
            ) from None

    def remember(self, stream: pa.NativeFile, tail_bytes: int = 0) -> None:
        """Records the file's fingerprint, a hash of its size, a few evenly spread samples, and
        its last `tail_bytes`.
        """
        self._stamp = self._current_stamp()
        self._tail_bytes = tail_bytes
        self.size = stream.size()
        self.fingerprint = self._digest(stream)

    def check_unchanged(self) -> None:
        stamp = self._current_stamp()
        if stamp == self._stamp:
            return
        if stamp:
            with self.open() as stream:
                if stream.size() == self.size and self._digest(stream) == self.fingerprint:
                    self._stamp = stamp
                    return
        raise UserError(
            f"{self.name} {'changed' if stamp else 'disappeared'} after it was opened. "
            "Work on files that nothing else is writing, and start again."
        )

    def _current_stamp(self) -> tuple[int, ...]:
        """Returns the file's size and times of change, or an empty tuple if it does not exist."""
        try:
            if self.filesystem is None:
                status = os.stat(self.path)
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            info = self.filesystem.get_file_info(self.path)
        except FileNotFoundError:
            return ()
        except OSError as error:
            raise UserError(f"Cannot reach {self.name}: {brief(error)}.") from None
        return (info.size, info.mtime_ns) if info.is_file else ()

    def _digest(self, stream: pa.NativeFile) -> str:
        size = self.size
        digest = hashlib.sha256(f"{size} {list(self.partition.items())}".encode())
        if size <= 2 * _SAMPLES * _SAMPLE_BYTES:
            ranges = [(size, 0)]
        else:
            tail = min(size, self._tail_bytes + _SAMPLE_BYTES)
            ranges = [(_SAMPLE_BYTES, size * index // _SAMPLES) for index in range(_SAMPLES)] + [(tail, size - tail)]
        for count, offset in ranges:
            digest.update(stream.read_at(count, offset) if count else b"")
        return digest.hexdigest()[:32]


def for_each(action: Callable[[DataFile], Result], files: Iterable[DataFile]) -> list[Result]:
    """Applies `action` to every file, and returns the results in order. Requests to an object store run in parallel."""
    files = list(files)
    if len(files) < 2 or all(file.filesystem is None for file in files):
        return [action(file) for file in files]
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        return list(pool.map(action, files))
