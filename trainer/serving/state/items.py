"""Keeps changes to items in a store, from which every server and every model version takes them."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from jagline.configs.contract import folded
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.posted import item_names
from jagline.trainer.serving.state.store import Cell, Store

# An item that is posted without any attribute is stored as one cell of this column.
_NO_COLUMN = ""
_CELLS_PER_READ = 1 << 13


class ItemChanges:
    """Writes changes to the store, and applies them to models. Threads may share it.

    The latest value of each item's column wins, also over the model's own item table.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._versions: WeakKeyDictionary[ItemModel, int] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """Waits for a read that is under way. After that, no thread reads the store through this object."""
        with self._lock:
            self._closed = True

    def put(self, rows: Sequence[Mapping[str, Any]], model: ItemModel) -> None:
        """Stores all of these rows, or refuses all. The model has them when this returns."""
        if not rows:
            return
        self.bring_up_to_date(model)  # another server may have added a column
        update = model.check_items(rows)
        items = item_names(update.items, model)
        cells = []
        for change in update.changes:
            # A float32 is stored as the double that equals it, and so reads back as itself.
            for index, value in zip(change.item_indices.tolist(), change.values.to_pylist(), strict=True):
                cells.append(Cell(items[index], change.column, orjson.dumps(value, default=bytes.hex)))
        described = {cell.item for cell in cells}
        cells += [Cell(item, _NO_COLUMN, b"null") for item in items if item not in described]
        self._store.put_cells(cells)
        self.bring_up_to_date(model)

    def bring_up_to_date(self, model: ItemModel) -> None:
        """Gives the model the changes that it has not seen yet."""
        with self._lock:
            while not self._closed:
                cells, version = self._store.cells_after(self._versions.get(model, 0), _CELLS_PER_READ)
                if not cells:
                    return
                model.update_items(_rows(cells, model.inventory.item_column), strict=False)
                self._versions[model] = version


def _rows(cells: Sequence[Cell], item_column: str) -> list[dict[str, Any]]:
    """Groups cells into one row for each item."""
    rows: dict[str, dict[str, Any]] = {}
    spellings: dict[str, str] = {}  # two models may differ in the case of a column's name
    for item, column, value in cells:
        row = rows.setdefault(item, {item_column: item})
        if column != _NO_COLUMN and folded(column) != folded(item_column):
            spelling = spellings.setdefault(folded(column), column)
            row[spelling] = orjson.loads(value)
    return list(rows.values())
