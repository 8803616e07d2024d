"""The tables and model inputs that a resolved config implies. Encoders, tables and heads all read this one layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from jagline.configs.common.errors import UserError
from jagline.configs.embedding import TableOptions
from jagline.configs.run import RunConfig
from jagline.configs.tables import OptimizerSpec, TableSpec

MAX_TABLE_ROWS = 2**31 - 1

# A `pooled` collection is an EmbeddingBagCollection. The other kinds look up each distinct ID of a batch once: `unique`
# and `dynamic` through an EmbeddingCollection, and `data_parallel` in a copy of the table on every rank.
Kind = Literal["pooled", "unique", "data_parallel", "dynamic"]
_KINDS: tuple[Kind, ...] = ("pooled", "unique", "data_parallel", "dynamic")


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts names with C2 before C10, so that a model does not depend on the order or case of a file's columns."""

    def sort_key(name: str) -> tuple[str, str]:
        with_padded_numbers = re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())
        return with_padded_numbers, name

    return sorted(names, key=sort_key)


@dataclass(frozen=True)
class FieldSpec:
    """Describes a field: one embedded vector that a feature gives the head for each row.

    Attributes:
        name: The field's name, which is unique within the model.
        column: The column that it comes from.
        table: The embedding table that it reads.
        rows: The rows of that table, if the feature sets them itself. With `None`, the table embeds the column's IDs,
            and jagline sizes it.
        is_multi_hot: Whether the vector is a sum of several table rows.
        weighted: Whether each of those rows has a weight.

    Example:
        ```python
        from jagline.batches import FieldSpec

        field = FieldSpec.with_own_table("price", "band", rows=3)
        assert field.name == "price:band"
        ```
    """

    name: str
    column: str
    table: str
    rows: int | None = None
    is_multi_hot: bool = False
    weighted: bool = False

    @staticmethod
    def with_own_table(column: str, part: str, rows: int) -> "FieldSpec":
        """Describes a one-hot field that has a table to itself.

        Args:
            column: The feature's column.
            part: What the field says about the column, such as `bucket`.
            rows: How many different values the field has.

        Returns:
            A field whose name and table are both `COLUMN:PART`.
        """
        return FieldSpec(f"{column}:{part}", column, f"{column}:{part}", rows)


@dataclass(frozen=True)
class SequenceSpec:
    name: str
    id_columns: tuple[str, ...]
    tables: tuple[str, ...]  # the table of each ID column
    number_columns: tuple[str, ...]
    max_length: int
    timed: bool  # whether its events have times
    ordered: bool  # whether it is known which end holds the newest event


@dataclass(frozen=True)
class Collection:
    """Tables with the same dimension and the same update rule, which are looked up in one call.

    `name` is also the name of the batch's field that holds their IDs.
    """

    name: str
    kind: Kind
    tables: tuple[TableSpec, ...]
    fields: tuple[FieldSpec, ...] = ()  # Only a pooled collection has these. Its multi-hot fields come last.

    @property
    def weighted(self) -> bool:
        return any(field.weighted for field in self.fields)


class _CollectionKey(NamedTuple):
    """What the tables of one collection have in common."""

    kind: Kind
    dim: int
    update_rule: object


