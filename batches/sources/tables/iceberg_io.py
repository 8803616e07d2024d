"""Loads an Iceberg table, and finds the files that its metadata names. This module imports pyiceberg."""

import os
from collections.abc import Callable
from typing import NamedTuple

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


class OpenedTable(NamedTuple):
    table: Table
    file_at: FileAt  # returns the file behind a URI in the table's metadata


class _FileIO(PyArrowFileIO):
    """Reads through our file systems.

    pyiceberg's default takes its endpoint, and even a class to import, from the table's properties.
    """

    def __init__(self, file_at: FileAt) -> None:
        super().__init__()
        self._file_at = file_at

    def new_input(self, location: str) -> PyArrowFile:
        file = self._file_at(location)
        return PyArrowFile(location, file.path, file.filesystem or pyarrow.fs.LocalFileSystem())


def read_metadata(store: Store, path: str) -> TableMetadata:
    io = _FileIO(lambda _: store.file(path, {}, named=True))
    return FromInputFile.table_metadata(io.new_input(path))


def from_metadata(store: Store, path: str) -> OpenedTable:
    """Opens a table from a metadata file.

    Metadata names files by absolute URIs. If the table's folder was copied or moved, they are read from where it is
    now.
    """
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

    return OpenedTable(StaticTable(("table",), metadata, path, _FileIO(file_at), NoopCatalog("none")), file_at)


def from_catalog(catalog: str, identifier: str) -> OpenedTable:
    """Opens a table through a catalog from pyiceberg's configuration, which may also supply credentials
    for the files.
    """
    table = load_catalog(catalog).load_table(identifier)
    io = table.io if isinstance(table.io, PyArrowFileIO) else PyArrowFileIO(table.io.properties)

    def file_at(uri: str) -> DataFile:
        scheme, host, path = io.parse_location(uri, io.properties)
        return DataFile(path, path) if scheme == "file" else DataFile(uri, path, io.fs_by_scheme(scheme, host))

    return OpenedTable(table, file_at)
