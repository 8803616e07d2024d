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
# The hit rate is checked once, after this many lookups.
_JUDGED_LOOKUPS = 1000
_FEWEST_JUDGED_KEYS = 20
_LOW_HIT_RATE = 0.25
# `row_bytes` samples about this many rows.
_SAMPLED_ROWS = 256


class SideTable(FeatureStorage):
    """An Arrow table with one row for each value of its `key` column. It is thread-safe.

    `on` is the column of the joined rows that holds the key; by default it is named like `key`. `schema` has the
    columns that a join adds, each with `prefix` before its name. Joining by a list of keys gives a parallel list of
    values.
    """

    def __init__(
        self, table: pa.Table, key: str, on: str | None = None, prefix: str = "", name: str = "the side table"
    ) -> None:
        self.name = name
        self.key = key
        self.on = on or key
        self.prefix = prefix
        self.files: list[SourceFile] = []  # the files that it was read from
        self.rules: dict[str, ColumnRule] = {}  # how its columns were parsed, if they came from text
        self.categorical: frozenset[str] = frozenset()
        # If its keys are in Unicode's form NFC, the keys to look up are brought into that form too.
        self.composes = False
        self._warned = False
        self.counters = {"lookups": 0, "hits": 0}
        self._counter_lock = threading.Lock()
        self._widths: dict[str, int] = {}
        self._table = plain_table(table, name)
        self.skipped = {prefix + column: reason for column, reason in layout(table.schema).skipped.items()}
        if key not in self._table.schema.names:
            raise UserError(f"{name} has no usable key column {key!r}. {suggestion(key, self._table.schema.names)}")
        self.schema = pa.schema((prefix + field.name, field.type) for field in self._table.schema if field.name != key)
        self._index = self._build_index()

    @staticmethod
    def from_arrow(table: pa.Table, name: str = "the side table") -> "SideTable":
        """Rebuilds a side table from the result of `to_arrow`."""
        stored = json.loads((table.schema.metadata or {}).get(_METADATA_KEY, b"{}"))
        if stored.get("version") != _VERSION:
            raise UserError(f"{name} is not a side table of version {_VERSION}. Export it again with this jagline.")
        return SideTable(table, stored["key"], stored["on"], stored["prefix"], name)

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Returns the key and these columns of `schema`, by default all. The join's options go into the metadata."""
        names = [self._stored_name(column) for column in (self.schema.names if columns is None else columns)]
        rows = np.arange(len(self))
        arrays = [self._table[self.key], *(self._take(name, rows) for name in names)]
        options = {"version": _VERSION, "key": self.key, "on": self.on, "prefix": self.prefix}
        return pa.table(arrays, names=[self.key, *names], metadata={_METADATA_KEY: json.dumps(options)})

    def __len__(self) -> int:
        return self._table.num_rows

    def row_bytes(self, columns: Sequence[str]) -> float:
        rows = np.arange(0, len(self), max(1, len(self) // _SAMPLED_ROWS))
        return sum(self._take(self._stored_name(column), rows).nbytes for column in columns) / max(1, len(rows))

    def find(self, keys: pa.Array) -> np.ndarray:
        """Returns the row of each key, or -1 if the table lacks it."""
        rows, lookups = self._find(keys)
        self._count(lookups, int((rows >= 0).sum()))
        return rows

    def check_matches(self, keys: pa.Array, source: str) -> None:
        """Warns if the table has few of `keys`, a sample of the rows of `source`."""
        rows, lookups = self._find(keys.flatten() if is_list(keys.type) else keys)
        if lookups >= _FEWEST_JUDGED_KEYS:
            self._warn_if_few_hits(lookups, int((rows >= 0).sum()), f"in {source}")

    def join(
        self, batch: pa.RecordBatch, columns: Sequence[str] | None = None, contract: Contract | None = None
    ) -> pa.RecordBatch:
        """Returns `batch` with these columns of `schema` added, by default all. They are null for a missing or unknown
        key.

        With a trained model's `contract`, the columns are converted by its rules. The batch may then have such a column
        itself, whose values are used for the keys that the table lacks.
        """
        columns = self.schema.names if columns is None else columns
        if not columns:
            return batch
        batch_spellings = {folded(name): name for name in batch.schema.names} if contract else {}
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
            if name := batch_spellings.get(folded(column)):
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
        """The reason why a column of lists cannot be joined by a list of keys, for messages."""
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
        """Looks up integer keys, and returns a tensor for each column.

        The columns must hold numbers, or lists of numbers that all have the same length. For any others, use `join`.

        Args:
            indices: The keys.
            device: The device to put the tensors on.
            pin_memory: Whether to copy through pinned memory. It has no effect without a GPU.
            columns: The columns to fetch. By default all are fetched.
            fill: The value for a missing cell or an unknown key in an integer column. In a float column it is NaN.
            **kwargs: Ignored.

        Raises:
            UserError: If a column does not exist, holds text, or has lists of several lengths.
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
        """Returns the row of each key or -1, and the number of keys that are not null."""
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
        candidates = [self.on] if self.on in columns else [name for name in columns if folded(name) == folded(self.on)]
        if len(candidates) != 1:
            raise UserError(f"The rows have no column {self.on!r}, the key into {self.name}. Add it.")
        return columns[candidates[0]].extract(batch.column(columns[candidates[0]].field))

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
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeats.size:
            first, second = np.flatnonzero(keys == repeats[0])[:2]
            raise UserError(
                f"{self.name} has the duplicate key {self._table[self.key][first].as_py()!r:.60} in column "
                f"{self.key!r}, rows {first} and {second}. Keep one row per key."
            )
        return Vocabulary(keys)

    def _count(self, lookups: int, hits: int) -> None:
        with self._counter_lock:
            before = self.counters["lookups"]
            self.counters["lookups"] += lookups
            self.counters["hits"] += hits
            if before < _JUDGED_LOOKUPS <= before + lookups:
                self._warn_if_few_hits(self.counters["lookups"], self.counters["hits"], "so far")

    def _warn_if_few_hits(self, lookups: int, hits: int, where: str) -> None:
        """Warns once of a low hit rate. It is no error, since a table may be meant for only a few of the rows."""
        if hits < _LOW_HIT_RATE * lookups and not self._warned:
            self._warned = True
            message = "Only %.1f%% of the values of %r %s are keys of %s. Check that both spell their keys alike."
            log.warning(message, 100 * hits / lookups, self.on, where, self.name)


class VectorTable(SideTable):
    """A side table of one vector column, over a matrix that may be a memory map.

    Without `keys`, the row numbers are the keys.
    """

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
        # A memory map shows whatever is written to its file, and reading past a new end kills the process.
        self._check_unchanged()
        has_row = rows >= 0
        values = self._storage.take(rows[has_row]).astype(self._dtype, copy=False).reshape(-1)
        offsets = offsets_of(np.where(has_row, self._width(name), 0))
        mask = None if has_row.all() else pa.array(~has_row)
        if len(values) >= 2**31:
            return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), values, mask=mask)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)

    def _width(self, name: str) -> int:
        return self._storage.array.shape[1]
