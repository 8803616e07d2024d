"""S3 and the stores that speak its protocol. Arrow reads, and boto3 writes."""

import io
import re
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import pyarrow.fs

from jagline.configs.common.errors import StoreError
from jagline.configs.common.extras import require_extra
from jagline.trainer.storage.retries import without_retries
from jagline.trainer.storage.store import ArrowStore, Versioned, options_of
from jagline.trainer.storage.streams import Upload

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 60
_PART_BYTES = 8 << 20
_PARTS_OF_ONE_SIZE = 500  # An upload may have at most 10,000 parts, so they get larger after each this many.
_PARTS_IN_FLIGHT = 4
_KEYS_PER_DELETE = 1000
_STATUS_OF_CODE = {"RequestTimeout": 408, "ConditionalRequestConflict": 429, "NoSuchBucket": 400, "NotImplemented": 400}


class S3Store(ArrowStore):
    has_conditional_writes = True
    has_folders = False

    def __init__(self, uri: str, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        self._options = options_of(filesystem)
        settings = {key: value for key, value in self._options.items() if value and key != "proxy_options"}
        settings |= {"connect_timeout": _CONNECT_SECONDS, "request_timeout": _SILENT_SECONDS}
        no_retries = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
        super().__init__(uri, pyarrow.fs.S3FileSystem(**settings, retry_strategy=no_retries), root)
        self._client: Any = None
        self._making_client = threading.Lock()

    def open_for_writing(self, key: str) -> io.RawIOBase:
        return _MultipartUpload(self, key)

    def delete(self, keys: Sequence[str]) -> None:
        if len(keys) == 1:
            return self.change(keys[0], partial(self._delete, keys[0]))
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            objects = {"Objects": [{"Key": key} for key in keys[start : start + _KEYS_PER_DELETE]], "Quiet": True}
            answer = self.change(keys[start], partial(self.call, "delete_objects", Delete=objects))
            # Deleting a key by itself retries it, or raises with the cause.
            for failure in answer.get("Errors", []):
                self.delete([failure["Key"]])

    def abort_uploads(self, key: str) -> None:
        prefix = f"{key}/".lstrip("/")
        # Not every role may list uploads. Cleaning up is then left to the bucket's lifecycle rule.
        with suppress(StoreError, FileNotFoundError):
            response = self._request("list", key, partial(self.call, "list_multipart_uploads", Prefix=prefix))
            for upload in response.get("Uploads", []):
                names = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                self.change(upload["Key"], partial(self.call, "abort_multipart_upload", **names))

    def call(self, operation: str, **arguments: Any) -> Any:
        """Makes one attempt at an operation on the bucket."""
        with self._making_client:
            self._client = self._client or self._new_client()
        return getattr(self._client, operation)(Bucket=self._root, **arguments)

    def _new_client(self) -> Any:
        """Returns a boto3 client for the same endpoint and credentials that Arrow reads with."""
        require_extra("s3", f"Writing to {self.uri}", "boto3")
        import boto3
        from botocore.config import Config

        options = self._options
        endpoint = options["endpoint_override"]
        config = Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_SILENT_SECONDS,
            retries={"total_max_attempts": 1},
            ignore_configured_endpoint_urls=True,
            request_checksum_calculation="when_required",  # The signature already covers the content.
            s3={"addressing_style": "path" if endpoint and not options["force_virtual_addressing"] else "auto"},
        )
        return boto3.Session().client(
            "s3",
            region_name=self._filesystem.region or None,
            endpoint_url=(endpoint if "://" in endpoint else f"{options['scheme']}://{endpoint}") if endpoint else None,
            aws_access_key_id=options["access_key"],
            aws_secret_access_key=options["secret_key"],
            aws_session_token=options["session_token"] or None,
            verify=options.get("tls_ca_file_path") or None,
            config=config,
        )

    def _cause_of(self, error: Exception) -> str:
        """Extracts the store's own short message from the long one that Arrow or boto3 wraps around it."""
        cause = super()._cause_of(error)
        if arrow := re.search(r"AWS Error (.*?) during", str(error)):
            return arrow[1].replace("NETWORK_CONNECTION", "no connection").replace("ACCESS_DENIED", "access denied")
        return re.sub(r"An error occurred \((\w+)\) when calling [^:]*(: \d+\))?:", r"\1:", cause)

    def _status_of(self, error: Exception) -> int | None:
        errors = sys.modules.get("botocore.exceptions")
        if errors and isinstance(error, errors.ClientError):
            code = error.response.get("Error", {}).get("Code")
            return int(_STATUS_OF_CODE.get(code) or error.response["ResponseMetadata"]["HTTPStatusCode"])
        if errors and isinstance(error, errors.BotoCoreError):
            is_outage = isinstance(error, errors.ConnectionError | errors.HTTPClientError | errors.IncompleteReadError)
            return 503 if is_outage and not isinstance(error, errors.SSLError) else 403
        return super()._status_of(error)

    def _delete(self, key: str) -> None:
        self.call("delete_object", Key=key)

    def _read_versioned(self, key: str) -> Versioned:
        response = self.call("get_object", Key=key)
        now = response["ResponseMetadata"]["HTTPHeaders"].get("date")
        # Both times are in whole seconds, so a second is taken off to be sure.
        age = (parsedate_to_datetime(now) - response["LastModified"]).total_seconds() - 1 if now else 0
        return Versioned(response["Body"].read(), response["ETag"], max(age, 0))

    def _write_if(self, key: str, content: bytes, version: Any) -> Any:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            return self.call("put_object", Key=key, Body=content, **condition)["ETag"]
        except Exception as error:
            if self._status_of(error) in (404, 412):
                return None
            raise


class _MultipartUpload(Upload):
    """Uploads an object in parts. Only the few parts under way are in memory, and each is retried separately."""

    def __init__(self, store: S3Store, key: str) -> None:
        super().__init__()
        self._store = store
        self._key = key
        self._part = bytearray()
        self._id: str | None = None  # the upload's ID, while the store holds parts that are not committed
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "jagline-upload")
        self._under_way: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def _take(self, content: memoryview) -> None:
        while content:
            size = _PART_BYTES * (1 + len(self._sent) // _PARTS_OF_ONE_SIZE)
            room = size - len(self._part)
            self._part += content[:room]
            content = content[room:]
            if len(self._part) >= size:
                self._send_part()

    def _send_part(self) -> None:
        self._id = self._id or self._change("create_multipart_upload")["UploadId"]
        if len(self._under_way) == _PARTS_IN_FLIGHT:
            self._sent.append(self._under_way.popleft().result())
        number = len(self._sent) + len(self._under_way) + 1

        def send(part: bytearray) -> dict[str, Any]:
            answer = self._change("upload_part", UploadId=self._id, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        self._under_way.append(self._senders.submit(send, self._part))
        self._part = bytearray()

    def _commit(self) -> None:
        if self._id is None:
            self._change("put_object", Body=self._part)
            return
        if self._part:
            self._send_part()
        parts = [*self._sent, *(part.result() for part in self._under_way)]
        try:
            self._change("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        except FileNotFoundError:
            # Either an earlier attempt completed the upload and its answer was lost, or someone has aborted it.
            info = self._store.info(self._key)
            if info is None or info.st_size != self.tell():
                raise
        self._id = None

    def _clean_up(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        if self._id is not None:
            with suppress(StoreError, FileNotFoundError), without_retries():
                self._change("abort_multipart_upload", UploadId=self._id)

    def _change(self, operation: str, **arguments: Any) -> Any:
        return self._store.change(self._key, partial(self._store.call, operation, Key=self._key, **arguments))
