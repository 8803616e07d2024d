"""The raw columns that a model reads, and their way through its side tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from jagline.batches.encode.arrays import is_list, is_text
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.registry import model_columns
from jagline.batches.side.table import SideTable
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import Contract
from jagline.configs.run import RunConfig
from jagline.configs.section import Spellings

Columns = dict[str, pa.Array]


def input_columns(
    config: RunConfig, side_tables: Sequence[SideTable], schema: pa.Schema | None
) -> tuple[list[InputColumn], list[tuple[SideTable, list[str]]]]:
    """The columns that a caller must give, and the joins that add the rest. `schema` is the training rows'."""
    columns = model_columns(config)
    joins = []
    for side in reversed(side_tables):
        offered = Spellings(side.schema.names)
        added = {name: own for name in columns if (own := offered.find(name))}
        if not added:
            continue
        joins.append((side, list(dict.fromkeys(added.values()))))
        by_list = any(columns[name].listed and not is_list(side.schema.field(own).type) for name, own in added.items())
        columns = {name: column for name, column in columns.items() if name not in added}
        if not spelling(side.on, columns):
            columns[side.on] = InputColumn(side.on, "id", by_list, is_text(side.to_arrow([]).schema.types[0]))
    types = {field.name: field.type.value_type if is_list(field.type) else field.type for field in schema or []}
    typed = Spellings(types)
    narrow = {name for name in columns if types.get(typed.find(name)) == pa.float32()}
    return [replace(column, float32=name in narrow) for name, column in columns.items()], joins[::-1]


def spelling(name: str, names: Iterable[str]) -> str | None:
    """`name` among `names`: itself, or the only one that differs in case or a `:type` ending."""
    return Spellings(names).find(name)


def absent_column(name: str, given: Iterable[str], needed: Iterable[str]) -> UserError:
    taken = {other.casefold() for other in needed}
    hint = suggestion(name, [other for other in given if other.casefold() not in taken])
    hint = f" {hint}" if hint.startswith("Did") else ""
    return UserError(f"No row has the column {name!r}, which the model needs. Add it, as null if it is unknown.{hint}")


def side_columns(config: RunConfig, side_tables: Sequence[SideTable]) -> list[InputColumn]:
    """The model's columns that side tables add."""
    added = Spellings(name for side in side_tables for name in side.schema.names)
    return [column for name, column in model_columns(config).items() if added.find(name)]


def joined(
    columns: Mapping[str, pa.Array], side_tables: Sequence[SideTable], names: Iterable[str], contract: Contract
) -> Columns:
    """The columns with those of the side tables, under `names`."""
    found = dict(columns)
    for side in side_tables:
        held = Spellings(found)
        given = {name: found.pop(own) for name in side.schema.names if (own := held.find(name)) and own in found}
        keys = found[spelling(side.on, found) or side.on]
        batch = side.join(pa.RecordBatch.from_pydict({side.on: keys, **given}), contract=contract)
        found.update(zip(batch.schema.names[1:], batch.columns[1:], strict=True))
    held = Spellings(found)
    return {name: found[held.find(name) or name] for name in names}
