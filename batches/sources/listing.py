"""Lists the files that a path, folder, glob or URI stands for, in natural order."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs

from jagline.batches.sources.files import CREDENTIALS, DataFile, brief, redact
from jagline.configs.common.errors import UserError, suggestion

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
DELTA_LOG = "_delta_log"
ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")


def list_files(location: str) -> list[DataFile]:
    with _listing(location) as store:
        return sorted(_find(store), key=lambda file: (natural_order(file.path), file.path))


def has_folder(location: str, name: str) -> bool:
    with _listing(location) as store:
        # A user who may read one object of a store may have no right to ask for anything below it.
        return store.is_folder(store.path) and store.is_folder(os.path.join(store.path, name))


def iceberg_metadata(location: str) -> list[str]:
    """Returns the names of the metadata files if the location is an Iceberg table's folder, and else nothing."""
    with _listing(location) as store:
        return _iceberg_metadata(store, store.path) if store.is_folder(store.path) else []


def store_of(location: str) -> "Store":
    if not location.strip() or "\0" in location:
        raise UserError(f"{location!r} is not a data location. Give a file, a folder, a glob or a URI.")
    return _Remote(location) if _URI.match(location) and not location.startswith("file://") else _Local(location)


@contextmanager
def _listing(location: str) -> Iterator["Store"]:
    store = store_of(location)
    try:
        yield store
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot list {store.name}: {brief(error)}.") from None


class _Local:
    """A location on the local disk. `_Remote` has the same methods."""

    filesystem = None

    def __init__(self, location: str) -> None:
        self.name = location
        if location.startswith("file://"):
            location = unquote(location.removeprefix("file://").removeprefix("localhost"))
        self.path = os.path.expanduser(location)

    def kind(self, path: str) -> str | None:
        path = path or "."
        if os.path.isdir(path):
            return "folder"
        if os.path.exists(path) and not os.path.isfile(path):
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        return "file" if os.path.lexists(path) else None

    def children(self, path: str) -> list[tuple[str, bool]]:
        """Returns the name of each entry of a folder, and whether it is a folder too."""
        with os.scandir(path or ".") as entries:
            usable = [entry for entry in entries if entry.is_dir() or entry.is_file() or entry.is_symlink()]
        real_folder = os.path.join(os.path.realpath(path), "")
        return [
            (entry.name, entry.is_dir())
            for entry in usable
            # A link to this folder or one above it would make the walk endless.
            if not (entry.is_symlink() and real_folder.startswith(os.path.join(os.path.realpath(entry), "")))
        ]

    def file(self, path: str, partition: dict[str, str | None], named: bool) -> DataFile:
        return DataFile(path, os.path.abspath(path), None, partition, named)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def file_at(self, uri: str) -> DataFile:
        """Returns the file that a table's metadata names, by a path or by a URI that is not percent-encoded."""
        if _URI.match(uri) and not uri.startswith("file://"):
            return _store_at("/".join(uri.split("/")[:3])).file_at(uri)
        return self.file(re.sub(r"^file:(//(localhost)?(?=/))?", "", uri), {}, named=True)


class _Remote:
    """A location in an object store or HDFS, reached through one of Arrow's file systems."""

    def __init__(self, location: str) -> None:
        self.name = redact(location)
        self._scheme = location.partition("://")[0]
        if self._scheme in ("http", "https", "ftp"):
            raise UserError(f"{self.name} is a web address. Download the file, or give its s3:// or gs:// URI.")
        if self._scheme in ("kafka", "flight", "flight+tls"):
            raise UserError(f"{self.name} is a stream, which only `train` takes, as its --data. Give files or a table.")
        if (login := CREDENTIALS.match(location)) and login[3]:
            location = f"{login[1]}{login[2]}:{quote(unquote(login[3]), safe='')}@{location[login.end() :]}"
        address, mark, query = location.partition("?") if re.search(r"\?\w+=", location) else (location, "", "")
        address = re.sub(r"^s3[an]://", "s3://", address)
        address = re.sub(r"[ ?\[\]#]|%(?![0-9A-Fa-f]{2})", lambda match: f"%{ord(match[0]):02X}", address)
        try:
            self.filesystem, self.path = pyarrow.fs.FileSystem.from_uri(address + mark + query)
        except (OSError, ValueError, ImportError, pa.ArrowException) as error:
            # Arrow's message may quote the URI, secrets included.
            reason = brief(error) if self.name == location else "check its scheme, and percent-encode its credentials"
            raise UserError(f"Cannot open {self.name}: {reason}.") from None

    def kind(self, path: str) -> str | None:
        file_type = self.filesystem.get_file_info(path).type
        return {pyarrow.fs.FileType.File: "file", pyarrow.fs.FileType.Directory: "folder"}.get(file_type)

    def children(self, path: str) -> list[tuple[str, bool]]:
        # When it lists one level of GCS, Arrow leaves out folders without a marker object, and most have none.
        selector = pyarrow.fs.FileSelector(path, recursive=self.filesystem.type_name == "gcs")
        is_folder = {}
        for info in self.filesystem.get_file_info(selector):
            inside = info.path.removeprefix(path).strip("/") if selector.recursive else info.base_name
            name, slash, _ = inside.partition("/")
            is_folder[name] = bool(slash) or not info.is_file
        return list(is_folder.items())

    def file(self, path: str, partition: dict[str, str | None], named: bool) -> DataFile:
        return DataFile(f"{self._scheme}://{path}", path, self.filesystem, partition, named)

    def is_folder(self, path: str) -> bool:
        return self.kind(path) == "folder"

    def file_at(self, uri: str) -> DataFile:
        """Returns the file that a table's metadata names, by a URI that is not percent-encoded.

        It must be in the same kind of store as the table.
        """
        scheme, _, rest = uri.partition("://")
        if scheme[:2] != self._scheme[:2]:  # s3a is the same store as s3, and abfss the same as abfs.
            raise UserError(f"The table {self.name} has a file in another store: {redact(uri)}.")
        host, _, path = rest.partition("/")
        root = "" if scheme in ("hdfs", "viewfs") else host.partition("@")[0]  # a bucket, or Azure's container
        return self.file(f"{root}/{path}", {}, named=True)


