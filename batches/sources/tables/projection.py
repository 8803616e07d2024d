"""Finds a table's columns in a file that was written under an earlier schema, in which they may have
had other names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from jagline.batches.sources.plain import UNTYPED, Column, layout, with_values
from jagline.configs.common.errors import UserError

FIELD_ID = b"PARQUET:field_id"


class FieldIdentity(NamedTuple):
    """How to recognise a field of the table's schema in a file."""

    field_id: bytes | None  # None if the table does not go by IDs
    names: Sequence[str] | None  # its names in files that have no IDs, or None if the table has no such mapping


Naming = Callable[[pa.Field], FieldIdentity]

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True)
class _AddedMember(Column):
    """A member that a list of structs gained after the file was written.

    It reads a sibling member for the lengths of the lists, and fills these with nulls.
    """

    def extract(self, stored: pa.Array, value_type: pa.DataType | None = None) -> pa.Array:
        lists = super().extract(stored)
        return with_values(lists, pa.nulls(len(lists.flatten()), value_type or UNTYPED))


def stored_columns(table: pa.Schema, file: pa.Schema, naming: Naming, file_name: str) -> dict[str, Column]:
    """Returns those of the table's plain columns that the file holds, each with its location in the file."""
    by_path = {(column.field, *column.members): column for column in layout(file).columns.values()}
    columns: dict[str, Column] = {}
    top = _Level(list(file), naming, file_name)
    for key, column in layout(table).columns.items():
        path, is_stored, list_depth = _stored_path(table.field(column.field), column.members, top)
        if is_stored and (path not in by_path or by_path[path].listed != column.listed):
            raise UserError(f"Column {key!r} of {file_name} has another shape than its table gives it.")
        if is_stored:
            columns[key] = by_path[path]
        elif list_depth:
            sibling = next(
                (other for other_path, other in by_path.items() if other_path[:list_depth] == path[:list_depth]), None
            )
            if sibling:
                columns[key] = _AddedMember(
                    sibling.field, sibling.members, sibling.leaves, pa.null(), listed=True, ready=False
                )
    return columns


class _Level:
    """The columns of a file, or the members of one of its structs."""

    def __init__(self, fields: Sequence[pa.Field], naming: Naming, file_name: str) -> None:
        self._naming = naming
        self._file_name = file_name
        self._by_id = {number: field for field in fields if (number := (field.metadata or {}).get(FIELD_ID))}
        self._by_name = {field.name.casefold(): field for field in fields} | {field.name: field for field in fields}

    def find(self, wanted: pa.Field) -> pa.Field | None:
        field_id, names = self._naming(wanted)
        if field_id and self._by_id:
            return self._by_id.get(field_id)
        if names is None:
            raise UserError(f"{self._file_name} has no field IDs, and its table does not map names to them.")
        return next(
            filter(None, (self._by_name.get(name) or self._by_name.get(name.casefold()) for name in names)), None
        )

    def inside(self, kind: pa.DataType) -> "_Level":
        return _Level(list(kind) if pa.types.is_struct(kind) else [], self._naming, self._file_name)


class _StoredPath(NamedTuple):
    names: tuple[str, ...]  # the file's names on the way down to a column, as far as it has them
    is_complete: bool  # whether the file has the column itself
    list_depth: int  # how many of the names lead to a list, or 0 if there is none


def _stored_path(wanted: pa.Field, members: tuple[str, ...], level: _Level) -> _StoredPath:
    path: list[str] = []
    list_depth = 0
    stored = level.find(wanted)
    for member in members:
        if stored is None:
            break
        path.append(stored.name)
        kind = wanted.type
        stored_kind = stored.type
        if isinstance(kind, pa.MapType) and isinstance(stored_kind, pa.MapType):
            list_depth = len(path)
            wanted = kind.key_field if member == "keys" else kind.item_field
            stored = (stored_kind.key_field if member == "keys" else stored_kind.item_field).with_name(member)
            continue
        if isinstance(kind, _LISTS) and isinstance(stored_kind, _LISTS):
            list_depth = len(path)
            kind = kind.value_type
            stored_kind = stored_kind.value_type
        if not pa.types.is_struct(kind):
            return _StoredPath(tuple(path), True, list_depth)
        wanted = kind.field(member)
        stored = level.inside(stored_kind).find(wanted)
    if stored is not None:
        path.append(stored.name)
    return _StoredPath(tuple(path), stored is not None, list_depth)
