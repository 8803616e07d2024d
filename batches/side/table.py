"""Tables of user or item features, looked up by canonical key. Training and serving join through the same code."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from jagline.batches.encode.arrays import BadValueError, is_list, is_text, numbers, offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.vocabulary import Vocabulary
from jagline.batches.side.filling import filled, per_key
from jagline.batches.side.storage import Device, FeatureStorage, NumpyStorage, integer_indices, to_device
from jagline.batches.sources.base import SourceFile
from jagline.batches.sources.composing import composed
from jagline.batches.sources.contract import converted
from jagline.batches.sources.plain import layout, plain_table, with_values
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import ColumnRule, Contract, folded

log = logging.getLogger("jagline")

_VERSION = 1
_METADATA_KEY = b"jagline.side_table"
_JUDGED_LOOKUPS = 1000
_FEWEST_JUDGED_KEYS = 20
_LOW_HIT_RATE = 0.25
_SIZED_ROWS = 256


class SideTable(FeatureStorage):
    """An Arrow table with one row per value of its `key` column. Thread-safe.

    `on` is the column of the joined rows that holds the key, by default of the same name. `schema` has the columns
    that a join adds, each with `prefix`. A list of keys gives a parallel list of values.
    """

    def __init__(
        self, table: pa.Table, key: str, on: str | None = None, prefix: str = "", name: str = "the side table"
    ) -> None:
        self.name = name
        self.key = key
        self.on = on or key
        self.prefix = prefix
        self.files: list[SourceFile] = []  # what it was read from
        self.rules: dict[str, ColumnRule] = {}  # how those of its columns that were text there were read
        self.categorical: frozenset[str] = frozenset()
        self.composes = False  # whether its keys are in Unicode's form NFC, which those of the rows then take too
        self._warned = False
        self.counters = {"lookups": 0, "hits": 0}
        self._counting = threading.Lock()
        self._widths: dict[str, int] = {}
        self._table = plain_table(table, name)
        self.skipped = {prefix + column: reason for column, reason in layout(table.schema).skipped.items()}
        if key not in self._table.schema.names:
            raise UserError(f"{name} has no usable key column {key!r}. {suggestion(key, self._table.schema.names)}")
        self.schema = pa.schema((prefix + field.name, field.type) for field in self._table.schema if field.name != key)
        self._index = self._build_index()

    @staticmethod
    def from_arrow(table: pa.Table, name: str = "the side table") -> "SideTable":
        """The inverse of `to_arrow`."""
        stored = json.loads((table.schema.metadata or {}).get(_METADATA_KEY, b"{}"))
        if stored.get("version") != _VERSION:
            raise UserError(f"{name} is not a side table of version {_VERSION}. Export it again with this jagline.")
        return SideTable(table, stored["key"], stored["on"], stored["prefix"], name)

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The key and these columns of `schema` (default: all), with the join's options in the schema's metadata."""
        names = [self._stored_name(column) for column in (self.schema.names if columns is None else columns)]
        rows = np.arange(len(self))
        arrays = [self._table[self.key], *(self._take(name, rows) for name in names)]
        options = {"version": _VERSION, "key": self.key, "on": self.on, "prefix": self.prefix}
        return pa.table(arrays, names=[self.key, *names], metadata={_METADATA_KEY: json.dumps(options)})

    def __len__(self) -> int:
        return self._table.num_rows

    def row_bytes(self, columns: Sequence[str]) -> float:
        rows = np.arange(0, len(self), max(1, len(self) // _SIZED_ROWS))
        return sum(self._take(self._stored_name(column), rows).nbytes for column in columns) / max(1, len(rows))

    def find(self, keys: pa.Array) -> np.ndarray:
        """Each key's row, or -1."""
        rows, lookups = self._find(keys)
        self._count(lookups, int((rows >= 0).sum()))
        return rows

    def check_matches(self, keys: pa.Array, source: str) -> None:
        """Warns if the table has few of `keys`, a sample of the rows of `source`."""
        rows, lookups = self._find(keys.flatten() if is_list(keys.type) else keys)
        if lookups >= _FEWEST_JUDGED_KEYS:
            self._judge(lookups, int((rows >= 0).sum()), f"in {source}")

    def join(
        self, batch: pa.RecordBatch, columns: Sequence[str] | None = None, contract: Contract | None = None
    ) -> pa.RecordBatch:
        """`batch` and these columns of `schema` (default: all), which are null where the key is missing or unknown.

        With a trained model's `contract` they are read by it, and the batch may bring its own values for those keys.
        """
        columns = self.schema.names if columns is None else columns
        if not columns:
            return batch
        own = {folded(name): name for name in batch.schema.names} if contract else {}
        self.check_clashes([] if contract else batch.schema.names, columns)
        keys = self._key_column(batch)
        listed = is_list(keys.type)
        rows = self.find(keys.flatten() if listed else keys)
        for column in columns:
            values = self._take(self._stored_name(column), rows)
            if listed and is_list(values.type):
                raise UserError(f"Column {column!r} of {self.name} cannot be joined: {self.nested_lists}.")
            if contract and (rule := contract.rule(column)):
                values = converted(values, column, rule.replace(listed=None) if listed else rule)
            if name := own.get(folded(column)):
                try:
                    values = filled(values, per_key(batch[name], keys) if listed else batch[name], rows < 0)
                except BadValueError as error:
                    error.column = column
                    raise
                batch = batch.drop_columns([name])
            batch = batch.append_column(column, with_values(keys, values) if listed else values)
        return batch

    @property
    def nested_lists(self) -> str:
        return f"it holds lists, and so does the key {self.on!r}; join it by a column with one key per row"

    def check_clashes(self, names: Sequence[str], columns: Sequence[str]) -> None:
        taken = {name.casefold() for name in names}
        for column in columns:
            if column.casefold() in taken:
                raise UserError(
                    f"Both the rows and {self.name} have a column {column!r}. "
                    "Give the join a `prefix`, or leave the column out of its `columns`."
                )

    def fetch(
        self,
        indices: Tensor,
        device: Device,
        pin_memory: bool = False,
        columns: Sequence[str] | None = None,
        fill: int = -1,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """A tensor per column for these integer keys. A missing value is NaN, or `fill` where the column is integer.

        The columns must hold numbers, or lists of numbers that are all of one length; `join` serves any column.
        """
        keys = integer_indices(indices)
        rows = self.find(pa.array(keys.reshape(-1)))
        fetched = {}
        for column in self.schema.names if columns is None else columns:
            dense = self._dense(self._stored_name(column), rows, fill)
            fetched[column] = to_device(
                torch.from_numpy(dense.reshape(keys.shape + dense.shape[1:])), device, pin_memory
            )
        return fetched

    def _find(self, keys: pa.Array) -> tuple[np.ndarray, int]:
        """Also gives the number of keys that are not missing."""
        values, present = canonical_keys(composed(keys) if self.composes else keys)
        rows = self._index.lookup(values).astype(np.int64) - 1
        if present is not None:
            rows[~present] = -1
        return rows, len(rows) if present is None else int(present.sum())

    def _take(self, name: str, rows: np.ndarray) -> pa.Array:
        return self._table[name].take(pa.array(rows, mask=rows < 0))

    def _width(self, name: str) -> int:
        shortest, longest = pc.min_max(self._table[name].value_lengths()).as_py().values()
        if shortest != longest:
            raise UserError(f"Column {name!r} of {self.name} has lists of several lengths. Leave it out of `columns`.")
        return longest or 0

    def _dense(self, name: str, rows: np.ndarray, fill: int) -> np.ndarray:
        array = self._take(name, rows)
        entries = array.flatten() if is_list(array.type) else array
        if is_text(entries.type):
            raise UserError(
                f"Column {name!r} of {self.name} is text, which no tensor holds. Leave it out of `columns`."
            )
        values, present = numbers(entries)
        missing = np.array(np.nan if values.dtype.kind == "f" else fill).astype(values.dtype)
        values = values.copy() if present is None else np.where(present, values, missing)
        if entries is array:
            return values
        if name not in self._widths:
            self._widths[name] = self._width(name)
        dense = np.full((len(rows), self._widths[name]), missing)
        if len(values):
            dense[array.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(-1, self._widths[name])
        return dense

    def _stored_name(self, column: str) -> str:
        if self.schema.get_field_index(column) < 0:
            raise UserError(f"{self.name} adds no column {column!r}. {suggestion(column, self.schema.names)}")
        return column.removeprefix(self.prefix)

    def _key_column(self, batch: pa.RecordBatch) -> pa.Array:
        columns = layout(batch.schema).columns
        alike = [self.on] if self.on in columns else [name for name in columns if folded(name) == folded(self.on)]
        if len(alike) != 1:
            raise UserError(f"The rows have no column {self.on!r}, the key into {self.name}. Add it.")
        return columns[alike[0]].extract(batch.column(columns[alike[0]].field))

    def _build_index(self) -> Vocabulary:
        if is_list(self._table[self.key].type):
            raise UserError(f"The key column {self.key!r} of {self.name} holds lists. Give each row one key.")
        keys, present = canonical_keys(self._table[self.key])
        if present is not None and not present.all():
            raise UserError(
                f"Row {present.argmin()} of {self.name} has no value in the key column {self.key!r}. "
                "Drop the rows without a key."
            )
        ordered = np.sort(keys)
        if (repeats := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            first, second = np.flatnonzero(keys == repeats[0])[:2]
            raise UserError(
                f"{self.name} has the duplicate key {self._table[self.key][first].as_py()!r:.60} in column "
                f"{self.key!r}, rows {first} and {second}. Keep one row per key."
            )
        return Vocabulary(keys)

    def _count(self, lookups: int, hits: int) -> None:
        with self._counting:
            before = self.counters["lookups"]
            self.counters["lookups"] += lookups
            self.counters["hits"] += hits
            if before < _JUDGED_LOOKUPS <= before + lookups:
                self._judge(self.counters["lookups"], self.counters["hits"], "so far")

    def _judge(self, lookups: int, hits: int, where: str) -> None:
        """A table may be meant for a few of the rows, which only its owner knows."""
        if hits < _LOW_HIT_RATE * lookups and not self._warned:
            self._warned = True
            message = "Only %.1f%% of the values of %r %s are keys of %s. Check that both spell their keys alike."
            log.warning(message, 100 * hits / lookups, self.on, where, self.name)


class VectorTable(SideTable):
    """One vector column over a matrix, which may be a memory map. Without `keys`, the row numbers are the keys."""

    def __init__(
        self,
        matrix: np.ndarray,
        column: str,
        on: str,
        keys: pa.Array | pa.ChunkedArray | None = None,
        prefix: str = "",
        name: str = "the matrix",
        check_unchanged: Callable[[], None] = lambda: None,
    ) -> None:
        if matrix.ndim != 2 or not matrix.shape[1] or matrix.dtype.kind not in "iuf" or matrix.dtype.itemsize > 8:
            raise UserError(f"{name} holds {matrix.dtype} in the shape {matrix.shape}. Save a matrix of numbers.")
        if keys is not None and len(keys) != len(matrix):
            raise UserError(f"{name} has {len(matrix)} rows but {len(keys)} keys. Give one key per row, in order.")
        key = "key" if column != "key" else "row"
        super().__init__(pa.table({key: np.arange(len(matrix)) if keys is None else keys}), key, on, prefix, name)
        self._storage = NumpyStorage(matrix)
        self._check_unchanged = check_unchanged
        self._dtype = np.dtype(np.float32 if matrix.dtype.str[1:] == "f2" else matrix.dtype.newbyteorder("="))
        self.schema = pa.schema([(prefix + column, pa.list_(pa.from_numpy_dtype(self._dtype)))])

    def _take(self, name: str, rows: np.ndarray) -> pa.Array:
        self._check_unchanged()  # a map shows whatever is written to its file, and reading past a new end is fatal
        found = rows >= 0
        values = self._storage.take(rows[found]).astype(self._dtype, copy=False).reshape(-1)
        offsets = offsets_of(found * self._width(name))
        build, kind = (pa.LargeListArray, pa.int64()) if len(values) >= 2**31 else (pa.ListArray, pa.int32())
        return build.from_arrays(pa.array(offsets, kind), values, mask=None if found.all() else pa.array(~found))

    def _width(self, name: str) -> int:
        return self._storage.array.shape[1]
