"""Works out which raw columns a caller must give a model, and joins on those that its side tables add."""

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
    """Returns the columns that a caller must give, and each side table that is needed, with the columns it adds.

    `schema` is that of the training rows, where it is known.
    """
    columns = model_columns(config)
    joins = []
    # A later side table may be joined on a column that an earlier one adds, so the last is resolved first.
    for side in reversed(side_tables):
        offered = Spellings(side.schema.names)
        added = {name: side_name for name in columns if (side_name := offered.find(name))}
        if not added:
            continue
        joins.append((side, list(dict.fromkeys(added.values()))))
        # Where the model reads a list and the side table holds single values, the list comes from a list of keys.
        key_is_list = any(
            columns[name].listed and not is_list(side.schema.field(side_name).type) for name, side_name in added.items()
        )
        columns = {name: column for name, column in columns.items() if name not in added}
        if not spelling(side.on, columns):
            key_is_text = is_text(side.to_arrow([]).schema.types[0])
            columns[side.on] = InputColumn(side.on, "id", key_is_list, key_is_text)
    types = {field.name: field.type.value_type if is_list(field.type) else field.type for field in schema or []}
    schema_names = Spellings(types)
    float32_columns = {name for name in columns if types.get(schema_names.find(name)) == pa.float32()}
    return [replace(column, float32=name in float32_columns) for name, column in columns.items()], joins[::-1]


def spelling(name: str, names: Iterable[str]) -> str | None:
    """Returns `name` if it is among `names`, or else the only one that differs from it in case or a `:type` ending."""
    return Spellings(names).find(name)


def absent_column(name: str, given: Iterable[str], needed: Iterable[str]) -> UserError:
    """Returns the error for a column that no row has.

    It suggests a near miss among the `given` columns that the model does not otherwise need.
    """
    taken = {other.casefold() for other in needed}
    hint = suggestion(name, [other for other in given if other.casefold() not in taken])
    hint = f" {hint}" if hint.startswith("Did") else ""
    return UserError(f"No row has the column {name!r}, which the model needs. Add it, as null if it is unknown.{hint}")


def side_columns(config: RunConfig, side_tables: Sequence[SideTable]) -> list[InputColumn]:
    """Returns the model's columns that come from side tables."""
    added = Spellings(name for side in side_tables for name in side.schema.names)
    return [column for name, column in model_columns(config).items() if added.find(name)]


def joined(
    columns: Mapping[str, pa.Array], side_tables: Sequence[SideTable], names: Iterable[str], contract: Contract
) -> Columns:
    """Joins the side tables on to `columns`, and returns the columns called `names`."""
    arrays = dict(columns)
    for side in side_tables:
        spellings = Spellings(arrays)
        # Rows may bring a side table's columns themselves, for keys that the table lacks.
        from_rows = {}
        for name in side.schema.names:
            if (row_name := spellings.find(name)) and row_name in arrays:
                from_rows[name] = arrays.pop(row_name)
        keys = arrays[spelling(side.on, arrays) or side.on]
        batch = side.join(pa.RecordBatch.from_pydict({side.on: keys, **from_rows}), contract=contract)
        arrays.update(zip(batch.schema.names[1:], batch.columns[1:], strict=True))
    spellings = Spellings(arrays)
    return {name: arrays[spellings.find(name) or name] for name in names}
