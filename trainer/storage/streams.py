"""Python file objects that read and write objects in a store."""

import io
import tempfile
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

_BLOCK_BYTES = 1 << 20
_CACHED_BLOCKS = 4
_SPOOLED_IN_MEMORY = 8 << 20


class Download(io.RawIOBase):
    """Reads an object through `read_range(offset, length)`.

    Small reads share a few cached blocks, because torch seeks back and forth within each stored tensor.
    """

    def __init__(self, size: int, read_range: Callable[[int, int], memoryview]) -> None:
        self._size = size
        self._read_range = read_range
        self._position = 0
        self._block = lru_cache(_CACHED_BLOCKS)(lambda start: read_range(start, min(_BLOCK_BYTES, size - start)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        wanted = max(min(len(target), self._size - self._position), 0)
        done = 0
        while done < wanted:
            if wanted - done >= _BLOCK_BYTES:
                part = self._read_range(self._position, wanted - done)
            else:
                offset = self._position % _BLOCK_BYTES
                part = self._block(self._position - offset)[offset : offset + wanted - done]
            if not part:  # The object has been replaced by a shorter one.
                break
            target[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done


class Upload(io.RawIOBase):
    """Writes an object, which appears when this is closed.

    It does not appear if a write failed or the `with` block raised.
    """

    def __init__(self) -> None:
        self._size = 0
        self._failed = False

    def _take(self, content: memoryview) -> None:
        raise NotImplementedError

    def _commit(self) -> None:
        raise NotImplementedError

    def _clean_up(self) -> None:
        """Frees resources. It is called last, whether or not the object was committed."""

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        view = memoryview(content)
        try:
            if view.nbytes:
                self._take(view.cast("B"))
        except BaseException:
            self._failed = True
            raise
        self._size += view.nbytes
        return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        try:
            if not self._failed:
                self._commit()
        finally:
            super().close()
            self._clean_up()

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._failed |= kind is not None
        self.close()


class SpooledUpload(Upload):
    """Collects the object in a temporary file, so that a failed upload can be made again from its start."""

    def __init__(self, send: Callable[[IO[bytes]], None]) -> None:
        super().__init__()
        self._send = send
        self._spool = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115 (closed in _clean_up)

    def _take(self, content: memoryview) -> None:
        self._spool.write(content)

    def _commit(self) -> None:
        self._send(self._spool)

    def _clean_up(self) -> None:
        self._spool.close()
