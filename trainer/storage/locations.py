"""Turns a location that a user names into a local path or a path in an object store."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath

LocationLike = str | os.PathLike[str] | StorePath

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_SCHEMES = ("s3", "s3a", "s3n", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")

_opened: dict[object, StorePath] = {}


def location(given: LocationLike) -> Location:
    """Returns a `Path`, or a `StorePath` for a URI.

    The same URI gives the same store, with its connections and leases.
    """
    if isinstance(given, StorePath):
        return given
    if not isinstance(given, str | os.PathLike):
        remedy = " An estimator has `explain`, and `save` writes its bundle." if hasattr(given, "fit") else ""
        raise UserError(f"Expected a path or a URI, and got a {type(given).__name__}.{remedy}")
    text = os.fspath(given)
    uri = _URI.match(text)
    if uri is None:
        return Path(text)
    if uri[1] == "file":
        return Path(unquote(text[uri.end() :].removeprefix("localhost")))
    if uri[1] not in _SCHEMES:
        raise UserError(f"Runs, bundles and outputs cannot lie at {uri[0]}. Name a folder, or s3, gs, abfs or hdfs.")
    cache_key = text, *sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "JAGLINE_")))
    if cache_key not in _opened or getattr(_opened[cache_key].store, "is_retired", False):
        _opened[cache_key] = _open(text)
    return _opened[cache_key]


def shown(given: LocationLike) -> str:
    """Returns a location as the user wrote it, but without any credentials."""
    from jagline.batches.sources.files import redact

    return redact(str(given))


def address_of(path: Location, beside: LocationLike) -> str:
    """Returns the text for `path` in a config or a hint. It has the options of the URI `beside`, but no credentials."""
    _, mark, options = shown(beside).partition("?")
    return f"{path}{mark}{options}" if isinstance(path, StorePath) else str(path)


def _open(uri: str) -> StorePath:
    import pyarrow as pa
    import pyarrow.fs

    from jagline.batches.sources.files import CREDENTIALS, brief, redact
    from jagline.trainer.storage.azure_blobs import AzureStore
    from jagline.trainer.storage.gcs import GcsStore
    from jagline.trainer.storage.retries import Outage
    from jagline.trainer.storage.s3 import S3Store
    from jagline.trainer.storage.store import ArrowStore

    name = redact(uri)
    has_secrets = name != uri
    if (login := CREDENTIALS.match(uri)) and login[3]:
        uri = f"{login[1]}{login[2]}:{quote(unquote(login[3]), safe='')}@{uri[login.end() :]}"
    address, mark, query = re.sub(r"^s3[an]://", "s3://", uri).partition("?")
    scheme, _, authority, *steps = address.split("/")
    steps = [step for step in map(unquote, steps) if step not in ("", ".")]
    if ".." in steps or not (authority or scheme == "hdfs:"):
        raise UserError(f"{name} is not a place in a store. Write it as {scheme}//BUCKET/FOLDER.")
    key = "/".join(steps)
    root_uri = redact(f"{scheme}//{authority}")
    outage = Outage(root_uri)
    while True:
        try:
            filesystem, path = pyarrow.fs.FileSystem.from_uri(f"{scheme}//{authority}/{quote(key)}{mark}{query}")
            break
        except (OSError, ValueError, ImportError, pa.ArrowException) as error:
            # Arrow's message may quote the URI, secrets included.
            cause = "check its options, and percent-encode its credentials" if has_secrets else brief(error)
            if "NETWORK_CONNECTION" not in str(error):
                raise UserError(f"Cannot open {name}: {cause}.") from None
            if not outage.wait_to_retry("its region cannot be looked up"):
                raise StoreError(f"Cannot open {name}, as the store does not answer.") from None
    kind = {"s3": S3Store, "gcs": GcsStore, "abfs": AzureStore}.get(filesystem.type_name, ArrowStore)
    root = path.rstrip("/").removesuffix(key)
    # In this form of URI, the container is the first part of the path.
    if not root and kind is AzureStore and steps:
        root, _, key = key.partition("/")
        root_uri = f"{root_uri}/{root}"
    return StorePath(kind(root_uri, filesystem, root.rstrip("/") or root), key)
