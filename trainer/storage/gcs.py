"""Google Cloud Storage. Arrow reads, and Google's client writes."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import IO, Any

import pyarrow.fs

from jagline.configs.common.extras import require_extra
from jagline.configs.common.store_path import ObjectInfo
from jagline.trainer.storage.store import ArrowStore, Versioned, options_of

_CHUNK_BYTES = 32 << 20
# By default Arrow retries for 15 minutes before it reports a failure. This limit is also how long a transfer may stall.
_ATTEMPT_TIME = timedelta(seconds=15)


class GcsStore(ArrowStore):
    has_conditional_writes = True
    has_folders = False

    def __init__(self, uri: str, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        self._options = options_of(filesystem)
        settings = {key: value for key, value in self._options.items() if value}
        settings["retry_time_limit"] = _ATTEMPT_TIME
        super().__init__(uri, pyarrow.fs.GcsFileSystem(**settings), root)

    def list(self, key: str, recursive: bool) -> Sequence[ObjectInfo]:
        """Always lists recursively, since Arrow's listing of one level omits folders without a marker object, such as
        ours.
        """
        objects = super().list(key, recursive=True)
        if recursive:
            return objects
        prefix_length = len(key) + 1 if key else 0
        children = {}
        for info in objects:
            name, slash, _ = info.key[prefix_length:].partition("/")
            child = info.key[:prefix_length] + name
            children[child] = ObjectInfo(child, False, 0, 0) if slash else info
        return [*children.values()]

    @cached_property
    def _bucket(self) -> Any:
        require_extra("gcs", f"Writing to {self.uri}", "google.cloud.storage")
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        options = self._options
        endpoint = options["endpoint_override"]
        client = Client(
            project=None,
            credentials=AnonymousCredentials() if options["anonymous"] else None,
            client_options={"api_endpoint": f"{options['scheme'] or 'https'}://{endpoint}"} if endpoint else None,
        )
        return client.bucket(self._root)

    def _status_of(self, error: Exception) -> int | None:
        library = type(error).__module__
        if library.startswith("google.api_core"):
            return int(getattr(error, "code", None) or 503)
        if library.startswith("google."):
            return 403 if type(error).__name__ in ("DefaultCredentialsError", "RefreshError") else 503
        return super()._status_of(error)

    def _put(self, key: str, content: IO[bytes]) -> None:
        size = content.seek(0, os.SEEK_END)
        self._bucket.blob(key, _CHUNK_BYTES).upload_from_file(content, rewind=True, size=size, retry=None)

    def _delete(self, key: str) -> None:
        self._bucket.blob(key).delete(retry=None)

    def _read_versioned(self, key: str) -> Versioned:
        # The version is read first. If the object then changes, a write that is conditional on it merely fails.
        blob = self._bucket.blob(key)
        blob.reload(retry=None)
        return Versioned(self._bucket.blob(key).download_as_bytes(retry=None), blob.generation, age=0)

    def _write_if(self, key: str, content: bytes, version: Any) -> Any:
        blob = self._bucket.blob(key)
        try:
            blob.upload_from_string(content, if_generation_match=version or 0, retry=None)
        except Exception as error:
            if self._status_of(error) == 412:
                return None
            raise
        return blob.generation
