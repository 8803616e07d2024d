"""A source that keeps some rows of another: those that a table has not deleted, or that match a condition."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.sources.base import RowGroup, Source, SourceFile, UnreadableRowGroupError
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.plain import rows_only
from jagline.configs.common.errors import UserError

if TYPE_CHECKING:
    from jagline.batches.sources.condition import Condition

_CHUNK_ROWS = 1 << 17
_CHUNK_BYTES = 32 << 20


class Kept:
    """The rows to keep of one row group, at one bit a row. Without `marks`, all are kept."""

    def __init__(self, row_group: RowGroup, marks: np.ndarray | None = None) -> None:
        self.row_group = row_group
        self.rows = row_group.rows if marks is None else int(np.count_nonzero(marks))
        self.bits = None if marks is None or self.rows == row_group.rows else np.packbits(marks, bitorder="little")

    def marks(self, start: int, rows: int) -> pa.BooleanArray:
        return pa.Array.from_buffers(pa.bool_(), rows, [None, pa.py_buffer(self.bits)], offset=start)


class SubsetSource(Source):
    """A source of only the kept rows. Its files and row groups count no others, so no reader needs to know of them.

    Reading a row group in `unreadable` raises its error, since it is unknown which of its rows to keep.
    """

    def __init__(
        self, source: Source, kept: Sequence[Kept], unreadable: Mapping[RowGroup, UserError] | None = None
    ) -> None:
        self._source = source
        self._unreadable = unreadable or {}
        self._kept: dict[RowGroup, Kept] = {}
        self.name = source.name
        self.schema = source.schema
        self.skipped = source.skipped
        self.reading = source.reading
        self.categorical = source.categorical
        self.files = []
        for number, parts in groupby((part for part in kept if part.rows), lambda part: part.row_group.file):
            file = source.files[number]
            digest = hashlib.sha256(file.fingerprint.encode())
            first_row = 0
            for part in parts:
                shortened = replace(part.row_group, file=len(self.files), first_row=first_row, rows=part.rows)
                self._kept[shortened] = part
                digest.update(b"%d:" % part.row_group.index + (b"" if part.bits is None else part.bits.tobytes()))
                first_row += part.rows
            whole = first_row == file.rows
            self.files.append(file if whole else SourceFile(file.name, first_row, digest.hexdigest()[:32]))
        self.row_groups = list(self._kept)

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        return self.read_fast(row_group, columns, chunk_rows, (), threads=False)

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        kept = self._kept[row_group]
        if error := self._unreadable.get(kept.row_group):
            raise error
        chunks = self._source.read_fast(kept.row_group, columns, chunk_rows, dictionaries, threads)
        if kept.bits is None:
            yield from chunks
        elif columns:
            yield from _in_full_chunks(_filtered(chunks, kept), chunk_rows)
        else:
            yield from (rows_only(min(chunk_rows, kept.rows - start)) for start in range(0, kept.rows, chunk_rows))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self._source.row_bytes(columns)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def bounds(self, column: str) -> Bounds | None:
        all_bounds = self._source.bounds(column)
        indices = {row_group: index for index, row_group in enumerate(self._source.row_groups)}
        return all_bounds and all_bounds.take([indices[kept.row_group] for kept in self._kept.values()])

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        kept = self._kept[row_group]
        if kept.bits is not None:
            row = int(np.flatnonzero(np.unpackbits(kept.bits, bitorder="little"))[row])
        return self._source.row_in_file(kept.row_group, row)

    def find(self, column: str) -> str | None:
        return self._source.find(column)

    def require(self, column: str) -> str:
        return self._source.require(column)


def matching_rows(source: Source, condition: "Condition") -> Source:
    """Returns the rows that match the condition. It reads only the row groups whose bounds leave that in doubt."""
    spellings = {name: _required(source, name, condition) for name in condition.columns}
    columns = list(dict.fromkeys(spellings.values()))
    # Evaluating on no rows reports a condition that does not fit the columns' types, before any bounds are used.
    condition.matches({name: pa.nulls(0, source.schema.field(column).type) for name, column in spellings.items()}, 0)
    verdict = condition.judge(
        {name: source.bounds(column) for name, column in spellings.items()}, len(source.row_groups)
    )
    chunk_rows = min(max(int(_CHUNK_BYTES / source.row_bytes(columns)), 16), _CHUNK_ROWS)
    kept = []
    unreadable: dict[RowGroup, UserError] = {}
    for row_group, some, every in zip(source.row_groups, *verdict, strict=True):
        if every:
            kept.append(Kept(row_group))
        elif some:
            try:
                marks = [
                    condition.matches({name: chunk[column] for name, column in spellings.items()}, len(chunk))
                    for chunk in source.read(row_group, columns, chunk_rows)
                ]
                kept.append(Kept(row_group, np.concatenate(marks)))
            # The error is reported, or skipped, when the loader reads these rows.
            except UnreadableRowGroupError as error:
                unreadable[row_group] = error
                kept.append(Kept(row_group))
    subset = SubsetSource(source, kept, unreadable)
    if not subset.rows:
        raise UserError(f"No row of {source.name} matches {condition.key}, which is {condition.text!r:.200}.")
    return subset


def _required(source: Source, name: str, condition: "Condition") -> str:
    try:
        return source.require(name)
    except UserError as error:
        hint = " Text goes in single quotes." if f'"{name}"' in condition.text else ""
        raise UserError(f"{condition.key}: {error}{hint}") from None


def _filtered(chunks: Iterator[pa.RecordBatch], kept: Kept) -> Iterator[pa.RecordBatch]:
    start = 0
    for chunk in chunks:
        yield chunk.filter(kept.marks(start, len(chunk)))
        start += len(chunk)


def _in_full_chunks(pieces: Iterator[pa.RecordBatch], chunk_rows: int) -> Iterator[pa.RecordBatch]:
    """Joins filtered pieces into chunks of `chunk_rows`, since the encoders have a fixed cost for each chunk."""
    pending: list[pa.RecordBatch] = []
    rows = 0
    for piece in filter(len, pieces):
        if rows + len(piece) >= chunk_rows:
            yield pa.concat_batches([*pending, piece[: chunk_rows - rows]]) if pending else piece
            piece = piece[chunk_rows - rows :]
            pending = []
            rows = 0
        if len(piece):
            pending.append(piece)
            rows += len(piece)
    if pending:
        yield pa.concat_batches(pending)
