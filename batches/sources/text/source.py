"""CSV, TSV and JSON Lines files. They are parsed once, when opened, since only all the values settle the types."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.base import RowGroup, Source, SourceFile
from jagline.batches.sources.files import DataFile, for_each
from jagline.batches.sources.limits import check_columns, check_list_lengths
from jagline.batches.sources.merging import spellings
from jagline.batches.sources.partitions import partition_columns
from jagline.batches.sources.plain import rows_only
from jagline.batches.sources.text.column_types import Inference, Known
from jagline.batches.sources.text.decoding import line_blocks
from jagline.batches.sources.text.delimited import QuotingError, split_cells, without_total
from jagline.batches.sources.text.dialect import Dialect, sniff
from jagline.batches.sources.text.json_lines import is_json, json_cells
from jagline.batches.sources.text.spool import Spool, Stored
from jagline.configs.common.errors import UserError
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

_SLOW_BYTES = 256 << 20


@dataclass
class _Parsed:
    """One file: its blocks, each with its number of rows and its stored columns."""

    names: list[str] = field(default_factory=list)
    blocks: list[tuple[int, dict[str, Stored]]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    dialect: Dialect | None = None  # None for JSON, where a key may be absent


class TextSource(Source):
    def __init__(
        self,
        name: str,
        files: Sequence[DataFile],
        config: TextConfig,
        text_columns: Collection[str] = (),
        list_columns: Collection[str] | None = None,
    ) -> None:
        self.name = name
        self._files, self._config, self._spool = list(files), config, Spool()
        self._first: _Parsed | None = None  # the first delimited file with rows
        self._spellings: dict[str, str] = {}
        self.files, self.row_groups, self.skipped = [], [], {}
        self._blocks: dict[tuple[int, int], dict[str, Stored]] = {}
        parsed = [self._parse(file) for file in files]
        for number, (file, content) in enumerate(zip(files, parsed, strict=True)):
            first_row = 0
            for index, (rows, stored) in enumerate(content.blocks):
                self.row_groups.append(RowGroup(number, index, first_row, rows))
                self._blocks[number, index] = stored
                first_row += rows
            self.files.append(SourceFile(file.name, first_row, file.fingerprint))

        filled = [number for number, file in enumerate(self.files) if file.rows] or [0]
        names = dict.fromkeys(key for number in filled for key in parsed[number].names)
        check_columns(len(names), name)
        for number in filled:
            self.skipped |= parsed[number].skipped
            for key in names.keys() - parsed[number].names if parsed[number].dialect else ():
                self.skipped.setdefault(key, f"{files[number].name} lacks it, though other files have it")
        columns = {key: functools.partial(self._values, key) for key in names if key not in self.skipped}
        separator = self._first.dialect.separator if self._first and self._first.dialect else ","
        inference = Inference(name, columns, config, Known(text_columns, list_columns), separator)
        self._readings = {key: inference.reading(key) for key in columns}
        self._partitions, lacking = partition_columns(files, filled, names, text_columns)
        self.skipped |= lacking
        self.schema = pa.schema((key, item.type) for key, item in (self._readings | self._partitions).items())

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        self._files[row_group.file].check_unchanged()
        arrays = [self._array(row_group, key) for key in columns]
        batch = pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else rows_only(row_group.rows)
        for start in range(0, row_group.rows, chunk_rows):
            yield batch.slice(start, chunk_rows)

    def row_bytes(self, columns: Sequence[str]) -> float:
        total = 0.0
        for key in columns:
            kind = self.schema.field(key).type
            if key in self._partitions or pa.types.is_primitive(kind):
                total += 8
            else:
                text = sum(block[key].text_bytes for block in self._blocks.values() if key in block)
                total += text / max(1, self.rows) * (2 if pa.types.is_list(kind) else 1)
        return max(1.0, total)

    def check_unchanged(self) -> None:
        for_each(DataFile.check_unchanged, self._files)

    def require(self, column: str) -> str:
        first = self._first
        if first and first.dialect and not first.dialect.header and not self._config.columns and not self.find(column):
            raise UserError(
                f"{self.name} has no column {column!r}. It seems to have no header, so its columns are column_1 to "
                f"column_{len(first.dialect.names)}. Name them with data.text.columns, or set data.text.header=true."
            )
        return super().require(column)

    def _array(self, row_group: RowGroup, key: str) -> pa.Array:
        if key not in self._readings and key not in self._partitions:
            key = self.require(key)
        if key in self._partitions:
            return pa.repeat(self._partitions[key][row_group.file], row_group.rows)
        reading, stored = self._readings[key], self._blocks[row_group.file, row_group.index].get(key)
        if stored is None:
            return pa.nulls(row_group.rows, reading.type)
        values = reading.convert(self._spool.values(stored))
        check_list_lengths(values, key, self._files[row_group.file].name)
        return values.take(self._spool.indices(stored))

    def _values(self, key: str) -> Iterator[pa.Array]:
        return (self._spool.values(block[key]) for block in self._blocks.values() if key in block)

    def _parse(self, file: DataFile) -> _Parsed:
        blocks = line_blocks(file, self._config.encoding)
        start = next((block for block in blocks), b"")
        while start.isspace() and (more := next(blocks, b"")):
            start = more
        if file.size > _SLOW_BYTES:
            log.info("Parsing %s. Parquet would open at once.", file.name)
        if is_json(start):
            return self._parse_json(file, itertools.chain([start], blocks))
        text = start.decode()
        expected = self._first.names if self._first and self._first.dialect and self._first.dialect.header else ()
        dialect = sniff(text, file.name, self._config, expected)
        if dialect is None:
            if next(blocks, None):
                raise UserError(f"No table starts in the first lines of {file.name}. Remove what stands above it.")
            if file.named:
                raise UserError(f"{file.name} is empty: it has neither a header nor rows.")
            return _Parsed()
        above = text[: dialect.start].encode()
        styles = [self._config.quoting] if self._config.quoting else ["double", "backslash"]
        if not self._config.quoting and dialect.separator in ("\t", "\x01", "::"):
            styles.append("none")  # such files are usually written with no quoting at all
        errors: list[UserError] = []
        for quoting in styles:
            if errors:
                blocks = line_blocks(file, self._config.encoding)
                next(block for block in blocks if not block.isspace())
            rows = itertools.chain([start[len(above) :]], blocks)
            try:
                return self._store(
                    file, dialect, split_cells(rows, file.name, above.count(b"\n") + 1, dialect, quoting)
                )
            except UserError as error:
                if not errors and not isinstance(error, QuotingError):
                    raise
                errors.append(error)
        raise errors[0]

    def _parse_json(self, file: DataFile, blocks: Iterator[bytes]) -> _Parsed:
        parsed = _Parsed()
        for columns in json_cells(blocks, file.name):
            names = spellings(columns, self._spellings)
            stored = {names[key]: self._spool.write(column) for key, column in columns.items() if key}
            parsed.blocks.append((len(next(iter(columns.values()))), stored))
            parsed.names = list(dict.fromkeys([*parsed.names, *stored]))
            check_columns(len(parsed.names), file.name)
        return parsed

    def _store(self, file: DataFile, dialect: Dialect, blocks: Iterator[list[pa.DictionaryArray]]) -> _Parsed:
        given = self._given_names(file, dialect)
        names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
        spelt = spellings(names, self._spellings)
        names = [spelt[name] for name in names]
        parsed = _Parsed(dialect=dialect)
        # Unnamed columns under a header are dropped if they stay empty, as a separator at each line's end makes one.
        blank = {index for index, name in enumerate(given) if not name and any(given)}
        for columns in without_total(blocks, file.name):
            parsed.blocks.append((len(columns[0]), dict(zip(names, map(self._spool.write, columns), strict=True))))
            blank = {index for index in blank if not pc.not_equal(columns[index].dictionary, "").true_count}
        parsed.names = [name for index, name in enumerate(names) if index not in blank]
        repeated = (name for name, count in Counter(parsed.names).items() if count > 1)
        parsed.skipped = dict.fromkeys(repeated, "several columns have this name; rename them")
        if dialect.header and given[0] in ("", "Unnamed: 0") and 0 not in blank and not self._config.columns:
            parsed.skipped[names[0]] = "it has no name, like the index of a saved DataFrame; name it to use it"
        if parsed.blocks:
            self._first = self._first or parsed
        return parsed

    def _given_names(self, file: DataFile, dialect: Dialect) -> list[str]:
        width = len(dialect.names)
        if columns := self._config.columns:
            known = {name.casefold() for name in columns}
            if 2 * sum(name.casefold() in known for name in dialect.names) > width:
                return dialect.names  # this file has the names itself, perhaps in another order
            if len(columns) != width:
                raise UserError(f"data.text.columns names {len(columns)} columns, but {file.name} has {width}.")
            return list(columns)
        first = self._first.dialect if self._first else None
        continues_first = first and dialect.header is None and len(first.names) == width  # as `split` leaves them
        return first.names if first and continues_first else dialect.names
