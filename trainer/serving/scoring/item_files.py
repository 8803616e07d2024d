"""Reads the arguments of `recommend` that name items, each of which may be a list, a column or a table."""

from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.events.opening import LogRules, open_item_table
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.batches.sources.objects import is_table
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.retrieval.model import ItemModel

_CHUNK_ROWS = 1 << 16


class ItemFiles:
    """Reads items for one model. `sources` collects the tables that it has opened, which no output may replace."""

    def __init__(self, config: RunConfig, model: ItemModel) -> None:
        self.sources: list[Source] = []
        self._config = config
        self._model = model

    def allowed_rows(self, allowed: Any) -> np.ndarray | None:
        """Returns the inventory's rows of the allowed items in ascending order, or None if all are allowed."""
        if allowed is None:
            return None
        rows = self._model.inventory.known_rows(self.listed(allowed) or [])
        if not len(rows):
            raise UserError("None of the allowed items is among the model's. List them as its log writes them.")
        return rows

    def update_items(self, table: Any) -> None:
        """Gives the model a table's new items and changed columns."""
        source = self._open(table)
        item = source.require(str(self._config.events.item))
        names = [self._model.inventory.item_column if name == item else name for name in source.schema.names]
        for group in source.row_groups:
            start = 0
            for chunk in source.read(group, source.schema.names, _CHUNK_ROWS):
                try:
                    self._model.update_items(chunk.rename_columns(names).to_pylist())
                except BadValueError as error:
                    raise located(error, source, group, range(start, start + len(chunk))) from None
                start += len(chunk)

    def listed(self, given: Any) -> list[Any] | None:
        """Returns the items of a list, a column or a table."""
        if given is None:
            return None
        if isinstance(given, pa.Array | pa.ChunkedArray):
            return list(given.to_pylist())
        if _is_list_of_ids(given):
            return list(given)
        return _items_of_table(self._open(given), str(self._config.events.item), is_in_memory=is_table(given))

    def _open(self, table: Any) -> Source:
        self.sources.append(open_item_table(table, self._config, LogRules.stored_in(self._model.config)))
        return self.sources[-1]


def _is_list_of_ids(given: Any) -> bool:
    """Returns whether `given` is a plain collection or a one-dimensional array, rather than a table or a path."""
    is_collection = isinstance(given, list | tuple | set | frozenset) and not is_table(given)
    return is_collection or len(getattr(given, "shape", ())) == 1


def _items_of_table(source: Source, item: str, is_in_memory: bool) -> list[Any]:
    """Returns the values of the table's item column or, if it has none of that name, of its first column."""
    named = source.find(item)
    column = named or source.schema.names[0]
    chunks = (chunk for group in source.row_groups for chunk in source.read(group, [column], _CHUNK_ROWS))
    items = [value for chunk in chunks for value in chunk.column(0).to_pylist()]
    if named or is_in_memory or not source.reading.rule(column):
        return items
    # In a text file of one ID a line, the first ID has been read as a header. A real header does no harm here, since
    # it is none of the model's items.
    return [column, *items]
