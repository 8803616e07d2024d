"""The items that `recommend` is told about: as lists, columns or tables."""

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
    """`sources` are the tables that have been read, which no output may replace."""

    def __init__(self, config: RunConfig, model: ItemModel) -> None:
        self.sources: list[Source] = []
        self._config = config
        self._model = model

    def allowed_rows(self, allowed: Any) -> np.ndarray | None:
        """The rows of the inventory, in ascending order."""
        if allowed is None:
            return None
        if not len(rows := self._model.inventory.known_rows(self.listed(allowed) or [])):
            raise UserError("None of the allowed items is among the model's. List them as its log writes them.")
        return rows

    def update_items(self, table: Any) -> None:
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
        """The items of a list, a column or a table."""
        if given is None:
            return None
        if isinstance(given, pa.Array | pa.ChunkedArray):
            return list(given.to_pylist())
        if _is_listing(given):
            return list(given)
        return _listed_items(self._open(given), str(self._config.events.item), has_own_names=is_table(given))

    def _open(self, table: Any) -> Source:
        self.sources.append(open_item_table(table, self._config, LogRules.stored_in(self._model.config)))
        return self.sources[-1]


def _is_listing(given: Any) -> bool:
    is_collection = isinstance(given, list | tuple | set | frozenset) and not is_table(given)
    return is_collection or len(getattr(given, "shape", ())) == 1


def _listed_items(source: Source, item: str, has_own_names: bool) -> list[Any]:
    named = source.find(item)
    column = named or source.schema.names[0]
    chunks = (chunk for group in source.row_groups for chunk in source.read(group, [column], _CHUNK_ROWS))
    items = [value for chunk in chunks for value in chunk.column(0).to_pylist()]
    # In a text file of one ID a line, the first looks like a header. If it is none of the model's items, it is dropped.
    return items if named or has_own_names or not source.reading.rule(column) else [column, *items]
