"""Writes a large file at little cost to the training that goes on meanwhile."""

import io
import os
from pathlib import Path
from typing import Any

import xxhash

from jagline.configs.common.store_path import Location

_CHUNK_BYTES = 32 << 20


def new_digest(content: bytes = b"") -> xxhash.xxh3_128:
    return xxhash.xxh3_128(content)


class StreamedFile(io.BufferedWriter):
    """Hashes what it writes, and drops each chunk from the page cache once it is on the disk.

    Left in the page cache, a checkpoint would evict the data files. Getting fresh pages also costs more than the copy
    does.
    """

    def __init__(self, path: Location) -> None:
        raw: Any = path.open("wb", buffering=0)
        super().__init__(raw)
        self._has_page_cache = isinstance(path, Path) and hasattr(os, "posix_fadvise")
        self.digest = new_digest()
        self._cached_bytes = 0

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            self.digest.update(chunk)
            self._cached_bytes += super().write(chunk)
            if self._cached_bytes >= _CHUNK_BYTES and self._has_page_cache:
                self.flush()
                os.fdatasync(self.fileno())
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._cached_bytes = 0
        return len(view)
