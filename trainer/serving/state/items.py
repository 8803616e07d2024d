"""Changes to items in a store, from which every model and every server takes them."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from jagline.configs.contract import folded
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.posted import item_names
from jagline.trainer.serving.state.store import Cell, Store

_ITEM_ALONE = ""  # the column of the cell by which an item without any attribute exists
_CELLS_PER_READ = 1 << 13


class ItemChanges:
    """Each item's and column's latest value counts, and overrules the model's own item table. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._versions: WeakKeyDictionary[ItemModel, int] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """From its return on, no thread reads the store through this."""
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
        for name, places, values in update.changes:
            # A float32 is stored as the double that equals it, and so reads back as itself.
            for place, value in zip(places.tolist(), values.to_pylist(), strict=True):
                cells.append(Cell(items[place], name, orjson.dumps(value, default=bytes.hex)))
        described = {cell.item for cell in cells}
        self._store.put_cells([*cells, *(Cell(item, _ITEM_ALONE, b"null") for item in items if item not in described)])
        self.bring_up_to_date(model)

    def bring_up_to_date(self, model: ItemModel) -> None:
        with self._lock:
            while not self._closed:
                cells, version = self._store.cells_after(self._versions.get(model, 0), _CELLS_PER_READ)
                if not cells:
                    return
                model.update_items(_rows(cells, model.inventory.item_column), strict=False)
                self._versions[model] = version


def _rows(cells: Sequence[Cell], item_column: str) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    spellings: dict[str, str] = {}  # two models may differ in the case of a column's name
    for item, column, value in cells:
        row = rows.setdefault(item, {item_column: item})
        if column != _ITEM_ALONE and folded(column) != folded(item_column):
            row[spellings.setdefault(folded(column), column)] = orjson.loads(value)
    return list(rows.values())
