"""A bundle's embedding tables: their stored form, and lookups and updates in plain NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.collate import Jagged
from jagline.batches.keys.hashing import mix
from jagline.configs.layout import Collection
from jagline.embeddings.dynamic.id_map import IdMap

Arrays = dict[str, np.ndarray]
_STORED_TYPES = {"fp32": np.float32, "fp16": np.float16, "int8": np.uint8}
_NO_KEYS = np.zeros(0, np.int64)
_UNLIMITED_IDS = 2**62


def stored_rows(weights: np.ndarray, dtype: str) -> Arrays:
    """Converts float32 rows to the arrays that a bundle stores for this `dtype`.

    int8 spreads 256 levels between each row's least and greatest value, which are read back as `weight * scale +
    offset`.
    """
    if dtype != "int8":
        return {"weight": weights.astype(_STORED_TYPES[dtype], copy=False)}
    offset = weights.min(1, keepdims=True)
    scale = (weights.max(1, keepdims=True) - offset) / np.float32(255)
    levels = weights - offset
    levels /= np.where(scale > 0, scale, np.float32(1))
    return {"weight": np.rint(levels, out=levels).clip(0, 255).astype(np.uint8), "scale": scale, "offset": offset}


@dataclass
class TableRows:
    """The rows of a whole table, or those that have changed in it."""

    values: Arrays  # as `stored_rows` gives them
    keys: np.ndarray | None  # a dynamic table's IDs, or row numbers, as int64; None for a whole static table
    removed: np.ndarray | None = None  # the IDs that lost their rows; None if these rows replace the table

    def to_arrays(self) -> Arrays:
        extras = {"keys": self.keys, "removed": self.removed}
        return self.values | {name: array for name, array in extras.items() if array is not None}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "TableRows":
        keys = arrays.pop("keys", None)
        removed = arrays.pop("removed", None)
        return TableRows(arrays, keys, removed)


class _Matrix:
    """Embedding rows kept in their stored type, and converted to float32 as they are read."""

    def __init__(self, rows: int, dim: int, dtype: str) -> None:
        self.arrays = {
            name: np.zeros((rows, array.shape[1]), array.dtype)
            for name, array in stored_rows(np.zeros((0, dim), np.float32), dtype).items()
        }

    def __len__(self) -> int:
        return len(self.arrays["weight"])

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self.arrays["weight"].take(rows, 0).astype(np.float32, copy=False)
        if "scale" in self.arrays:
            values *= self.arrays["scale"].take(rows, 0)
            values += self.arrays["offset"].take(rows, 0)
        return values

    def write(self, rows: np.ndarray | slice, values: Arrays) -> None:
        for name, array in self.arrays.items():
            array[rows] = values[name]

    def fits(self, values: Arrays, rows: int) -> bool:
        """Returns whether `values` are `rows` rows of this matrix's width and type."""
        return {name: (array.shape, array.dtype) for name, array in values.items()} == {
            name: ((rows, array.shape[1]), array.dtype) for name, array in self.arrays.items()
        }

    def grow(self, rows: int) -> None:
        self.arrays = {name: np.pad(array, ((0, rows - len(array)), (0, 0))) for name, array in self.arrays.items()}


class _DynamicTable:
    """Maps IDs to slots of a matrix that grows as needed. Slot 0 holds zeros, for the IDs that have no row."""

    def __init__(self, dim: int, dtype: str) -> None:
        self.matrix = _Matrix(1, dim, dtype)
        self._map = IdMap(_UNLIMITED_IDS)
        self._free_slots = _NO_KEYS

    def slots(self, mixed_keys: np.ndarray) -> np.ndarray:
        return np.maximum(self._map.find(mixed_keys.view(np.uint64)), 0)

    def apply(self, change: TableRows) -> None:
        if change.removed is None:
            self._map = IdMap(_UNLIMITED_IDS)
            self._free_slots = np.arange(1, len(self.matrix))
        else:
            removed = mix(change.removed.view(np.uint64))
            slots = self.slots(removed)
            self._map.remove(removed[slots > 0])
            self._free_slots = np.concatenate([slots[slots > 0], self._free_slots])
        keys = mix((_NO_KEYS if change.keys is None else change.keys).view(np.uint64))
        slots = self.slots(keys)
        new = np.flatnonzero(slots == 0)
        if (lacking := len(new) - len(self._free_slots)) > 0:
            size = len(self.matrix)
            self.matrix.grow(size + max(lacking, size // 4))
            self._free_slots = np.concatenate([self._free_slots, np.arange(size, len(self.matrix))])
        slots[new] = self._free_slots[: len(new)]
        self._free_slots = self._free_slots[len(new) :]
        self._map.insert(keys[new], slots[new])
        self.matrix.write(slots, change.values)


class BundleTables:
    """All embedding tables of a bundle. It is not thread-safe.

    The static tables of a collection lie end to end in one matrix, so that one call reads from them all.
    """

    def __init__(self, collections: list[Collection], dtype: str) -> None:
        self.collections = collections
        # For each static collection, its matrix and the first row of each of its tables.
        self._static: dict[str, tuple[_Matrix, np.ndarray]] = {}
        # For each static table, its collection's matrix and its rows in that.
        self._table_ranges: dict[str, tuple[_Matrix, range]] = {}
        self._dynamic: dict[str, _DynamicTable] = {}
        for collection in collections:
            if collection.kind == "dynamic":
                self._dynamic |= {table.name: _DynamicTable(table.dim, dtype) for table in collection.tables}
                continue
            starts = offsets_of(np.array([table.rows for table in collection.tables]))
            matrix = _Matrix(int(starts[-1]), collection.tables[0].dim, dtype)
            self._static[collection.name] = matrix, starts[:-1]
            for table, start in zip(collection.tables, starts.tolist(), strict=False):
                self._table_ranges[table.name] = matrix, range(start, start + table.rows)

    def fits(self, table: str, change: TableRows) -> bool:
        """Returns whether `change` has the table's shapes and types, with ascending keys that are in range."""
        keys = change.keys
        removed = change.removed
        for ids in (keys, removed):
            if ids is not None and (ids.dtype != np.int64 or ids.ndim != 1 or (ids[1:] <= ids[:-1]).any()):
                return False
        if table in self._dynamic:
            return keys is not None and self._dynamic[table].matrix.fits(change.values, len(keys))
        if table not in self._table_ranges:
            return False
        matrix, rows = self._table_ranges[table]
        if keys is None:
            return matrix.fits(change.values, len(rows))
        return matrix.fits(change.values, len(keys)) and bool(((keys >= 0) & (keys < len(rows))).all())

    def apply(self, table: str, change: TableRows) -> None:
        if table in self._dynamic:
            return self._dynamic[table].apply(change)
        matrix, rows = self._table_ranges[table]
        matrix.write(slice(rows.start, rows.stop) if change.keys is None else change.keys + rows.start, change.values)

    def look_up(self, batch: Mapping[str, Jagged]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Returns each collection's rows for the batch's distinct IDs, and where the IDs without a row are.

        Those are given by dynamic table, as the values that the `Collator`'s inverse indices have for them.
        """
        lookups = []
        unknown = {}
        first_index = 1  # the inverse index 0 means a missing ID
        for collection in self.collections:
            ids = batch[collection.name]
            counts = ids.lengths[:, 0]
            if collection.name in self._static:
                matrix, starts = self._static[collection.name]
                lookups.append(matrix.read(ids.values + starts.repeat(counts)))
            else:
                parts = []
                bounds = offsets_of(counts)
                for name, start, stop in zip(ids.keys, bounds, bounds[1:], strict=False):
                    slots = self._dynamic[name].slots(ids.values[start:stop])
                    parts.append(self._dynamic[name].matrix.read(slots))
                    if not slots.all():
                        unknown[name] = first_index + start + np.flatnonzero(slots == 0)
                lookups.append(np.concatenate(parts))
            first_index += len(ids.values)
        return lookups, unknown

    def weights(self, table: str) -> np.ndarray:
        """Returns the whole table in float32, in the order of `row_numbers`."""
        if table in self._dynamic:
            matrix = self._dynamic[table].matrix
            return matrix.read(np.arange(1, len(matrix)))
        matrix, rows = self._table_ranges[table]
        return matrix.read(np.arange(rows.start, rows.stop))

    def row_numbers(self, table: str, ids: np.ndarray) -> np.ndarray:
        """Returns the int64 row of each encoded ID in its table, or -1 where it has none."""
        ids = np.ascontiguousarray(ids, np.int64)
        return self._dynamic[table].slots(ids) - 1 if table in self._dynamic else ids
