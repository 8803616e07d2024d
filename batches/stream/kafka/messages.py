"""Reads the rows of a Kafka message from JSON or Arrow, and turns the rows of several messages into one batch."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.features.columns import InputColumn
from jagline.batches.sources.convert import as_lists
from jagline.batches.sources.dicts import column_values, key_names
from jagline.batches.sources.files import brief
from jagline.batches.sources.objects import from_objects
from jagline.batches.sources.plain import UNTYPED
from jagline.batches.stream.wire import check_size, read_batches
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract

log = logging.getLogger("jagline")

Rows: TypeAlias = list[dict[str, Any]] | pa.RecordBatch

_ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1")
# If this many rows in succession lack a column, the producer has probably stopped sending it.
_ABSENT_ROWS = 10_000


def read_message(value: bytes, max_bytes: int) -> Rows:
    """Reads a JSON object, an array or lines of those, or Arrow IPC data. Raises `UserError` for anything else."""
    check_size(len(value), max_bytes)
    if value.startswith(_ARROW_STARTS):
        batch = read_batches(pa.py_buffer(value))
        check_size(max(batch.get_total_buffer_size(), batch.num_rows), max_bytes)
        return batch
    try:
        rows = _json_value(value)
    except (ValueError, RecursionError) as error:
        if value.startswith(b"\0"):
            raise UserError("It starts as a schema registry's messages do. Send plain JSON or Arrow.") from None
        raise UserError(f"It is neither JSON nor an Arrow IPC stream: {brief(error)}.") from None
    if type(rows) is dict:
        return [rows]
    if type(rows) is not list or any(type(row) is not dict for row in rows):
        raise UserError(f"It must be a JSON object or an array of objects, and is {brief(Exception(rows)):.60}.")
    return rows


def _json_value(value: bytes) -> Any:
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        lines = [line for line in error.doc.split("\n") if line.strip()]
        if error.msg != "Extra data" or len(lines) < 2:
            raise
        return [json.loads(line) for line in lines]


class JsonColumns:
    """Turns JSON objects into batches, as the server does for a request. A key that an object lacks is a missing value.

    `optional` columns come from side tables. `ignored` columns are known not to be misspellings of a needed one.
    """

    def __init__(
        self, needed: Sequence[str], optional: Sequence[str], ignored: Sequence[str], contract: Contract
    ) -> None:
        self._needed = needed
        self._optional = optional
        self._contract = contract
        self._known = [InputColumn(name, "id") for name in dict.fromkeys([*needed, *contract.columns, *ignored])]
        self._absent_rows: Counter[str] = Counter()
        self._warned_absent: set[str] = set()

    def batch(self, rows: list[dict[str, Any]]) -> pa.RecordBatch:
        """Returns the rows as a batch. Whether a row is refused does not depend on the rows that come with it."""
        columns = {name: column_values(rows, name, self._known) for name in [*self._needed, *self._optional]}
        self._check_not_foreign(rows, [values for values in columns.values() if values])
        arrays = {}
        for name, values in columns.items():
            if values is None and name in self._needed:
                self._check_absence(rows, name)
                values = [None] * len(rows)
            elif values is not None:
                self._absent_rows[name] = 0
            if values is not None:
                arrays[name] = self._array(values, name)
        return pa.RecordBatch.from_pydict(arrays)

    def _array(self, values: list[Any], name: str) -> pa.Array:
        rule = self._contract.rule(name) or ColumnRule(type="text")
        try:
            array = from_objects(values, rule)
            array = array.cast(UNTYPED) if pa.types.is_null(array.type) else array
            return as_lists(array, rule) if rule.listed and not is_list(array.type) else array
        except BadValueError as error:
            error.column = name
            raise

    def _check_not_foreign(self, rows: list[dict[str, Any]], columns: list[list[Any]]) -> None:
        """Refuses a row that has a value for none of the model's columns."""
        empty = list(range(len(rows)))
        for values in columns:
            empty = [number for number in empty if values[number] is None]
        if empty:
            keys = ", ".join(map(repr, key_names([rows[empty[0]]]))) or "none"
            problem = f"the message has no value for it, or for any other of the model's. Its keys are {keys:.200}."
            raise BadValueError(problem, empty[0], self._needed[0])

    def _check_absence(self, rows: list[dict[str, Any]], name: str) -> None:
        """Refuses rows that misspell the column `name`, and warns once if many in succession lack it."""
        # `column_values` looks for misspellings only if some row has the column, so one is added.
        if "." not in name:
            column_values([*rows, {name: None}], name, self._known)
        rule = self._contract.rule(name)
        if (rule is None or rule.absent is None) and name not in self._warned_absent:
            self._absent_rows[name] += len(rows)
            if self._absent_rows[name] >= _ABSENT_ROWS:
                self._warned_absent.add(name)
                log.warning("The last %s messages lack the key %r, which is missing there.", f"{_ABSENT_ROWS:,}", name)
