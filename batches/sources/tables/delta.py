"""Delta tables, through the `deltalake` package."""

import os
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.base import Source
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.connector import Connector, ReadOptions, Snapshot
from jagline.batches.sources.files import CREDENTIALS, DataFile, redact
from jagline.batches.sources.listing import DELTA_LOG, has_folder, natural_order, store_of
from jagline.batches.sources.plain import one_array
from jagline.batches.sources.tables.projection import FieldIdentity
from jagline.batches.sources.tables.source import TableFile, client_errors, may_match, open_table, split_choice
from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra

if TYPE_CHECKING:
    from deltalake import DeltaTable

# A table with any other feature is refused. It might change what a file's bytes mean, or where the newest commits are.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_COLUMN_ID = b"delta.columnMapping.id"


class Delta(Connector):
    """Opens a folder that holds `_delta_log`. `TABLE#version=N` chooses a version."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root, self._choice = split_choice(location.removeprefix("delta://"))
        self._store = store_of(self._root)
        self._name = redact(self._root)
        require_extra("delta", f"{self._name} is a Delta table, and reading it", "deltalake")
        if self._choice and not self._choice.get("version", "").isdecimal():
            raise UserError(f"{redact(location)} names no version of a Delta table. Write {self._name}#version=12.")

    @classmethod
    def claims(cls, location: Any) -> bool:
        return isinstance(location, str) and has_folder(split_choice(location)[0], DELTA_LOG)

    @property
    def identity(self) -> str:
        return str(self._newest_table.metadata().id)

    def newest(self) -> Snapshot | None:
        return None if self._choice else {"version": self._newest_table.version()}

    def open(self, options: ReadOptions) -> Source:
        version = int(self._choice["version"]) if self._choice else (options.snapshot or {}).get("version")
        is_newest = version is None or (not self._choice and version == self._newest_table.version())
        table = self._newest_table if is_newest else self._load(version)
        if unknown := set(table.protocol().reader_features or ()) - _READER_FEATURES:
            raise UserError(
                f"The Delta table {self._name} uses {', '.join(sorted(unknown))}, which jagline cannot read rightly. "
                "Write its rows to Parquet, or to a table without that feature."
            )
        with client_errors(f"read the Delta table {self._name}"):
            schema = pa.schema(table.schema().to_arrow())
            mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
            actions = pa.table(table.get_add_actions())
            partitions = {name: _member(actions, "partition", name) for name in table.metadata().partition_columns}
            actions, partitions = _in_order(actions, partitions)
            file_numbers = may_match(
                options.condition, schema, len(actions), partial(_bounds, actions, partitions, mode)
            )
            files = self._files(table, actions, partitions, file_numbers)

        def naming(field: pa.Field) -> FieldIdentity:
            if field.name in partitions and schema.field(field.name).equals(field, check_metadata=True):
                # A partition's value comes from the log, even if the file has such a column.
                return FieldIdentity(None, [])
            if mode == "id":
                return FieldIdentity((field.metadata or {})[_COLUMN_ID], None)
            return FieldIdentity(None, [_stored_name(field, mode)])

        return open_table(self._name, schema, naming, files)

    @cached_property
    def _newest_table(self) -> "DeltaTable":
        return self._load(None)

    def _load(self, version: int | None) -> "DeltaTable":
        from deltalake import DeltaTable

        if self._store.filesystem is None:
            uri = os.path.abspath(self._store.path)
            options: dict[str, str] = {}
        else:
            uri, options = _client_uri(self._root)
        with client_errors(f"read {'' if version is None else f'version {version} of '}the Delta table {self._name}"):
            return DeltaTable(uri, version, options)

    def _files(
        self, table: "DeltaTable", actions: pa.Table, partitions: dict[str, pa.Array], file_numbers: list[int]
    ) -> list[TableFile]:
        paths = [unquote(path) for path in actions["path"].to_pylist()]
        deleted_counts = [0] * len(paths)
        if "deletion_vector" in actions.schema.names:
            deleted_counts = _member(actions, "deletion_vector", "cardinality").fill_null(0).to_pylist()
        deleted = _deleted_rows(table) if any(deleted_counts[number] for number in file_numbers) else {}
        files = []
        for number in file_numbers:
            constants = {name: values[number] for name, values in partitions.items()}
            entry = TableFile(self._data_file(paths[number]), constants)
            entry.file.partition = {name: str(value) for name, value in constants.items()}
            if deleted_counts[number]:
                entry.deleted = partial(_positions, deleted, paths[number], deleted_counts[number])
            files.append(entry)
        return files

    def _data_file(self, path: str) -> DataFile:
        """Returns the file at a path in the log.

        It is relative to the table, except in a shallow clone of another table.
        """
        if ":/" in path or path.startswith("/"):
            return self._store.file_at(path)
        return self._store.file(os.path.join(self._store.path, path), {}, named=True)


def _client_uri(location: str) -> tuple[str, dict[str, str]]:
    """Returns the URI and the storage options for `deltalake`, which cannot take credentials or an endpoint
    from a URI.
    """
    login = CREDENTIALS.match(location)
    address, _, query = redact(location).partition("?")
    if not address.startswith(("s3://", "s3a://", "s3n://")):
        return address, {}
    query_options = dict(parse_qsl(query))
    options: dict[str, str] = {}
    if login and login[3]:
        options |= {"aws_access_key_id": unquote(login[2]), "aws_secret_access_key": unquote(login[3])}
    if region := query_options.get("region"):
        options["aws_region"] = region
    endpoint = (
        query_options.get("endpoint_override")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    if endpoint:
        url = endpoint if "://" in endpoint else f"{query_options.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint_url": url, "aws_allow_http": str(urlsplit(url).scheme == "http").lower()}
    return "s3://" + address.partition("://")[2], options


def _member(actions: pa.Table, struct: str, name: str) -> pa.Array:
    values = one_array(actions[struct])
    return pc.struct_field(values, [values.type.get_field_index(name)])


def _stored_name(field: pa.Field, mode: str) -> str:
    return str(field.name if mode == "none" else (field.metadata or {}).get(_PHYSICAL_NAME, b"").decode() or field.name)


def _in_order(actions: pa.Table, partitions: dict[str, pa.Array]) -> tuple[pa.Table, dict[str, pa.Array]]:
    """Sorts the files by partition and then by age, since the client's order changes when the log is checkpointed."""
    paths = actions["path"].to_pylist()
    by_name = pa.array(sorted(range(len(paths)), key=lambda number: natural_order(paths[number])), pa.int64())
    keys = [*partitions.values(), actions["modification_time"]]
    table = pa.table({str(number): key.take(by_name) for number, key in enumerate(keys)})
    order = by_name.take(pc.sort_indices(table, [(name, "ascending") for name in table.schema.names]))
    return actions.take(order), {name: values.take(order) for name, values in partitions.items()}


