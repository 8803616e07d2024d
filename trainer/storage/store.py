"""The base class of object stores, which works through Arrow's file systems.

That is enough for reading. Subclasses write with the store's own client, because Arrow has no conditional write and
cannot abort an upload: closing a stream after an error commits what was written so far.
"""

import errno
import io
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs

from jagline.batches.sources.files import brief
from jagline.configs.common.errors import StoreError
from jagline.configs.common.store_path import COPY_BYTES, ObjectInfo
from jagline.trainer.storage.retries import Outage
from jagline.trainer.storage.streams import Download, SpooledUpload

Result = TypeVar("Result")

# Arrow reports every fault as an OSError, so only its wording tells a refusal from an outage.
_MISSING = re.compile(r"NO_SUCH_KEY|BlobNotFound|NOT_FOUND")
_REFUSED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|InvalidAccessKey|SIGNATURE_DOES_NOT|NO_SUCH_BUCKET|ExpiredToken|"
    r"(HTTP status|\]) (301|400|401|403)\b|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|Permission denied"
)


class Versioned(NamedTuple):
    content: bytes
    version: Any  # what a conditional write names this content by
    age: float  # a lower bound on the seconds since it was written, by the store's clock


class ArrowStore:
    """The store behind one location that a user names. It also tracks this process's leases and working folder there.

    `root` is the path in `filesystem` that `uri` stands for.
    """

    has_conditional_writes = False
    has_folders = True  # whether a folder can remain after its last file is deleted

    def __init__(self, uri: str, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        self.uri = uri
        # For the key of each leased folder, this holds a function that raises once the lease is lost.
        self.guards: dict[str, Callable[[], None]] = {}
        # This is set when a job fails. Its guard then stays, since its threads may still write.
        self.is_retired = False
        self.working_root: Path | None = None
        self._filesystem = filesystem
        self._root = root
        self._outage = Outage(uri)

    def info(self, key: str) -> ObjectInfo | None:
        file_info = self._request("read", key, partial(self._filesystem.get_file_info, self._path(key)))
        return None if file_info.type == pyarrow.fs.FileType.NotFound else self._object_info(file_info)

    def list(self, key: str, recursive: bool) -> Sequence[ObjectInfo]:
        selector = pyarrow.fs.FileSelector(self._path(key), allow_not_found=True, recursive=recursive)
        file_info = self._request("list", key, partial(self._filesystem.get_file_info, selector))
        return [self._object_info(entry) for entry in file_info]

    def read(self, key: str) -> bytes:
        def whole() -> bytes:
            with self._filesystem.open_input_file(self._path(key)) as file:
                return bytes(file.read())

        return self._request("read", key, whole)

    def open_for_reading(self, key: str) -> io.RawIOBase:
        file = self._request("read", key, partial(self._filesystem.open_input_file, self._path(key)))

        def read_range(offset: int, length: int) -> memoryview:
            return memoryview(self._request("read", key, partial(file.read_at, length, offset)))

        return Download(file.size(), read_range)

    def open_for_writing(self, key: str) -> io.RawIOBase:
        def send(spool: IO[bytes]) -> None:
            spool.seek(0)
            self._put(key, spool)

        return SpooledUpload(lambda spool: self.change(key, partial(send, spool)))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                self.change(key, partial(self._delete, key))

    def delete_folder(self, key: str) -> None:
        self.delete([info.key for info in self.list(key, recursive=True) if info.is_file])
        if key and self.has_folders and self.info(key):
            self.change(key, partial(self._filesystem.delete_dir, self._path(key)))

    def abort_uploads(self, key: str) -> None:
        """Frees the space of unfinished uploads below this folder, in a store that does not do so by itself."""

    def read_versioned(self, key: str) -> Versioned | None:
        try:
            return self._request("read", key, partial(self._read_versioned, key))
        except FileNotFoundError:
            return None

    def write_if(self, key: str, content: bytes, version: Any) -> Any:
        """Writes the object only if it is at `version`, or only if it does not exist when `version` is None.

        Returns the new version, or None if the condition did not hold.
        """
        return self._request("write", key, partial(self._write_if, key, content, version))

    def change(self, key: str, action: Callable[[], Result]) -> Result:
        """Makes a request that changes the object `key`. Each attempt first checks any lease on its folder."""

        def guarded() -> Result:
            for folder, guard in list(self.guards.items()):
                if not folder or key.startswith(f"{folder}/"):
                    guard()
            return action()

        return self._request("write", key, guarded)

    def _request(self, verb: str, key: str, action: Callable[[], Result]) -> Result:
        """Runs `action`, retrying through outages. A store's error becomes `FileNotFoundError` or `StoreError`."""
        name = f"{self.uri}/{key}".rstrip("/")
        while True:
            try:
                result = action()
            except Exception as error:
                status = self._status_of(error)
                if status is None:
                    raise
                cause = self._cause_of(error)
                if status == 404:
                    self._outage.end()
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
                if status < 500 and status not in (408, 429):
                    raise StoreError(f"Cannot {verb} {name}: {cause}. Check the address and credentials.") from None
                if not self._outage.wait_to_retry(cause):
                    raise StoreError(f"Cannot {verb} {name}, as the store does not answer: {cause}.") from None
            else:
                self._outage.end()
                return result

    def _cause_of(self, error: Exception) -> str:
        return re.sub(r"\?\S+", "", brief(error))  # A URL's query may hold a signature.

    def _status_of(self, error: Exception) -> int | None:
        """Returns the HTTP status that an error amounts to, with 503 for no answer.

        It is None if the store is not the cause.
        """
        if not isinstance(error, OSError | pa.ArrowException):
            return None
        if isinstance(error, FileNotFoundError | IsADirectoryError) or _MISSING.search(str(error)):
            return 404
        return 403 if _REFUSED.search(str(error)) or not isinstance(error, OSError) else 503

    def _put(self, key: str, content: IO[bytes]) -> None:
        """Writes to a temporary name and renames. This suits file systems such as HDFS, whose rename is atomic."""
        folder, _, name = self._path(key).rpartition("/")
        temporary = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.partial"
        self._filesystem.create_dir(folder)
        with self._filesystem.open_output_stream(temporary, compression=None) as file:
            shutil.copyfileobj(content, file, COPY_BYTES)
        self._filesystem.move(temporary, self._path(key))

    def _delete(self, key: str) -> None:
        self._filesystem.delete_file(self._path(key))

    def _read_versioned(self, key: str) -> Versioned:
        raise NotImplementedError

    def _write_if(self, key: str, content: bytes, version: Any) -> Any:
        raise NotImplementedError

    def _path(self, key: str) -> str:
        return posixpath.join(self._root, key) if key else self._root

    def _object_info(self, file_info: pyarrow.fs.FileInfo) -> ObjectInfo:
        key = file_info.path.removeprefix(self._root).strip("/")
        return ObjectInfo(key, file_info.is_file, file_info.size or 0, (file_info.mtime_ns or 0) / 1e9)


def options_of(filesystem: pyarrow.fs.FileSystem) -> dict[str, Any]:
    """Returns the arguments that would rebuild this file system, which hold all that Arrow took from the URI and
    environment.
    """
    return dict(filesystem.__reduce__()[1][0])