Store = _Local | _Remote
_store_at = cache(_Remote)


def _find(store: Store) -> Iterator[DataFile]:
    path = store.path
    kind = store.kind(path)
    if kind == "file":
        yield store.file(path, _partition(os.path.dirname(path), path), named=True)
        return
    if kind == "folder":
        root = path
        paths = list(_walk(store, path))
    elif wildcard := _WILDCARD.search(path):
        root = os.path.dirname(path[: wildcard.start()])
        steps = [step for step in path[len(root) :].split("/") if step]
        paths = list(dict.fromkeys(_match(store, root, steps))) if store.kind(root) == "folder" else []
        if not paths:
            raise UserError(f"No file matches {store.name}. Check the pattern and the working directory.")
    else:
        folder, name = os.path.split(path.rstrip("/"))
        local = store.filesystem is None and store.kind(folder) == "folder"
        hint = suggestion(name, sorted(child for child, _ in store.children(folder))) if local else ""
        raise UserError(f"{store.name} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")
    _check_outside_tables(store, root)
    for file in paths:
        yield store.file(file, _partition(root, file), named=False)


def _check_outside_tables(store: Store, folder: str) -> None:
    """Refuses a folder inside a Delta or Iceberg table, since its files may hold rows that the table has deleted."""
    folder = folder.rstrip("/") if store.filesystem else os.path.abspath(folder)
    while "=" in os.path.basename(folder):
        folder = os.path.dirname(folder)
    log_folder = os.path.join(folder, DELTA_LOG)
    try:
        in_delta = store.is_folder(log_folder)
        in_iceberg = os.path.basename(folder) == "data" and _iceberg_metadata(store, os.path.dirname(folder))
    except OSError as error:
        # The user's rights may end at the folder that they gave.
        if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
            return
        raise
    if in_delta and _has_removals(store, log_folder):
        raise _table_refusal(store, "a Delta", folder)
    if in_iceberg:
        raise _table_refusal(store, "an Iceberg", os.path.dirname(folder))


def _iceberg_metadata(store: Store, folder: str) -> list[str]:
    metadata = os.path.join(folder, "metadata")
    names = [name for name, _ in store.children(metadata)] if store.is_folder(metadata) else []
    return [name for name in names if ICEBERG_METADATA.search(name) and not name.startswith(".")]


def _table_refusal(store: Store, kind: str, folder: str) -> UserError:
    return UserError(
        f"{store.name} has files of {kind} table, which may include deleted and replaced rows. Give that table's "
        f"folder, {store.file(folder, {}, named=False).name}, by itself, and choose among its rows with data.where."
    )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _walk(store: Store, folder: str) -> Iterator[str]:
    for name, is_folder in store.children(folder):
        path = os.path.join(folder, name)
        if name == ".hoodie":
            raise UserError(
                f"{store.name} holds a Hudi table, whose files may include deleted and replaced rows. Export it to "
                "Parquet or, if it was only ever appended to, name its files with a glob."
            )
        if ICEBERG_METADATA.search(name):
            raise _table_refusal(store, "an Iceberg", os.path.dirname(folder))
        if name == DELTA_LOG and _has_removals(store, path):
            raise _table_refusal(store, "a Delta", folder)
        if not _is_hidden(name):
            yield from _walk(store, path) if is_folder else [path]


def _has_removals(store: Store, log_folder: str) -> bool:
    """Returns whether a Delta table may have removed files, so that it differs from all the Parquet in its folder."""
    for name, is_folder in store.children(log_folder):
        if ".checkpoint." in name:
            return True
        if name.endswith(".json") and not is_folder:
            with store.file(os.path.join(log_folder, name), {}, named=False).open() as stream:
                if b'"remove"' in stream.read():
                    return True
    return False


def _match(store: Store, folder: str, steps: list[str]) -> Iterator[str]:
    """Yields the files below `folder` that match a glob, which is given as its parts between slashes."""
    if not steps:
        yield from _walk(store, folder)
        return
    step = steps[0]
    rest = steps[1:]
    if step == "**":
        yield from _match(store, folder, rest)
    for name, is_folder in store.children(folder):
        path = os.path.join(folder, name)
        if (_is_hidden(name) and name[0] != step[0]) or not (name == step or fnmatch.fnmatchcase(name, step)):
            continue
        if is_folder:
            yield from _match(store, path, steps if step == "**" else rest)
        elif not rest:
            yield path


def _partition(root: str, path: str) -> dict[str, str | None]:
    """Returns the values of the `key=value` folders above a file.

    Those that `root` itself ends in count too, so that one day's folder has the same columns as the folder of all days.
    """
    above = root.rstrip("/").split("/")
    start = len(above)
    while start and "=" in above[start - 1]:
        start -= 1
    pairs = (step.partition("=") for step in above[start:] + path[len(root) :].split("/")[:-1])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, mark, value in pairs if key and mark}


def natural_order(path: str) -> list[list[str | int]]:
    """Returns a sort key under which `part-2` comes before `part-10`."""
    return [
        [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", step))]
        for step in path.split("/")
    ]