def _bounds(actions: pa.Table, partitions: dict[str, pa.Array], mode: str, field: pa.Field) -> Bounds | None:
    """Returns a column's bounds in each file, from the log.

    Text columns are left to the Parquet footers, because each writer truncates their statistics in the log differently.
    """
    if field.name in partitions:
        return Bounds.of_constants(partitions[field.name])
    name = _stored_name(field, mode)
    is_ordered = pa.types.is_integer(field.type) or pa.types.is_date(field.type) or pa.types.is_timestamp(field.type)
    ends = [end for end in ("min", "max") if end in actions.schema.names and name in actions[end].type.names]
    if not is_ordered or len(ends) < 2:
        return None
    low, high = (_member(actions, end, name) for end in ends)
    if pa.types.is_timestamp(high.type):  # The log truncates times to milliseconds.
        high = pc.add(high, pa.scalar(1, pa.duration("ms")))
    return Bounds(low, high, np.zeros(len(actions), bool))


def _deleted_rows(table: "DeltaTable") -> dict[str, list[tuple[str, np.ndarray]]]:
    """Returns the URI and the deleted positions of each file with a deletion vector, grouped by the
    file's base name.
    """
    by_base_name: dict[str, list[tuple[str, np.ndarray]]] = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, marks in zip(map(unquote, batch["filepath"].to_pylist()), batch["selection_vector"], strict=True):
            positions = np.flatnonzero(~marks.values.to_numpy(zero_copy_only=False))
            by_base_name.setdefault(os.path.basename(uri), []).append((uri, positions))
    return by_base_name


def _positions(deleted: dict[str, list[tuple[str, np.ndarray]]], path: str, count: int) -> np.ndarray:
    ending = "/" + path.rpartition(":/")[2].lstrip("/")
    matches = [positions for uri, positions in deleted.get(os.path.basename(path), ()) if uri.endswith(ending)]
    if [len(positions) for positions in matches] != [count]:
        raise ValueError(f"its deletion vector does not hold the {count:,} rows that the log says")
    return matches[0]
