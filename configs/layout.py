"""The tables and model inputs that a resolved config implies. Encoders, tables and heads all read this one layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jagline.configs.common.errors import UserError
from jagline.configs.embedding import TableOptions
from jagline.configs.run import RunConfig
from jagline.configs.tables import OptimizerSpec, TableSpec

MAX_TABLE_ROWS = 2**31 - 1

# pooled: an EmbeddingBagCollection. The rest look up each distinct ID once: unique and dynamic through an
# EmbeddingCollection, data_parallel from a copy on every rank.
Kind = Literal["pooled", "unique", "data_parallel", "dynamic"]
_KINDS: tuple[Kind, ...] = ("pooled", "unique", "data_parallel", "dynamic")


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with C2 before C10, so that a model does not depend on the order or the case of a file's columns."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name))


@dataclass(frozen=True)
class FieldSpec:
    """One embedded vector per row."""

    name: str
    column: str
    table: str
    rows: int | None = None  # of a table that its feature sizes. None: the table embeds the column's IDs
    is_multi_hot: bool = False  # whether it sums several rows
    weighted: bool = False

    @staticmethod
    def with_own_table(column: str, part: str, rows: int) -> "FieldSpec":
        return FieldSpec(f"{column}:{part}", column, f"{column}:{part}", rows)


@dataclass(frozen=True)
class SequenceSpec:
    name: str
    id_columns: tuple[str, ...]
    tables: tuple[str, ...]  # per ID column
    number_columns: tuple[str, ...]
    max_length: int
    timed: bool
    ordered: bool


@dataclass(frozen=True)
class Collection:
    """Tables of one dimension and one update rule, looked up in one call.

    `name` is the batch field that holds their IDs.
    """

    name: str
    kind: Kind
    tables: tuple[TableSpec, ...]
    fields: tuple[FieldSpec, ...] = ()  # of a pooled collection; multi-hot fields last

    @property
    def weighted(self) -> bool:
        return any(field.weighted for field in self.fields)


@dataclass(frozen=True)
class Layout:
    tables: dict[str, TableSpec]
    one_hot: tuple[FieldSpec, ...]
    multi_hot: tuple[FieldSpec, ...]
    sequences: tuple[SequenceSpec, ...]
    dense: dict[str, int]  # how many inputs each column gives
    tasks: tuple[str, ...]
    dim: int  # of every field as the head sees it; tables of another dimension are projected
    pools: bool = True  # False where ranks have unequal rows, which pooled lookups cannot take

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
        """The tables in groups. Without `sharded`, as in serving, every static table is of the kind `unique`."""
        in_sequences = {table for sequence in self.sequences for table in sequence.tables}
        groups: dict[tuple[Kind, int, object], list[TableSpec]] = {}
        for table in self.tables.values():
            kind: Kind = "unique" if table.name in in_sequences or not (sharded and self.pools) else "pooled"
            if table.dynamic or (sharded and table.sharding == "data_parallel"):
                kind = "dynamic" if table.dynamic else "data_parallel"
            rule = (table.optimizer, table.l2 * table.l2_whole_table, table.dtype) if sharded else None
            groups.setdefault((kind, table.dim, rule), []).append(table)
        collections = []
        for number, key in enumerate(sorted(groups, key=lambda key: _KINDS.index(key[0]))):
            names = {table.name for table in groups[key]} if key[0] == "pooled" else set()
            fields = tuple(field for field in self.fields if field.table in names)
            collections.append(Collection(f"{key[0]}_{number}", key[0], tuple(groups[key]), fields))
        return collections


def hash_stacks(options: TableOptions) -> int:
    return options.hash_rounds if options.encoding == "hash" else 1


def table_spec(config: RunConfig, name: str, known_rows: int | None) -> TableSpec:
    options = config.embedding.table(name)
    dynamic = options.encoding == "dynamic" and known_rows is None
    rows = known_rows or (options.size or 1) * hash_stacks(options)
    sharding = options.sharding
    whole = options.l2_scope == "table" and bool(options.l2)

    def refuse(problem: str) -> UserError:
        return UserError(f"Table {name!r}: {problem} Change it under embedding, or under embedding.tables.")

    if rows > MAX_TABLE_ROWS and not dynamic:
        raise refuse(f"a size of {rows:,} is more than the {MAX_TABLE_ROWS:,} rows that a static table can have.")
    if whole and (dynamic or sharding not in ("auto", "data_parallel")):
        raise refuse("l2_scope=table updates every row at every step, which needs a static, data_parallel table.")
    if dynamic and sharding not in ("auto", "row_wise"):
        raise refuse(f"a dynamic table is spread over the ranks by ID, so its sharding cannot be {sharding}.")
    if sharding == "column_wise" and options.optimizer.name == "rowwise_adagrad":
        raise refuse("rowwise_adagrad keeps one accumulator per whole row, which column_wise sharding would split.")
    if (
        options.encoding != "dynamic"
        and known_rows is None
        and (options.weight_bound or options.admit_probability != 1)
    ):
        raise refuse("weight_bound and admit_probability need encoding=dynamic.")
    low, high = options.init_range
    if low > high:
        raise refuse("init_range must be [low, high].")
    above = config.embedding.reinitialize_above
    return TableSpec(
        name,
        rows,
        options.dim,
        OptimizerSpec(**options.optimizer.model_dump()).for_dim(options.dim),
        "data_parallel" if whole else sharding,
        (low, high),
        options.l2,
        whole,
        options.reinitialize or (above is not None and rows > above),
        dynamic,
        options.admit_probability,
        options.weight_bound if dynamic else None,
        # A data-parallel table is a dense parameter, whose copies stochastic rounding would drive apart.
        "fp32" if whole or sharding == "data_parallel" else options.dtype,
    )
