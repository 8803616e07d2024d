"""Iceberg tables, through the `pyiceberg` package."""

import os
import re
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.sources.base import Source
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.connector import Connector, ReadOptions, Snapshot
from jagline.batches.sources.files import DataFile, redact
from jagline.batches.sources.listing import ICEBERG_METADATA, iceberg_metadata, natural_order, store_of
from jagline.batches.sources.tables.projection import FIELD_ID, FieldIdentity
from jagline.batches.sources.tables.source import TableFile, client_errors, may_match, open_table, split_choice
from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra

if TYPE_CHECKING:
    from pyiceberg.manifest import DataFile as Entry
    from pyiceberg.schema import Schema
    from pyiceberg.table import FileScanTask, Table

    from jagline.batches.sources.tables.iceberg_io import OpenedTable

_SCHEME = "iceberg://"
_NO_SNAPSHOT = -1  # stands for the snapshot of a table that nothing has been written to


class Iceberg(Connector):
    """Opens a table's folder, one of its metadata files, or `iceberg://CATALOG/NAMESPACE.TABLE`.

    `TABLE#snapshot=ID` chooses a snapshot. The name of a tag or a branch may stand in place of the ID.
    """

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root, self._choice = split_choice(location)
        self._name = redact(self._root)
        self._action = f"read the Iceberg table {self._name}"
        require_extra("iceberg", f"{self._name} is an Iceberg table, and reading it", "pyiceberg")
        if "version" in self._choice:
            raise UserError(f"An Iceberg table has snapshots, not versions. Write {self._name}#snapshot=ID.")

    @classmethod
    def claims(cls, location: Any) -> bool:
        if not isinstance(location, str):
            return False
        root = split_choice(location)[0]
        return bool(ICEBERG_METADATA.search(root.partition("?")[0]) or iceberg_metadata(root))

    @property
    def identity(self) -> str:
        return str(self._opened.table.metadata.table_uuid)

    def newest(self) -> Snapshot | None:
        """Returns the current snapshot and schema.

        Both are pinned, as a column can be added or renamed without a snapshot.
        """
        metadata = self._opened.table.metadata
        snapshot = _NO_SNAPSHOT if metadata.current_snapshot_id is None else metadata.current_snapshot_id
        return None if self._choice else {"snapshot": snapshot, "schema": metadata.current_schema_id}

    def open(self, options: ReadOptions) -> Source:
        from pyiceberg.io.pyarrow import schema_to_pyarrow

        table, data_file = self._opened
        snapshot_id, schema = self._snapshot_and_schema(options.snapshot)
        with client_errors(self._action):
            arrow_schema = schema_to_pyarrow(schema)
            tasks = [] if snapshot_id == _NO_SNAPSHOT else self._tasks(snapshot_id)
            partitions = [_partition_values(table, task.file) for task in tasks]
            bounds = partial(_bounds, schema, [task.file for task in tasks], partitions)
            defaults = {column.field_id: column.initial_default for column in schema.fields}
            deletes = cache(lambda path, file_format: _deleted_positions(data_file(path), file_format))
            files = []
            for number in may_match(options.condition, arrow_schema, len(tasks), bounds):
                task = tasks[number]
                values = {key: value for key, value in (defaults | partitions[number]).items() if value is not None}
                constants = {
                    field.name: _scalars([values[column.field_id]], field.type)[0]
                    for column, field in zip(schema.fields, arrow_schema, strict=True)
                    if column.field_id in values
                }
                deleted = partial(_positions_in, task, deletes) if task.delete_files else None
                files.append(TableFile(data_file(task.file.file_path), constants, deleted))
            names = _mapped_names(table)

        def naming(field: pa.Field) -> FieldIdentity:
            field_id = field.metadata[FIELD_ID]
            return FieldIdentity(field_id, None if names is None else names.get(int(field_id), []))

        return open_table(self._name, arrow_schema, naming, files)

    @cached_property
    def _opened(self) -> "OpenedTable":
        from jagline.batches.sources.tables import iceberg_io

        with client_errors(self._action):
            if self._root.startswith(_SCHEME):
                catalog, _, identifier = self._root.removeprefix(_SCHEME).partition("/")
                if not catalog or not identifier:
                    raise UserError(f"{self._name} names no table. Write iceberg://CATALOG/NAMESPACE.TABLE.")
                return iceberg_io.from_catalog(catalog, identifier.strip("/").replace("/", "."))
            store = store_of(self._root)
            if ICEBERG_METADATA.search(store.path):
                return iceberg_io.from_metadata(store, store.path)
            return iceberg_io.from_metadata(store, self._newest_metadata())

    def _newest_metadata(self) -> str:
        """Returns the metadata file with the highest number, which is the best guess at the last commit without a
        catalog.
        """
        from jagline.batches.sources.tables.iceberg_io import read_metadata

        store = store_of(self._root)
        numbered: dict[int, list[str]] = {}
        for name in sorted(iceberg_metadata(self._root)):
            number = re.match(r"v?(\d+)[-.]", name)
            numbered.setdefault(int(number[1]) if number else -1, []).append(os.path.join(store.path, "metadata", name))
        newest = numbered[max(numbered)]
        # A table that was dropped and created again leaves a second series of files with the same numbers.
        same_number = next((paths for _, paths in sorted(numbered.items()) if len(paths) > 1), [])
        if len(newest) > 1 or len({read_metadata(store, path).table_uuid for path in same_number}) > 1:
            rivals = " and ".join(map(os.path.basename, (newest if len(newest) > 1 else same_number)[:2]))
            raise UserError(
                f"Only the catalog knows which metadata of {self._name} is current, as it has both {rivals}. "
                "Name the table as iceberg://CATALOG/NAMESPACE.TABLE, or give the metadata file itself."
            )
        return newest[0]

    def _snapshot_and_schema(self, pinned: Snapshot | None) -> tuple[int, "Schema"]:
        table = self._opened.table
        schemas = table.schemas()
        if name := self._choice.get("snapshot"):
            snapshot = table.snapshot_by_name(name) or (table.snapshot_by_id(int(name)) if name.isdecimal() else None)
            if snapshot is None:
                raise UserError(f"The Iceberg table {self._name} has no snapshot, tag or branch {name!r}.")
            return snapshot.snapshot_id, table.schema() if snapshot.schema_id is None else schemas[snapshot.schema_id]
        if self._choice:
            raise UserError(f"{redact(self.location)} names no snapshot. Write {self._name}#snapshot=ID.")
        pinned = pinned or self.newest() or {}
        is_there = pinned["snapshot"] == _NO_SNAPSHOT or table.snapshot_by_id(pinned["snapshot"])
        if not is_there or pinned["schema"] not in schemas:
            raise UserError(
                f"The run reads snapshot {pinned['snapshot']} of {self._name}, which has expired. Start a new run, "
                "with train.warm_start to keep these weights."
            )
        return pinned["snapshot"], schemas[pinned["schema"]]

    def _tasks(self, snapshot_id: int) -> list["FileScanTask"]:
        """Returns the live files with their delete files, in the order of their commits."""
        from pyiceberg.manifest import DataFileContent, FileFormat

        table = self._opened.table
        snapshot = table.snapshot_by_id(snapshot_id)
        assert snapshot is not None
        commits = {}
        for manifest in snapshot.manifests(table.io):
            for entry in manifest.fetch_manifest_entry(table.io):
                file = entry.data_file
                commits[file.file_path] = entry.sequence_number or 0
                if file.content == DataFileContent.EQUALITY_DELETES:
                    raise self._refusal("equality deletes, which pyiceberg cannot apply")
                if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
                    raise self._refusal(f"{file.file_format.name} files, and jagline reads only its Parquet")
        tasks = table.scan(snapshot_id=snapshot_id).plan_files()
        return sorted(tasks, key=lambda task: (commits[task.file.file_path], natural_order(task.file.file_path)))

    def _refusal(self, what: str) -> UserError:
        return UserError(f"The Iceberg table {self._name} has {what}. Compact it first, as rewrite_data_files does.")


