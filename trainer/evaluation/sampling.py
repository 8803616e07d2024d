"""Bounded passes over a source of any size, and even samples of its rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.keys.hashing import uniform
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import RowGroup, UnreadableRowGroupError

_READ_BYTES = 2 << 30
_CHUNK_BYTES = 32 << 20
_SAMPLE_BYTES = 128 << 20
_FEWEST_PARTS = 16
_SALT = 23


def read_chunks(
    selection: Selection, columns: Sequence[str], row_limit: int
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yields chunks of the selected rows, with their numbers in the source.

    If there are more than `row_limit`, it draws about that many from row groups spread evenly over the source.
    """
    source = selection.source
    columns = list(dict.fromkeys([*columns, *filter(None, [selection.column])]))
    row_bytes = max(source.row_bytes(columns), 1.0) if selection.row_groups else 1.0
    limit = max(min(row_limit, int(_READ_BYTES / row_bytes)), 1)
    row_groups, share = _spread_row_groups(selection.row_groups, limit)
    file_starts = selection.first_row_ids()
    chunk_rows = min(max(int(_CHUNK_BYTES / row_bytes), 16), 1 << 16)
    for row_group in row_groups:
        first = int(file_starts[row_group.file]) + row_group.first_row
        try:
            for chunk in source.read(row_group, columns, chunk_rows):
                numbers = np.arange(first, first + chunk.num_rows)
                kept = selection.mask(first, chunk)
                first += chunk.num_rows
                if share < 1:  # A row group may be sorted, so its leading rows would be no sample.
                    drawn = uniform(numbers, _SALT + 1) < share
                    kept = drawn if kept is None else kept & drawn
                yield (chunk, numbers) if kept is None else (chunk.filter(kept), numbers[kept])
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise


def _spread_row_groups(row_groups: list[RowGroup], limit: int) -> tuple[list[RowGroup], float]:
    """Returns evenly spread row groups, and the share of their rows that makes `limit` rows."""
    total = sum(row_group.rows for row_group in row_groups)
    if total <= limit:
        return row_groups, 1.0
    count = min(max(len(row_groups) * limit // total, _FEWEST_PARTS), len(row_groups))
    spread = [row_groups[(2 * index + 1) * len(row_groups) // (2 * count)] for index in range(count)]
    return spread, limit / sum(row_group.rows for row_group in spread)


class Reservoir:
    """Keeps the rows whose numbers hash lowest, so any leading run of the result is an even sample too."""

    def __init__(self, schema: pa.Schema, rows: int) -> None:
        self._schema = pa.schema(field.with_nullable(True) for field in schema)
        self._size = rows
        self._threshold = 1.0
        self._tables = [self._schema.empty_table()]
        self._draws = [np.zeros(0)]
        self._added_rows = 0  # since the last shrinking
        self._added_bytes = 0

    def add(self, chunk: pa.RecordBatch, numbers: np.ndarray) -> None:
        draws = uniform(numbers, _SALT)
        kept = draws < self._threshold
        self._tables.append(pa.table(chunk.select(self._schema.names).filter(kept)).cast(self._schema))
        self._draws.append(draws[kept])
        self._added_rows += len(self._draws[-1])
        self._added_bytes += self._tables[-1].nbytes
        if self._added_rows > self._size or self._added_bytes > _SAMPLE_BYTES:
            self._shrink()

    def table(self) -> pa.Table:
        self._shrink()
        return self._tables[0]

    def _shrink(self) -> None:
        rows = pa.concat_tables(self._tables)
        draws = np.concatenate(self._draws)
        if rows.nbytes > _SAMPLE_BYTES:
            self._size = min(self._size, max(len(draws) * _SAMPLE_BYTES // rows.nbytes, 1))
        order = np.argsort(draws)[: self._size]
        if len(order) < len(draws):
            self._threshold = draws[order[-1]]
        self._tables = [rows.take(order).combine_chunks()]
        self._draws = [draws[order]]
        self._added_rows = 0
        self._added_bytes = 0


def sample_rows(selection: Selection, columns: Sequence[str], rows: int, row_limit: int) -> pa.Table:
    """Returns at most `rows` of the selected rows, in a random order, from a pass over at most `row_limit`."""
    reservoir = Reservoir(pa.schema(selection.source.schema.field(column) for column in columns), rows)
    for chunk, numbers in read_chunks(selection, columns, row_limit):
        reservoir.add(chunk, numbers)
    return reservoir.table()
