"""The interface that the loader needs from any collection of rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from jagline.batches.sources.bounds import Bounds
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import Contract
from jagline.configs.section import Spellings


class UnreadableRowGroupError(UserError):
    """A row group's bytes cannot be decoded. This is the one error that `data.on_error=skip` passes over."""


@dataclass(frozen=True)
class SourceFile:
    """One file of a `Source`.

    Attributes:
        name: The name to show in messages and receipts.
        rows: The number of rows.
        fingerprint: Text that changes when the content does, and not when the file is merely copied or touched.

    Example:
        ```python
        from jagline.batches import SourceFile

        file = SourceFile("clicks of 1 May", rows=1500, fingerprint="version 12")
        ```
    """

    name: str
    rows: int
    fingerprint: str


@dataclass(frozen=True)
class RowGroup:
    """The smallest run of rows that can be decoded by itself, such as a Parquet row group. It is never empty.

    Attributes:
        file: The index of its file in `Source.files`.
        index: Its number within that file.
        first_row: The number of its first row within that file, counted from 0.
        rows: The number of rows.

    Example:
        ```python
        from jagline.batches import RowGroup

        # The first file has 1,500 rows, in two groups.
        row_groups = [RowGroup(file=0, index=0, first_row=0, rows=1000), RowGroup(0, 1, 1000, 500)]
        ```
    """

    file: int
    index: int
    first_row: int
    rows: int


class Source(ABC):
    """Rows in a fixed order: file after file, and row group after row group.

    A `Connector` returns one for data that is too large to hold in memory. A subclass sets the first five attributes,
    and implements `read` and `row_bytes`.

    Columns come in plain types: integers, float32, float64, bool, (large) string, (large) binary, timestamp, and
    (large) lists of those. Widths may differ by row group. A struct's members are the columns `struct.member`, and a
    map is the two parallel lists `map.keys` and `map.values`.

    Attributes:
        name: The location as the user wrote it, for messages.
        schema: The usable columns.
        skipped: The columns that are left out of `schema`, each with the reason.
        files: The files, in order.
        row_groups: The row groups of all files, in order.
        reading: How text columns were parsed, and the layout of their file. Its rules do not yet say what the model
            uses each column for.
        categorical: The columns whose stored type says that they are IDs.
        folder_columns: The columns that come from the names of `key=value` folders.

    Example:
        ```python
        import pyarrow as pa

        from jagline.batches import RowGroup, Source, SourceFile


        class Numbers(Source):
            name = "numbers"
            schema = pa.schema({"number": pa.int64()})
            skipped = {}
            files = [SourceFile("numbers", 1000, "version 1")]
            row_groups = [RowGroup(0, 0, 0, 1000)]

            def read(self, row_group, columns, chunk_rows):
                yield from pa.table({"number": range(1000)}).select(columns).to_batches(chunk_rows)

            def row_bytes(self, columns):
                return 8.0


        assert Numbers().rows == 1000
        ```
    """

    name: str
    schema: pa.Schema
    skipped: dict[str, str]
    files: list[SourceFile]
    row_groups: list[RowGroup]
    reading: Contract = Contract()
    categorical: frozenset[str] = frozenset()
    folder_columns: frozenset[str] = frozenset()

    @abstractmethod
    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the rows of a row group in order. It may be called from several threads at once.

        Args:
            row_group: One of `row_groups`.
            columns: The columns of `schema` to read.
            chunk_rows: The most rows that one yielded batch may have.
        """

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """Works like `read`, with two hints that a source may ignore.

        Args:
            row_group: One of `row_groups`.
            columns: The columns of `schema` to read.
            chunk_rows: The most rows that one yielded batch may have.
            dictionaries: The text columns that may be returned as Arrow dictionary arrays.
            threads: Whether cores are free for decoding columns in parallel.
        """
        return self.read(row_group, columns, chunk_rows)

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """Returns a cheap estimate of the bytes that these columns of one row take when decoded."""

    def check_unchanged(self) -> None:  # noqa: B027 (rows that cannot change need no check)
        """Raises `UserError` if a file's content has changed since it was opened. It is called at each epoch."""

    def bounds(self, column: str) -> Bounds | None:
        """Returns the column's range of values in each of `row_groups`, or None if that takes reading them."""
        return None

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        """Returns the position in its file of a row group's row, for messages.

        Rows that were filtered out count too.
        """
        return row_group.first_row + row

    def as_given(self) -> "Source":
        """Returns the same rows as they were before a contract was applied, to be written beside their scores."""
        return self

    @property
    def rows(self) -> int:
        """The number of rows in all files."""
        return sum(file.rows for file in self.files)

    def find(self, column: str) -> str | None:
        """Returns the schema's spelling of `column`, or None if it is absent.

        That is the name itself, or else the only name that differs from it just in case or by a `:type` ending.
        """
        return self._schema_spellings.find(column)

    @cached_property
    def _schema_spellings(self) -> Spellings:
        return Spellings(self.schema.names)

    def require(self, column: str) -> str:
        """Works like `find`, but raises `UserError` for a column that is absent or unusable."""
        if spelling := self.find(column):
            return spelling
        if column in self.skipped:
            raise UserError(f"Column {column!r} of {self.name} cannot be used: {self.skipped[column]}.")
        raise UserError(f"{self.name} has no column {column!r}. {suggestion(column, self.schema.names)}")
