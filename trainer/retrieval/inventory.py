"""The item table as it is now: the model's catalogue, with the items that were changed or added after training."""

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
_TYPO_SIMILARITY = 0.8  # a new column whose name is this similar to another's is taken for a typo


class UnknownItemError(UserError):
    """A caller asks about an item that the inventory lacks."""


class Change(NamedTuple):
    """New values for one column."""

    column: str
    item_indices: np.ndarray  # for each value, the index of its item in the `Update`
    values: pa.Array


class Update(NamedTuple):
    """Changes to items, which have been read and checked but not yet applied."""

    items: pa.Array
    changes: list[Change]


class Inventory:
    """Holds every item's ID and current attributes. It is not thread-safe.

    An item is identified by its row. The catalogue's items come first, and added ones follow. `read_ids` reads a
    caller's item IDs by the model's input contract.
    """

    def __init__(self, catalogue: Catalogue, contract: Contract, read_ids: Callable[[Sequence[Any]], pa.Array]) -> None:
        self.catalogue = catalogue
        self.item_column, *names = catalogue.table.column_names
        self.read_ids = read_ids
        self.version = 0  # rises with every change
        self._attributes = {
            name: Attribute(name, catalogue.table[name].combine_chunks(), contract.rule(name)) for name in names
        }
        self._added_rows: dict[int, int] = {}  # the row of each added item, by its canonical key
        self._added_ids: list[Any] = []

    def __len__(self) -> int:
        return len(self.catalogue) + len(self._added_ids)

    @property
    def columns(self) -> list[str]:
        return [self.item_column, *self._attributes]

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the row for each canonical key, or -1 for an unknown item."""
        rows = self.catalogue.rows_of(keys)
        if self._added_rows and len(unknown := np.flatnonzero(rows < 0)):
            rows[unknown] = [self._added_rows.get(key, -1) for key in keys[unknown].view(np.uint64).tolist()]
        return rows

    def known_rows(self, items: Sequence[Any]) -> np.ndarray:
        """Returns the distinct rows of a caller's items, ascending. Unknown and missing items are dropped."""
        keys, present = canonical_keys(self.read_ids(items))
        rows = self.rows_of(keys if present is None else keys[present])
        return np.unique(rows[rows >= 0])

    def ids(self, rows: np.ndarray) -> list[Any]:
        """Returns the IDs of the items at these rows, as the log writes them."""
        catalogue_size = len(self.catalogue)
        ids = self.catalogue.items.take(np.minimum(rows, catalogue_size - 1)).to_pylist()
        for index in np.flatnonzero(rows >= catalogue_size).tolist():
            ids[index] = self._added_ids[rows[index] - catalogue_size]
        return ids

    def all_ids(self) -> pa.Array:
        """Returns every item's ID: in the catalogue's type if all added IDs fit it, and otherwise as text."""
        items = self.catalogue.items
        if not self._added_ids:
            return items
        try:
            return pa.concat_arrays([items, pa.array(self._added_ids, items.type)])
        except (pa.ArrowException, OverflowError):
            added = pa.array(map(str, self._added_ids), pa.large_string())
            return pa.concat_arrays([items.cast(pa.large_string()), added])

    def attribute(self, name: str, asked_by: str) -> Attribute:
        """Returns the column of this name, ignoring case. If there is none, `asked_by` begins the error message."""
        if (column := self._spelling(name)) is None:
            hint = suggestion(name[:200], self.columns)
            raise UserError(f"{asked_by} names {name!r:.60}, which is no column of the items. {hint}")
        return self._attributes[column]

    def table(self) -> pa.Table:
        rows = np.arange(len(self))
        attributes = {name: attribute.take(rows) for name, attribute in self._attributes.items()}
        return pa.table({self.item_column: self.all_ids(), **attributes})

    def read(self, rows: Sequence[Mapping[str, Any]], strict: bool = True) -> Update:
        """Checks a caller's rows, each with the item column and any others, and changes nothing.

        Without `strict`, a value that its column cannot hold reads as missing, and any name may make a new column.
        """
        cells: dict[str, dict[int, Any]] = defaultdict(dict)  # by column, and then by row
        column_of_key: dict[str, str] = {}  # the column that each key of the rows stands for
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} must map columns to values, but is {row!r:.60}.")
            for key, value in row.items():
                if key not in column_of_key:
                    column_of_key[key] = self._column_for(str(key), list(cells), strict)
                if number in cells[column_of_key[key]]:
                    raise BadValueError("it is given twice, in two spellings.", number, column_of_key[key])
                cells[column_of_key[key]][number] = value
        ids = cells.pop(self.item_column, {})
        items = self.read_ids([ids.get(number) for number in range(len(rows))])
        if (present := canonical_keys(items)[1]) is not None and not present.all():
            raise BadValueError("the row names no item.", int(present.argmin()), self.item_column)
        return Update(items, [self._change(name, values, strict) for name, values in cells.items()])

    def apply(self, update: Update) -> np.ndarray:
        """Adds the new items and sets the new values. Returns the row of each of the update's items."""
        keys, _ = canonical_keys(update.items)
        for index in np.flatnonzero(self.rows_of(keys) < 0).tolist():
            if (key := int(keys[index])) not in self._added_rows:
                self._added_rows[key] = len(self)
                self._added_ids.append(self._as_logged(update.items[index : index + 1]))
        rows = self.rows_of(keys)
        for name, item_indices, values in update.changes:
            self._attributes.setdefault(name, Attribute(name, pa.nulls(0), None)).set(rows[item_indices], values)
        self.version += 1
        return rows

    def _change(self, name: str, by_row: dict[int, Any], strict: bool) -> Change:
        """Converts one column's new values to that column's type."""
        attribute = self._attributes.get(name) or Attribute(name, pa.nulls(0), None)
        item_indices = np.array(list(by_row))
        values = list(by_row.values())
        try:
            return Change(name, item_indices, attribute.read(values))
        except BadValueError as error:
            error.row = None if error.row is None else int(item_indices[error.row])
            if strict:
                raise
        # A new column takes its type from its first valid value, and the values that do not fit become missing.
        if attribute.type == pa.null():
            first = next((value for value in values if value is not None and _fits(attribute, value)), None)
            attribute = Attribute(name, attribute.read([first]), None)
        return Change(
            name, item_indices, attribute.read([value if _fits(attribute, value) else None for value in values])
        )

    def _spelling(self, name: str) -> str | None:
        if name in self._attributes:
            return name
        return next((known for known in self._attributes if folded(known) == folded(name)), None)

    def _column_for(self, key: str, earlier_columns: list[str], strict: bool) -> str:
        """Returns the column that a row's key stands for, which may be new.

        `earlier_columns` are those that the call's earlier keys stood for.
        """
        known = list(dict.fromkeys([*self.columns, *earlier_columns]))
        if key in known:
            return key
        if match := next((name for name in known if folded(name) == folded(key)), None):
            return match
        if not strict:
            return key
        if not 0 < len(key) <= _LONGEST_NAME or len(known) >= self.catalogue.table.num_columns + _MOST_NEW_COLUMNS:
            raise UserError(
                f"Cannot add the column {key!r:.60}. Items may gain {_MOST_NEW_COLUMNS} columns, with names of 1 to "
                f"{_LONGEST_NAME} characters."
            )
        # Names that differ only in a final number, such as size_1 and size_2, are not typos of each other.
        others = [name for name in self.columns if name.rstrip("0123456789") != key.rstrip("0123456789")]
        for near in difflib.get_close_matches(key, others, n=1, cutoff=_TYPO_SIMILARITY):
            raise UserError(f"The items have no column {key!r}. Did you mean {near!r}? If not, name it otherwise.")
        return key

    def _as_logged(self, item: pa.Array) -> Any:
        """Returns a one-item array's ID, in the catalogue's type if it is still the same ID in that type."""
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
