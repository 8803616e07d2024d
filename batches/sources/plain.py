"""Converts Arrow's many types into the few plain ones that `Source` promises."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.decimals import declared_type, plain_decimals
from jagline.batches.sources.limits import MAX_NESTING, check_columns, check_list_lengths

TIMESTAMP = pa.timestamp("us")
# A column of nothing but nulls gets this type.
UNTYPED = pa.int64()

_LIST_TYPES = (pa.MapType, pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_PLAIN_TYPES = frozenset(
    pa.type_for_alias(name)
    for name in "i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 bool string large_string binary large_binary timestamp[us]".split()  # noqa: SIM905
)
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclass(frozen=True)
class Column:
    """Says where a plain column lies within a stored one, which may be nested."""

    field: str  # the stored top-level column
    members: tuple[str, ...]  # the path down through structs and maps
    leaves: range  # the stored leaf columns that it needs, counted depth first as Parquet does
    stored: pa.DataType  # the stored type of one value
    listed: bool
    ready: bool  # whether the stored column is already plain

    @property
    def value_type(self) -> pa.DataType | None:
        """The plain type of one value. It is None for nulls and wide decimals, whose stored type does not decide it."""
        return None if pa.types.is_null(self.stored) else _value_type(self.stored)

    def extract(self, stored: pa.Array, value_type: pa.DataType | None = None) -> pa.Array:
        """Extracts this column from its stored top-level column. `value_type` overrides the type of its values."""
        if self.ready and (value_type is None or value_type == self.stored):
            return stored
        return _descend(stored, self.members, value_type)


@dataclass(frozen=True)
class Layout:
    columns: dict[str, Column]
    # the reason for each column that is left out
    skipped: dict[str, str]


def plain_table(data: pa.Table | pa.RecordBatch, name: str = "the table") -> pa.RecordBatch:
    """Returns the same rows in plain types. Columns that cannot be features are left out, and `layout` says why."""
    check_columns(data.num_columns, name)
    columns = layout(data.schema).columns
    if not columns:
        return rows_only(data.num_rows)
    arrays = []
    for key, column in columns.items():
        arrays.append(column.extract(one_array(data.column(column.field))))
        check_list_lengths(arrays[-1], key, name)
    return pa.RecordBatch.from_arrays(arrays, names=list(columns))


def layout(schema: pa.Schema) -> Layout:
    """Returns the plain columns of a stored schema. The result is cached, so do not change it."""
    return _layout(tuple(zip(schema.names, schema.types, strict=True)))


def one_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.Array):
        return array
    if array.num_chunks == 0:
        return pa.nulls(0, array.type)
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)


def rows_only(rows: int) -> pa.RecordBatch:
    """Returns a batch that has a length but no columns."""
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], names=["none"]).select([])


def stored_values(array: pa.Array, members: tuple[str, ...]) -> pa.Array:
    """Returns all the values of a `Column`, flattened and still in their stored type."""
    array = _decoded(array)
    if isinstance(array.type, _LIST_TYPES):
        return stored_values(array.flatten(), members)
    return stored_values(_member(array, members[0]), members[1:]) if members else array


def with_values(lists: pa.Array, values: pa.Array) -> pa.Array:
    """Returns lists with the lengths and nulls of `lists`, which hold `values` in place of `lists.flatten()`."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    large = len(values) >= 2**31
    offsets = np.zeros(len(lists) + 1, np.int64 if large else np.int32)
    np.cumsum(lengths, out=offsets[1:])
    build = pa.LargeListArray if large else pa.ListArray
    return build.from_arrays(pa.array(offsets), values, mask=lists.is_null() if lists.null_count else None)


@functools.lru_cache(maxsize=32)
def _layout(fields: tuple[tuple[str, pa.DataType], ...]) -> Layout:
    entries: list[tuple[str, Column | str]] = []
    first_leaf = 0
    repeats = Counter(name for name, _ in fields)
    for name, kind in fields:
        if repeats[name] > 1:
            entries.append((name, "several columns have this name; rename them"))
        elif name.startswith("__index_level_"):
            entries.append((name, "it is the index of the DataFrame that was saved"))
        else:
            entries.extend(_walk(name, (), kind, first_leaf, _is_plain(kind)))
        first_leaf += _leaf_count(kind)
    repeats = Counter(name for name, _ in entries)
    columns = {name: item for name, item in entries if isinstance(item, Column) and repeats[name] == 1}
    skipped = {
        name: item if isinstance(item, str) else "several columns have this name; rename them"
        for name, item in entries
        if name not in columns
    }
    return Layout(columns, skipped)


