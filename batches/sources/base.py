"""What the loader needs from any collection of rows."""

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
    name: str
    rows: int
    # Changes when the content does, and not when the file is merely copied or touched.
    fingerprint: str


@dataclass(frozen=True)
class RowGroup:
    """The smallest run of rows that decodes on its own, such as a Parquet row group. Never empty."""

    file: int
    index: int
    first_row: int  # within the file
    rows: int


class Source(ABC):
    """Rows in a fixed order: file after file, row group after row group.

    Columns come in plain types: integers, float32, float64, bool, (large) string, (large) binary, timestamp, and
    (large) lists of those. Widths may differ by row group. A struct's members are the columns `struct.member`, and a
    map is the two parallel lists `map.keys` and `map.values`.
    """

    name: str  # as the user wrote it, for messages
    schema: pa.Schema
    skipped: dict[str, str]  # the columns that are not in the schema, each with the reason
    files: list[SourceFile]
    row_groups: list[RowGroup]
    # How the columns that were text are read, and the shape of the file that held them. Not yet with each one's use.
    reading: Contract = Contract()
    categorical: frozenset[str] = frozenset()  # the columns whose own type says that they are IDs
    folder_columns: frozenset[str] = frozenset()  # those that come from the names of `key=value` folders

    @abstractmethod
    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        """The group's rows with just these columns of `schema`, in chunks of at most `chunk_rows`. Thread-safe."""

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """As `read`, but text in the columns `dictionaries` may come as dictionary arrays, and threads may help."""
        return self.read(row_group, columns, chunk_rows)

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """A cheap estimate of one decoded row's size."""

    def check_unchanged(self) -> None:  # noqa: B027 (rows that cannot change need no check)
        """Raises `UserError` if a file's content changed since it was opened. Cheap enough to call at each epoch."""

    def bounds(self, column: str) -> Bounds | None:
        """The column's range in each of `row_groups`, if that is known without reading them."""
        return None

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        """For messages: where a row of the group lies in its file, in which rows that were left out count too."""
        return row_group.first_row + row

    def as_given(self) -> "Source":
        """The same rows before a contract was applied to them, to be written beside their scores."""
        return self

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def find(self, column: str) -> str | None:
        """The schema's spelling of `column`: itself, or the only name that differs in case or a `:type` ending."""
        return self._schema_spellings.find(column)

    @cached_property
    def _schema_spellings(self) -> Spellings:
        return Spellings(self.schema.names)

    def require(self, column: str) -> str:
        """As `find`, but a column that is absent or unusable is the user's mistake."""
        if found := self.find(column):
            return found
        if column in self.skipped:
            raise UserError(f"Column {column!r} of {self.name} cannot be used: {self.skipped[column]}.")
        raise UserError(f"{self.name} has no column {column!r}. {suggestion(column, self.schema.names)}")
