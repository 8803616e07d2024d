"""A small file that grows while a job runs, such as TensorBoard's."""

import io
import threading
from contextlib import suppress
from typing import Any

from jagline.configs.common.errors import StoreError
from jagline.configs.common.store_path import Location, StorePath
from jagline.trainer.storage.retries import without_retries

_UPLOAD_SECONDS = 30


def growing_file(path: Location) -> Any:
    """Opens a new, unbuffered binary file that others can read while it is still being written."""
    path.parent.mkdir(exist_ok=True)
    return _GrowingObject(path) if isinstance(path, StorePath) else path.open("wb", buffering=0)


class _GrowingObject(io.RawIOBase):
    """A file in a store. An object cannot be appended to, so a thread uploads all of it again from time to time.

    An outage therefore never blocks the writer.
    """

    def __init__(self, path: StorePath) -> None:
        self._path = path
        self._content = bytearray()
        self._sent_bytes = 0
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, name="jagline-growing-file", daemon=True)
        self._sender.start()

    def write(self, content: Any) -> int:
        self._content += content
        return len(content)

    def close(self) -> None:
        self._closing.set()
        self._sender.join()
        super().close()

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_UPLOAD_SECONDS)
            if len(self._content) > self._sent_bytes:
                with suppress(StoreError), without_retries():
                    self._sent_bytes = self._path.write_bytes(bytes(self._content))
