"""Reads ranges of rows from one row group, in one pass over its bytes."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.sources.base import RowGroup, Source, UnreadableRowGroupError
from jagline.configs.common.errors import UserError


class RowGroupReader:
    """Decodes a row group forwards. It starts over only when asked for rows that it has already passed."""

    def __init__(
        self,
        source: Source,
        row_group: RowGroup,
        columns: Sequence[str],
        chunk_rows: int,
        dictionaries: Collection[str] = (),
        threads: bool = False,
    ) -> None:
        self._dictionaries = dictionaries
        self._threads = threads
        self._source = source
        self._row_group = row_group
        self._columns = list(columns)
        self._chunk_rows = chunk_rows
        self._chunks: Iterator[pa.RecordBatch] | None = None
        self._pending: pa.RecordBatch | None = None
        self._position = 0
        self._failure: UnreadableRowGroupError | None = None

    def read(self, start: int, rows: int) -> pa.RecordBatch:
        if self._failure is not None:
            raise self._failure
        if self._chunks is None or start < self._position:
            self._chunks = self._source.read_fast(
                self._row_group, self._columns, self._chunk_rows, self._dictionaries, self._threads
            )
            self._pending = None
            self._position = 0
        try:
            for _ in self._advance(start - self._position):
                pass
            pieces = list(self._advance(rows))
        except UnreadableRowGroupError as error:
            self._failure = error
            raise
        return pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces)

    def _advance(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the next `rows` rows, in pieces."""
        while rows:
            chunk = self._pending if self._pending is not None else next(self._chunks or iter(()), None)
            if chunk is None:
                name = self._source.files[self._row_group.file].name
                raise UnreadableRowGroupError(
                    f"Row group {self._row_group.index} of {name} ends before the rows that its footer promises."
                )
            taken = min(rows, chunk.num_rows)
            self._pending = chunk.slice(taken) if taken < chunk.num_rows else None
            self._position += taken
            rows -= taken
            yield chunk if taken == chunk.num_rows else chunk.slice(0, taken)


def named_columns(rows: pa.RecordBatch, names: Mapping[str, str]) -> dict[str, pa.Array]:
    """Returns the columns under the config's names. `names` maps each of these to the source's spelling."""
    return {name: rows.column(spelling) for name, spelling in names.items()}


def located(error: BadValueError, source: Source, row_group: RowGroup, rows_in_group: Sequence[int]) -> UserError:
    """Returns a `UserError` that adds the file's name to `error`, and its row counted from 1 within that file."""
    row = "" if error.row is None else f", row {source.row_in_file(row_group, rows_in_group[error.row]) + 1:,}"
    return UserError(f"{source.files[row_group.file].name}, column {error.column!r}{row}: {error.problem}")