@dataclass(frozen=True)
class Layout:
    """A model's tables, and the inputs that its head gets for each row."""

    tables: dict[str, TableSpec]
    one_hot: tuple[FieldSpec, ...]
    multi_hot: tuple[FieldSpec, ...]
    sequences: tuple[SequenceSpec, ...]
    dense: dict[str, int]  # the number of dense inputs that each column gives
    tasks: tuple[str, ...]
    # The head sees every field with this dimension. A table of another dimension is projected to it.
    dim: int
    # Pooled lookups need the same number of rows on every rank, so this is false where the ranks' batches differ.
    pools: bool = True

    @property
    def fields(self) -> tuple[FieldSpec, ...]:
        return self.one_hot + self.multi_hot

    @property
    def dense_width(self) -> int:
        return sum(self.dense.values())

    @cached_property
    def id_columns(self) -> dict[str, str]:
        """The table of each column that holds IDs."""
        tables = {field.column: field.table for field in self.fields if field.rows is None}
        for sequence in self.sequences:
            tables.update(zip(sequence.id_columns, sequence.tables, strict=True))
        return tables

    def collections(self, sharded: bool = True) -> list[Collection]:
        """Groups the tables into collections. Without `sharded`, as in serving, every static table is `unique`."""
        in_sequences = {table for sequence in self.sequences for table in sequence.tables}

        def kind_of(table: TableSpec) -> Kind:
            if table.dynamic:
                return "dynamic"
            if sharded and table.sharding == "data_parallel":
                return "data_parallel"
            return "pooled" if sharded and self.pools and table.name not in in_sequences else "unique"

        groups: dict[_CollectionKey, list[TableSpec]] = {}
        for table in self.tables.values():
            whole_table_l2 = table.l2 if table.l2_whole_table else 0.0
            update_rule = (table.optimizer, whole_table_l2, table.dtype) if sharded else None
            groups.setdefault(_CollectionKey(kind_of(table), table.dim, update_rule), []).append(table)
        collections = []
        for number, key in enumerate(sorted(groups, key=lambda key: _KINDS.index(key.kind))):
            pooled_tables = {table.name for table in groups[key]} if key.kind == "pooled" else set()
            fields = tuple(field for field in self.fields if field.table in pooled_tables)
            collections.append(Collection(f"{key.kind}_{number}", key.kind, tuple(groups[key]), fields))
        return collections


def hash_stacks(options: TableOptions) -> int:
    """Returns how many table rows each ID has: one in each stack of a hashed table, and otherwise one."""
    return options.hash_rounds if options.encoding == "hash" else 1


def table_spec(config: RunConfig, name: str, known_rows: int | None) -> TableSpec:
    """Checks a table's options, and returns its spec. `known_rows` is set if a vocabulary or a feature fixes them."""
    options = config.embedding.table(name)
    dynamic = options.encoding == "dynamic" and known_rows is None
    rows = known_rows or (options.size or 1) * hash_stacks(options)
    sharding = options.sharding
    l2_whole_table = options.l2_scope == "table" and bool(options.l2)

    def refuse(problem: str) -> UserError:
        return UserError(f"Table {name!r}: {problem} Change it under embedding, or under embedding.tables.")

    if rows > MAX_TABLE_ROWS and not dynamic:
        raise refuse(f"a size of {rows:,} is more than the {MAX_TABLE_ROWS:,} rows that a static table can have.")
    if l2_whole_table and (dynamic or sharding not in ("auto", "data_parallel")):
        raise refuse("l2_scope=table updates every row at every step, which needs a static, data_parallel table.")
    if dynamic and sharding not in ("auto", "row_wise"):
        raise refuse(f"a dynamic table is spread over the ranks by ID, so its sharding cannot be {sharding}.")
    if sharding == "column_wise" and options.optimizer.name == "rowwise_adagrad":
        raise refuse("rowwise_adagrad keeps one accumulator per whole row, which column_wise sharding would split.")
    has_dynamic_options = options.weight_bound or options.admit_probability != 1
    if has_dynamic_options and options.encoding != "dynamic" and known_rows is None:
        raise refuse("weight_bound and admit_probability need encoding=dynamic.")
    low, high = options.init_range
    if low > high:
        raise refuse("init_range must be [low, high].")
    reinitialize_above = config.embedding.reinitialize_above
    if l2_whole_table:
        sharding = "data_parallel"
    return TableSpec(
        name=name,
        rows=rows,
        dim=options.dim,
        optimizer=OptimizerSpec(**options.optimizer.model_dump()).for_dim(options.dim),
        sharding=sharding,
        init_range=(low, high),
        l2=options.l2,
        l2_whole_table=l2_whole_table,
        reinitialize=options.reinitialize or (reinitialize_above is not None and rows > reinitialize_above),
        dynamic=dynamic,
        admit_probability=options.admit_probability,
        weight_bound=options.weight_bound if dynamic else None,
        # A data-parallel table has a copy on every rank, and fp16's stochastic rounding would drive those apart.
        dtype="fp32" if sharding == "data_parallel" else options.dtype,
    )
