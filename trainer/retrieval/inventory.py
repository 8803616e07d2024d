"""The item table as it is now: the model's catalogue, with the changes and the new items since its training."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.catalogue import Catalogue
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import Contract, folded
from jagline.trainer.retrieval.attributes import Attribute

_MOST_NEW_COLUMNS = 256
_LONGEST_NAME = 256


class UnknownItemError(UserError):
    """A caller asks about an item that the inventory lacks."""


class Change(NamedTuple):
    """New values of one column."""

    column: str
    places: np.ndarray  # among the items of its `Update`
    values: pa.Array


class Update(NamedTuple):
    """Rows that have been read and checked."""

    items: pa.Array
    changes: list[Change]


class Inventory:
    """An item is known by its row. Those of the catalogue come first, and added ones follow. Not thread-safe.

    `read_ids` reads a caller's item IDs by the model's input contract.
    """

    def __init__(self, catalogue: Catalogue, contract: Contract, read_ids: Callable[[Sequence[Any]], pa.Array]) -> None:
        self.catalogue = catalogue
        self.item_column, *names = catalogue.table.column_names
        self.read_ids = read_ids
        self.version = 0  # rises with every change
        self._attributes = {
            name: Attribute(name, catalogue.table[name].combine_chunks(), contract.rule(name)) for name in names
        }
        self._added_rows: dict[int, int] = {}  # by key
        self._added_ids: list[Any] = []

    def __len__(self) -> int:
        return len(self.catalogue) + len(self._added_ids)

    @property
    def columns(self) -> list[str]:
        return [self.item_column, *self._attributes]

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """For canonical keys; -1 for an unknown item."""
        rows = self.catalogue.rows_of(keys)
        if self._added_rows and len(unknown := np.flatnonzero(rows < 0)):
            rows[unknown] = [self._added_rows.get(key, -1) for key in keys[unknown].view(np.uint64).tolist()]
        return rows

    def known_rows(self, items: Sequence[Any]) -> np.ndarray:
        """The rows of a caller's items, once each and in ascending order. Unknown and missing ones are dropped."""
        keys, present = canonical_keys(self.read_ids(items))
        rows = self.rows_of(keys if present is None else keys[present])
        return np.unique(rows[rows >= 0])

    def ids(self, rows: np.ndarray) -> list[Any]:
        """The items of these rows, as the log writes them."""
        known = len(self.catalogue)
        found = self.catalogue.items.take(np.minimum(rows, known - 1)).to_pylist()
        for place in np.flatnonzero(rows >= known).tolist():
            found[place] = self._added_ids[rows[place] - known]
        return found

    def all_ids(self) -> pa.Array:
        """In the catalogue's type if every added ID fits that, and otherwise as text."""
        items = self.catalogue.items
        if not self._added_ids:
            return items
        try:
            return pa.concat_arrays([items, pa.array(self._added_ids, items.type)])
        except (pa.ArrowException, OverflowError):
            added = pa.array(map(str, self._added_ids), pa.large_string())
            return pa.concat_arrays([items.cast(pa.large_string()), added])

    def attribute(self, name: str, asked_by: str) -> Attribute:
        """The column of this name, in any case of its letters. `asked_by` starts the message if there is none."""
        if (found := self._spelling(name)) is None:
            hint = suggestion(name[:200], self.columns)
            raise UserError(f"{asked_by} names {name!r:.60}, which is no column of the items. {hint}")
        return self._attributes[found]

    def table(self) -> pa.Table:
        rows = np.arange(len(self))
        attributes = {name: attribute.take(rows) for name, attribute in self._attributes.items()}
        return pa.table({self.item_column: self.all_ids(), **attributes})

    def read(self, rows: Sequence[Mapping[str, Any]], strict: bool = True) -> Update:
        """Checks rows that each have the item column and any others. It changes nothing.

        Unless `strict`, a value that its column cannot hold reads as missing, and any name makes a new column.
        """
        given: dict[str, dict[int, Any]] = defaultdict(dict)
        names: dict[str, str] = {}
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} must map columns to values, but is {row!r:.60}.")
            for key, value in row.items():
                if key not in names:
                    names[key] = self._column_for(str(key), list(given), strict)
                if number in given[names[key]]:
                    raise BadValueError("it is given twice, in two spellings.", number, names[key])
                given[names[key]][number] = value
        ids = given.pop(self.item_column, {})
        items = self.read_ids([ids.get(number) for number in range(len(rows))])
        if (present := canonical_keys(items)[1]) is not None and not present.all():
            raise BadValueError("the row names no item.", int(present.argmin()), self.item_column)
        return Update(items, [self._change(name, values, strict) for name, values in given.items()])

    def apply(self, update: Update) -> np.ndarray:
        """Returns the row of each of the update's items."""
        keys, _ = canonical_keys(update.items)
        for place in np.flatnonzero(self.rows_of(keys) < 0).tolist():
            if (key := int(keys[place])) not in self._added_rows:
                self._added_rows[key] = len(self)
                self._added_ids.append(self._as_logged(update.items[place : place + 1]))
        rows = self.rows_of(keys)
        for name, places, values in update.changes:
            self._attributes.setdefault(name, Attribute(name, pa.nulls(0), None)).set(rows[places], values)
        self.version += 1
        return rows

    def _change(self, name: str, by_row: dict[int, Any], strict: bool) -> Change:
        attribute = self._attributes.get(name) or Attribute(name, pa.nulls(0), None)
        places = np.array(list(by_row))
        values = list(by_row.values())
        try:
            return Change(name, places, attribute.read(values))
        except BadValueError as error:
            error.row = None if error.row is None else int(places[error.row])
            if strict:
                raise
        if attribute.type == pa.null():
            first = next((value for value in values if value is not None and _fits(attribute, value)), None)
            attribute = Attribute(name, attribute.read([first]), None)
        return Change(name, places, attribute.read([value if _fits(attribute, value) else None for value in values]))

    def _spelling(self, name: str) -> str | None:
        if name in self._attributes:
            return name
        return next((known for known in self._attributes if folded(known) == folded(name)), None)

    def _column_for(self, key: str, met: list[str], strict: bool) -> str:
        """The column that a row's key stands for. `met` are those of the keys before it."""
        known = list(dict.fromkeys([*self.columns, *met]))
        if key in known:
            return key
        if found := next((name for name in known if folded(name) == folded(key)), None):
            return found
        if not strict:
            return key
        if not 0 < len(key) <= _LONGEST_NAME or len(known) >= self.catalogue.table.num_columns + _MOST_NEW_COLUMNS:
            raise UserError(
                f"Cannot add the column {key!r:.60}. Items may gain {_MOST_NEW_COLUMNS} columns, with names of 1 to "
                f"{_LONGEST_NAME} characters."
            )
        # size_2 is another column than size_1, and no slip.
        others = [name for name in self.columns if name.rstrip("0123456789") != key.rstrip("0123456789")]
        for near in difflib.get_close_matches(key, others, 1, 0.8):
            raise UserError(f"The items have no column {key!r}. Did you mean {near!r}? If not, name it otherwise.")
        return key

    def _as_logged(self, item: pa.Array) -> Any:
        """In the catalogue's type, where that keeps it the same ID."""
        with suppress(pa.ArrowException):
            cast = item.cast(self.catalogue.items.type)
            if canonical_keys(cast)[0] == canonical_keys(item)[0]:
                return cast[0].as_py()
        return item[0].as_py()


def _fits(attribute: Attribute, value: Any) -> bool:
    try:
        attribute.read([value])
    except BadValueError:
        return False
    return True