def _partition_values(table: "Table", file: "Entry") -> dict[int, Any]:
    """Returns, by field ID, the value of each column that the file is partitioned by as it is."""
    from pyiceberg.transforms import IdentityTransform

    fields = enumerate(table.metadata.specs()[file.spec_id].fields)
    return {
        field.source_id: file.partition[index]
        for index, field in fields
        if isinstance(field.transform, IdentityTransform)
    }


def _scalars(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Converts Iceberg's values to an array. Arrow takes its days and microseconds as they are, but not its UUIDs."""
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.array([getattr(value, "bytes", value) for value in values], kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, storage)
    return pa.array(values, kind)


def _bounds(schema: "Schema", files: list["Entry"], partitions: list[dict[int, Any]], field: pa.Field) -> Bounds | None:
    """Returns a column's bounds in each file, from the manifests.

    These are bounds of the column itself, so they also prune hidden partitions such as `day(time)`.
    """
    from pyiceberg.conversions import from_bytes

    column = schema.find_field(int(field.metadata[FIELD_ID]))
    key = column.field_id
    stored_type: Any = column.field_type
    kind = field.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if not (is_text or pa.types.is_integer(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)):
        return None

    def bound(stored: dict[int, bytes] | None, partition: dict[int, Any]) -> Any:
        if key in partition:
            return partition[key]
        raw = (stored or {}).get(key)
        # If the column was widened after the file was written, its bounds have the earlier type and are ignored.
        return from_bytes(stored_type, raw) if raw and (is_text or 8 * len(raw) == kind.bit_width) else None

    low = _scalars([bound(file.lower_bounds, values) for file, values in zip(files, partitions, strict=True)], kind)
    high = _scalars([bound(file.upper_bounds, values) for file, values in zip(files, partitions, strict=True)], kind)
    return Bounds(low, high, np.array([values.get(key) is not None for values in partitions], bool))


def _mapped_names(table: "Table") -> dict[int, list[str]] | None:
    """Returns, by field ID, the names that a column may have in files that were added to the table without IDs."""
    mapping = table.name_mapping()
    if mapping is None:
        return None
    names = {}
    pending = list(mapping)
    while pending:
        field = pending.pop()
        pending += field.fields
        if field.field_id is not None:
            names[field.field_id] = field.names
    return names


def _deleted_positions(file: DataFile, file_format: str) -> dict[str, np.ndarray]:
    """Reads a position delete file or a file of deletion vectors.

    Returns the deleted rows by the URI of their data file.
    """
    with file.open() as stream:
        if file_format == "PUFFIN":
            from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
            from pyiceberg.table.puffin import PuffinFile

            by_uri: dict[str, list[np.ndarray]] = {}
            for vector in deletion_vectors_from_puffin_file(PuffinFile(stream.read())):
                by_uri.setdefault(vector.referenced_data_file, []).append(vector.to_vector().to_numpy())
            return {uri: np.concatenate(parts).astype(np.int64) for uri, parts in by_uri.items()}
        rows = pq.ParquetFile(stream, read_dictionary=["file_path"]).read(["file_path", "pos"])
    grouped = rows.unify_dictionaries().group_by("file_path").aggregate([("pos", "list")])
    return {
        uri.as_py(): positions.values.to_numpy()
        for uri, positions in zip(grouped["file_path"], grouped["pos_list"], strict=True)
    }


def _positions_in(task: "FileScanTask", deletes: Callable[[str, str], dict[str, np.ndarray]]) -> np.ndarray:
    none = np.zeros(0, np.int64)
    parts = [
        deletes(file.file_path, file.file_format.name).get(task.file.file_path, none) for file in task.delete_files
    ]
    return np.concatenate(parts)
