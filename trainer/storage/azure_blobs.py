"""Azure Blob Storage and Data Lake Storage. Arrow reads, and Azure's client writes."""

import os
from functools import cached_property
from typing import IO, Any

from jagline.configs.common.extras import require_extra
from jagline.trainer.storage.store import ArrowStore, Versioned, options_of

_BLOCK_BYTES = 16 << 20


class AzureStore(ArrowStore):
    has_conditional_writes = True

    @cached_property
    def _service(self) -> Any:
        require_extra("azure", f"Writing to {self.uri}", "azure.storage.blob", "azure.identity")
        from azure.core.credentials import AzureSasCredential
        from azure.identity import ClientSecretCredential, DefaultAzureCredential
        from azure.storage.blob import BlobServiceClient

        options = options_of(self._filesystem)
        account = options["account_name"]
        authority = options["blob_storage_authority"]
        address = account + authority if authority.startswith(".") else f"{authority}/{account}"
        credential: Any
        if options["account_key"]:
            credential = {"account_name": account, "account_key": options["account_key"]}
        elif options.get("client_secret"):
            credential = ClientSecretCredential(options["tenant_id"], options["client_id"], options["client_secret"])
        elif options.get("sas_token"):
            credential = AzureSasCredential(options["sas_token"])
        else:
            credential = DefaultAzureCredential()
        return BlobServiceClient(
            f"{options['blob_storage_scheme']}://{address}",
            credential,
            retry_total=0,
            max_single_put_size=_BLOCK_BYTES,
            max_block_size=_BLOCK_BYTES,
        )

    def _blob(self, key: str) -> Any:
        return self._service.get_blob_client(*self._path(key).split("/", 1))

    def _status_of(self, error: Exception) -> int | None:
        if not type(error).__module__.startswith("azure."):
            return super()._status_of(error)
        if getattr(error, "error_code", None) == "ContainerNotFound":
            return 400
        is_refused = type(error).__name__ in ("ClientAuthenticationError", "CredentialUnavailableError")
        return int(getattr(error, "status_code", None) or (403 if is_refused else 503))

    def _put(self, key: str, content: IO[bytes]) -> None:
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        self._blob(key).upload_blob(content, length=size, overwrite=True)

    def _delete(self, key: str) -> None:
        self._blob(key).delete_blob()

    def _read_versioned(self, key: str) -> Versioned:
        download = self._blob(key).download_blob()
        return Versioned(download.readall(), download.properties.etag, age=0)

    def _write_if(self, key: str, content: bytes, version: Any) -> Any:
        blob = self._blob(key)
        from azure.core import MatchConditions

        condition = {"etag": version, "match_condition": MatchConditions.IfNotModified} if version else {}
        try:
            return blob.upload_blob(content, overwrite=bool(version), **condition)["etag"]
        except Exception as error:
            if self._status_of(error) in (404, 409, 412):
                return None
            raise
