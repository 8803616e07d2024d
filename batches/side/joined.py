"""A source whose rows also have the columns of side tables."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from jagline.batches.encode.arrays import is_list, is_text
from jagline.batches.sources.base import RowGroup, Source
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.data import Pinned
from jagline.configs.stream import JoinConfig
from jagline.configs.text import TextConfig

if TYPE_CHECKING:
    from jagline.batches.side.table import SideTable

_SAMPLED_GROUPS = 4
_SAMPLED_ROWS = 4096  # from each sampled row group


def with_joins(
    source: Source,
    joins: Sequence["JoinConfig | SideTable"],
    text: TextConfig | None = None,
    text_columns: Collection[str] = (),
    contract: Contract | None = None,
    pinned: Pinned | None = None,
) -> Source:
    """Returns the source with the columns of side tables. Joins apply in order, so a key may come from an earlier one.

    To read the tables only once, pass another `JoinedSource`'s `side_tables` as `joins`. `contract` is a trained
    model's, as in `SideTable.join`.
    """
    for join in joins:
        if isinstance(join, JoinConfig):
            # This import is late because it loads torch.
            from jagline.batches.side.files import open_side_table

            kind = source.schema.field(source.require(join.key)).type
            rule = contract.rule(join.key) if contract else None
            key_is_text = rule.type == "text" if rule else is_text(kind.value_type if is_list(kind) else kind)
            join_text_columns = [*text_columns, join.key] if key_is_text else text_columns
            join = open_side_table(join, text, join_text_columns, contract, pinned)
        join.check_matches(_sampled_keys(source, source.require(join.on)), source.name)
        source = JoinedSource(source, join, contract)
    return source


def _sampled_keys(source: Source, column: str) -> pa.Array:
    kind = source.schema.field(column).type
    parts = [pa.nulls(0, kind)]
    stride = -(-len(source.row_groups) // _SAMPLED_GROUPS) or 1
    for group in source.row_groups[::stride]:
        with suppress(UserError):  # The error is reported, or skipped, when the loader reads these rows.
            parts.append(next(source.read(group, [column], _SAMPLED_ROWS))[0].cast(kind, safe=False))
    return pa.concat_arrays(parts)


class _ColumnPlan(NamedTuple):
    wanted: list[str]  # the requested columns, as the schema spells them
    from_source: list[str]  # the columns to read, which include the key
    from_table: list[str]  # the columns to join


class JoinedSource(Source):
    """A source joined with one side table.

    The table's files are listed after the source's in `files`, with no rows, so that a change to them is noticed.
    """

    def __init__(self, source: Source, table: "SideTable", contract: Contract | None = None) -> None:
        self._source = source
        self._table = table
        self._contract = contract
        self.side_tables: list[SideTable] = [*getattr(source, "side_tables", []), table]
        self.name = source.name
        self.row_groups = source.row_groups
        self.files = [*source.files, *(replace(file, rows=0) for file in table.files)]
        self._key = source.require(table.on)
        table.check_clashes([] if contract else [*source.schema.names, *source.skipped], table.schema.names)
        self.skipped = {
            name: reason for name, reason in table.skipped.items() if not source.find(name)
        } | source.skipped
        added = list(table.schema)
        if is_list(source.schema.field(self._key).type):
            self.skipped |= {field.name: table.nested_lists for field in added if is_list(field.type)}
            added = [field.with_type(pa.list_(field.type)) for field in added if not is_list(field.type)]
            if not added:
                raise UserError(
                    f"Column {table.schema[0].name!r} of {table.name} cannot be joined: {table.nested_lists}."
                )
        self._added = {field.name for field in added}
        # For a trained model, the rows may have these columns too. Their values are used for keys that the table lacks.
        self._fallback_columns = {
            field.name: spelling for field in added if contract and (spelling := source.find(field.name))
        }
        self.reading = source.reading.replace(columns=table.rules | source.reading.columns)
        self.categorical = source.categorical | table.categorical
        self.schema = pa.schema([*source.schema, *added])
        if contract:
            no_rows = pa.RecordBatch.from_pylist([], source.schema)
            self.schema = table.join(no_rows, [field.name for field in added], contract).schema

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        names, from_source, added = self._plan_columns(columns)
        for batch in self._source.read(row_group, from_source, chunk_rows):
            joined = self._table.join(batch, added, self._contract)
            yield pa.RecordBatch.from_arrays([joined[name] for name in names], names=list(columns)) if names else batch

    def row_bytes(self, columns: Sequence[str]) -> float:
        _, from_source, added = self._plan_columns(columns)
        listed = added and is_list(self._source.schema.field(self._key).type)
        keys_per_row = self._source.row_bytes([self._key]) / 8 if listed else 1
        return self._source.row_bytes(from_source) + keys_per_row * self._table.row_bytes(added)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        return self._source.row_in_file(row_group, row)

    def as_given(self) -> Source:
        original = self._source.as_given()
        clashes = any(map(original.find, self._added))
        return self if clashes or not original.find(self._key) else JoinedSource(original, self._table)

    def _plan_columns(self, columns: Sequence[str]) -> _ColumnPlan:
        known = set(self.schema.names)
        names = [name if name in known else self.require(name) for name in columns]
        added = [name for name in dict.fromkeys(names) if name in self._added]
        from_source = [name for name in names if name not in self._added]
        if added:
            from_source.append(self._key)
        from_source += [self._fallback_columns[name] for name in added if name in self._fallback_columns]
        return _ColumnPlan(names, list(dict.fromkeys(from_source)), added)
