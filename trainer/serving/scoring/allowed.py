"""The only items that `recommend` may give, from a list, a column or a table."""

from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.events.opening import LogRules, open_item_table
from jagline.batches.sources.base import Source
from jagline.batches.sources.objects import is_table
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.retrieval.model import ItemModel

_CHUNK_ROWS = 1 << 16


def allowed_rows(allowed: Any, config: RunConfig, model: ItemModel) -> tuple[np.ndarray, Source | None]:
    """The rows of the catalogue in ascending order, and the table that named them if there was one."""
    source = None
    if isinstance(allowed, pa.Array | pa.ChunkedArray):
        items = allowed.to_pylist()
    elif (isinstance(allowed, list | tuple | set | frozenset) and not is_table(allowed)) or len(
        getattr(allowed, "shape", ())
    ) == 1:
        items = list(allowed)
    else:
        source = open_item_table(allowed, config, LogRules.stored_in(model.config))
        items = _listed_items(source, str(config.events.item), has_own_names=is_table(allowed))
    rows = model.known_rows(model.item_keys(items))
    if not len(rows):
        raise UserError("None of the allowed items is among the model's. List them as the training log writes them.")
    return rows, source


def _listed_items(source: Source, item: str, has_own_names: bool) -> list[Any]:
    named = source.find(item)
    column = named or source.schema.names[0]
    chunks = (chunk for group in source.row_groups for chunk in source.read(group, [column], _CHUNK_ROWS))
    items = [value for chunk in chunks for value in chunk.column(0).to_pylist()]
    # In a text file of one ID a line, the first looks like a header. If it is none of the model's items, it is dropped.
    return items if named or has_own_names or not source.reading.rule(column) else [column, *items]
