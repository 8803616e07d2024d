"""Loads an Iceberg table, and reaches the files that its metadata names. Imports pyiceberg."""

import os
from collections.abc import Callable

import pyarrow.fs
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable, Table
from pyiceberg.table.metadata import TableMetadata

from jagline.batches.sources.files import DataFile
from jagline.batches.sources.listing import Store

FileAt = Callable[[str], DataFile]


class _FileIO(PyArrowFileIO):
    """pyiceberg's own would take its endpoint, and even a class to import, from the properties of the table."""

    def __init__(self, file_at: FileAt) -> None:
        super().__init__()
        self._file_at = file_at

    def new_input(self, location: str) -> PyArrowFile:
        file = self._file_at(location)
        return PyArrowFile(location, file.path, file.filesystem or pyarrow.fs.LocalFileSystem())


def read_metadata(store: Store, path: str) -> TableMetadata:
    io = _FileIO(lambda _: store.file(path, {}, named=True))
    return FromInputFile.table_metadata(io.new_input(path))


def from_metadata(store: Store, path: str) -> tuple[Table, FileAt]:
    """Metadata names files by their URIs. A table whose folder was copied or moved is read where it is now."""
    metadata = read_metadata(store, path)
    origin = metadata.location.rstrip("/") + "/"
    folder = os.path.dirname(os.path.dirname(path if store.filesystem else os.path.abspath(path)))
    manifests = [snapshot.manifest_list for snapshot in metadata.snapshots[-1:]]
    is_here = any(
        uri.startswith(origin) and store.kind(os.path.join(folder, uri.removeprefix(origin))) for uri in manifests
    )

    def file_at(uri: str) -> DataFile:
        if is_here and uri.startswith(origin):
            return store.file(os.path.join(folder, uri.removeprefix(origin)), {}, named=True)
        return store.file_at(uri)

    return StaticTable(("table",), metadata, path, _FileIO(file_at), NoopCatalog("none")), file_at


def from_catalog(catalog: str, identifier: str) -> tuple[Table, FileAt]:
    """The catalog is one of pyiceberg's configuration, and it may hand out the credentials for the files."""
    table = load_catalog(catalog).load_table(identifier)
    io = table.io if isinstance(table.io, PyArrowFileIO) else PyArrowFileIO(table.io.properties)

    def file_at(uri: str) -> DataFile:
        scheme, host, path = io.parse_location(uri, io.properties)
        return DataFile(path, path) if scheme == "file" else DataFile(uri, path, io.fs_by_scheme(scheme, host))

    return table, file_at
