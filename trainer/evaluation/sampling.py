"""Bounded passes over a source of any size, and even samples of its rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.keys.hashing import uniform
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import UnreadableRowGroupError

_READ_BYTES = 2 << 30
_CHUNK_BYTES = 32 << 20
_SAMPLE_BYTES = 128 << 20
_FEWEST_PARTS = 16
_SALT = 23


def read_chunks(
    selection: Selection, columns: Sequence[str], row_limit: int
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The selected rows with their numbers in the source: all, or those of row groups spread evenly over it."""
    source = selection.source
    parts = selection.row_groups
    columns = list(dict.fromkeys([*columns, *filter(None, [selection.column])]))
    row_bytes = max(source.row_bytes(columns), 1.0) if parts else 1.0
    limit = max(min(row_limit, int(_READ_BYTES / row_bytes)), 1)
    total = sum(part.rows for part in parts)
    share = 1.0
    if total > limit:
        count = min(max(len(parts) * limit // total, _FEWEST_PARTS), len(parts))
        parts = [parts[(2 * place + 1) * len(parts) // (2 * count)] for place in range(count)]
        share = limit / sum(part.rows for part in parts)
    file_starts = selection.first_row_ids()
    chunk_rows = min(max(int(_CHUNK_BYTES / row_bytes), 16), 1 << 16)
    for part in parts:
        first = int(file_starts[part.file]) + part.first_row
        try:
            for chunk in source.read(part, columns, chunk_rows):
                numbers, kept = np.arange(first, first + chunk.num_rows), selection.mask(first, chunk)
                first += chunk.num_rows
                if share < 1:  # not just a row group's leading rows, which may be sorted
                    drawn = uniform(numbers, _SALT + 1) < share
                    kept = drawn if kept is None else kept & drawn
                yield (chunk, numbers) if kept is None else (chunk.filter(kept), numbers[kept])
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise


class Reservoir:
    """Keeps the rows whose numbers hash lowest, so any leading run of the result is an even sample too."""

    def __init__(self, schema: pa.Schema, rows: int) -> None:
        self._schema = pa.schema(field.with_nullable(True) for field in schema)
        self._size = rows
        self._threshold = 1.0
        self._tables = [self._schema.empty_table()]
        self._draws = [np.zeros(0)]
        self._rows = self._bytes = 0  # since the last shrinking

    def add(self, chunk: pa.RecordBatch, numbers: np.ndarray) -> None:
        draws = uniform(numbers, _SALT)
        kept = draws < self._threshold
        self._tables.append(pa.table(chunk.select(self._schema.names).filter(kept)).cast(self._schema))
        self._draws.append(draws[kept])
        self._rows, self._bytes = self._rows + len(self._draws[-1]), self._bytes + self._tables[-1].nbytes
        if self._rows > self._size or self._bytes > _SAMPLE_BYTES:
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
        self._rows = self._bytes = 0


def sample_rows(selection: Selection, columns: Sequence[str], rows: int, row_limit: int) -> pa.Table:
    """At most `rows` of the selected rows, in a random order, from a pass over at most `row_limit`."""
    reservoir = Reservoir(pa.schema(selection.source.schema.field(column) for column in columns), rows)
    for chunk, numbers in read_chunks(selection, columns, row_limit):
        reservoir.add(chunk, numbers)
    return reservoir.table()