def _walk(
    field: str,
    members: tuple[str, ...],
    kind: pa.DataType,
    first_leaf: int,
    ready: bool = False,
    listed: bool = False,
    leaves: range | None = None,
) -> Iterator[tuple[str, Column | str]]:
    """Yields each plain column within a stored type by its dotted name, or the reason why it cannot be used."""
    name = ".".join((field, *members))
    # Parquet can only read all the leaves of these types together.
    if isinstance(kind, pa.MapType | pa.BaseExtensionType):
        leaves = leaves or range(first_leaf, first_leaf + _leaf_count(kind))
    kind = _storage_type(kind)
    if len(members) > MAX_NESTING:
        yield field, f"it is nested more than {MAX_NESTING} levels deep, which is the limit"
    elif isinstance(kind, _LIST_TYPES) and listed:
        yield name, "it holds lists within lists; flatten it to one list per row"
    elif isinstance(kind, _LIST_TYPES):
        item = _entry_type(kind) if isinstance(kind, pa.MapType) else kind.value_type
        yield from _walk(field, members, item, first_leaf, ready, listed=True, leaves=leaves)
    elif isinstance(kind, pa.StructType) and kind.num_fields:
        for member in kind:
            yield from _walk(
                field, (*members, member.name), member.type, first_leaf, ready=False, listed=listed, leaves=leaves
            )
            first_leaf += _leaf_count(member.type)
    elif pa.types.is_null(kind) or pa.types.is_decimal(kind) or _value_type(kind):
        yield name, Column(field, members, leaves or range(first_leaf, first_leaf + 1), kind, listed, ready)
    else:
        yield name, f"its type, {kind}, cannot be a feature"


def _is_plain(kind: pa.DataType) -> bool:
    item = kind.value_type if pa.types.is_list(kind) and kind.value_field.nullable else kind
    return not isinstance(item, pa.BaseExtensionType) and item in _PLAIN_TYPES


def _storage_type(kind: pa.DataType) -> pa.DataType:
    while isinstance(kind, pa.BaseExtensionType | pa.DictionaryType | pa.RunEndEncodedType):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return kind


def _entry_type(kind: pa.MapType) -> pa.DataType:
    return pa.struct([pa.field("keys", kind.key_type, nullable=False), pa.field("values", kind.item_type)])


def _leaf_count(kind: pa.DataType) -> int:
    count = 0
    pending = [kind]
    while pending:
        kind = _storage_type(pending.pop())
        if not kind.num_fields:
            count += 1
        pending.extend(kind.field(index).type for index in range(kind.num_fields))
    return count


def _value_type(kind: pa.DataType) -> pa.DataType | None:
    if kind in _PLAIN_TYPES:
        return kind
    if pa.types.is_decimal(kind):
        return declared_type(kind)
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return TIMESTAMP
    return pa.float64() if pa.types.is_duration(kind) or pa.types.is_time(kind) else None


def _decoded(array: pa.Array) -> pa.Array:
    """Removes extension, dictionary and run-end encodings, and turns a map into a list of structs."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(array.storage)
    if isinstance(kind, pa.DictionaryType):
        values = array.dictionary
        # Arrow has no `take` for views.
        if pa.types.is_string_view(values.type) or pa.types.is_binary_view(values.type):
            values = values.cast(_value_type(values.type))
        return _decoded(values.take(array.indices))
    if isinstance(kind, pa.RunEndEncodedType):
        return _decoded(pc.run_end_decode(array))
    return array.cast(pa.list_(_entry_type(kind))) if isinstance(kind, pa.MapType) else array


def _member(array: pa.StructArray, name: str) -> pa.Array:
    # Unlike `.field`, this keeps the struct's nulls.
    return pc.struct_field(array, [array.type.get_field_index(name)])


def _descend(array: pa.Array, members: tuple[str, ...], target: pa.DataType | None) -> pa.Array:
    array = _decoded(array)
    kind = array.type
    if isinstance(kind, _LIST_TYPES):
        return with_values(array, _descend(array.flatten(), members, target))
    if members:
        return _descend(_member(array, members[0]), members[1:], target)
    if pa.types.is_null(kind):
        return pa.nulls(len(array), target or UNTYPED)
    if pa.types.is_decimal(kind):
        return plain_decimals(array, target)
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        array = pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_PER_SECOND[kind.unit])
    elif kind not in _PLAIN_TYPES:
        array = array.cast(_value_type(kind), safe=False)  # The only loss is that nanoseconds are cut off.
    return array if target is None or array.type == target else array.cast(target)
