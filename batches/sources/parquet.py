"""Reads Parquet files, one row group at a time."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.batches.keys import compiled
from jagline.batches.sources.base import RowGroup, Source, SourceFile, UnreadableRowGroupError
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.decimals import DecimalSurvey
from jagline.batches.sources.dictionary_pages import DictionaryPages
from jagline.batches.sources.files import DataFile, brief, for_each
from jagline.batches.sources.footer import DECODE_ERRORS, READER_OPTIONS, read_footer
from jagline.batches.sources.limits import check_list_length, check_list_lengths
from jagline.batches.sources.list_lengths import longest_list, may_explode
from jagline.batches.sources.merging import common_type, spellings
from jagline.batches.sources.partitions import partition_columns
from jagline.batches.sources.plain import UNTYPED, Column, layout, rows_only, stored_values
from jagline.configs.common.errors import UserError

# The columns of one read share this much buffer. Without one, Arrow loads whole column chunks, however large.
_BUFFER_BYTES = 32 << 20
# `row_bytes` samples this many row groups, and this many rows of each.
_SAMPLED_ROW_GROUPS = 3
_SAMPLED_ROWS = 256
# Up to this many rows, a wide decimal column is scanned to find its type. With more, the footers' statistics are tried
# first.
_SCANNED_ROWS = 1 << 20
# Arrow hashes every entry of a dictionary, and copies them all into each chunk. Reading plain text is therefore cheaper
# unless the row group has this many rows for each entry, and a chunk has about one.
_ROWS_PER_ENTRY = 2


class ParquetSource(Source):
    def __init__(self, name: str, files: Sequence[DataFile], text_columns: Collection[str] = ()) -> None:
        self.name = name
        self._files = list(files)
        self._footers = for_each(read_footer, files)
        self.files = []
        self.row_groups = []
        for number, (file, footer) in enumerate(zip(files, self._footers, strict=True)):
            first_row = 0
            for index, rows in enumerate(footer.group_rows):
                if rows:
                    self.row_groups.append(RowGroup(number, index, first_row, rows))
                first_row += rows
            self.files.append(SourceFile(file.name, first_row, file.fingerprint))

        self.skipped = {}
        # by file number, the plain columns that the file stores
        self._columns: dict[int, dict[str, Column]] = {}
        self._value_types: dict[str, pa.DataType] = {}
        self._constants: dict[str, pa.Array] = {}  # a column's value in each file that does not store it
        # columns that proved too varied to read as dictionaries
        self._high_cardinality: set[str] = set()
        self._row_bytes: dict[str, float] = {}
        # the (row group, leaf) pairs whose lists are within the limit
        self._checked_lists: set[tuple[RowGroup, int]] = set()
        self._types = self._find_columns(text_columns)
        self.schema = pa.schema(self._types.items())

    def _find_columns(self, text_columns: Collection[str]) -> dict[str, pa.DataType]:
        """Returns the columns' types, and records where each file stores them."""
        # Writers give empty files odd schemas, so these count only if no file has rows.
        filled = [number for number, file in enumerate(self.files) if file.rows]
        filled = filled or [max(range(len(self.files)), key=lambda number: len(self._footers[number].schema))]
        fields = self._merge(filled)
        partitions, lacking = partition_columns(self._files, filled, [*fields, *self.skipped], text_columns)
        self.skipped |= lacking
        self._constants |= partitions
        self.folder_columns = frozenset(partitions)
        self.categorical = _categorical(self._footers[filled[0]].schema)
        return fields | {key: values.type for key, values in partitions.items()}

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        return self.read_fast(row_group, columns, chunk_rows, (), False)

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        keys = [key if key in self._types else self.require(key) for key in columns]
        stored = {key: self._columns[row_group.file][key] for key in keys if key in self._columns[row_group.file]}
        coded = [key for key in stored if key in dictionaries and self._suits_dictionary(key, row_group.file)]
        leaves = [stored[key].leaves[0] for key in coded]
        first_sizes: dict[str, int] = {}
        for batch in self._decode(row_group, list(stored.values()), chunk_rows, leaves, threads):
            dictionary_arrays = {key: batch.column(stored[key].field) for key in coded}
            for key, array in dictionary_arrays.items():
                # A dictionary that grows was built by Arrow from plain pages, and must be encoded again for each chunk.
                grown = len(array.dictionary) > first_sizes.setdefault(key, len(array.dictionary))
                rows = chunk_rows // 2 if grown else 4 * chunk_rows
                if len(array.dictionary) * _ROWS_PER_ENTRY > min(rows, row_group.rows):
                    self._high_cardinality.add(key)
            arrays = [
                dictionary_arrays[key] if key in dictionary_arrays else self._array(batch, row_group.file, key)
                for key in keys
            ]
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else batch

    def row_bytes(self, columns: Sequence[str]) -> float:
        keys = [key if key in self._types else self.require(key) for key in columns]
        variable_width = [
            key for key in keys if key in self._value_types and not pa.types.is_primitive(self._types[key])
        ]
        if unknown := [key for key in variable_width if key not in self._row_bytes]:
            self._row_bytes |= self._measure(unknown)
        fixed = {key: self._types[key].bit_width / 8 for key in keys if pa.types.is_primitive(self._types[key])}
        return max(1.0, sum(fixed.get(key) or self._row_bytes.get(key, 16) for key in keys))

    def check_unchanged(self) -> None:
        for_each(DataFile.check_unchanged, self._files)

    def bounds(self, column: str) -> Bounds | None:
        kind = self._types[column]
        if not (pa.types.is_primitive(kind) or kind in (pa.string(), pa.large_string())):
            return None
        lows = [pa.nulls(0, kind)]
        highs = [pa.nulls(0, kind)]
        complete = [np.zeros(0, bool)]
        for file, row_groups in groupby(self.row_groups, lambda row_group: row_group.file):
            file_bounds = self._bounds_in(file, [row_group.index for row_group in row_groups], column)
            lows.append(file_bounds.low)
            highs.append(file_bounds.high)
            complete.append(file_bounds.complete)
        return Bounds(pa.concat_arrays(lows), pa.concat_arrays(highs), np.concatenate(complete))

    def _bounds_in(self, file: int, indices: list[int], key: str) -> Bounds:
        column = self._columns[file].get(key)
        if column is None:
            return Bounds.of_constants(pa.repeat(self._constants[key][file], len(indices)))
        footer = self._footers[file]
        stored = column.stored
        is_number = pa.types.is_integer(stored) or stored in (pa.float32(), pa.float64(), pa.bool_())
        is_time = pa.types.is_timestamp(stored) or stored == pa.date32()
        if is_number or is_time or stored in (pa.string(), pa.large_string()):
            with contextlib.suppress(*DECODE_ERRORS, TypeError), self._files[file].open() as stream:
                reader = pq.ParquetReader()
                reader.open(stream, metadata=footer.metadata, pre_buffer=False, buffer_size=1 << 10, **READER_OPTIONS)
                for index in indices:
                    # This decodes no row, but raises for a damaged footer entry. See `Footer.chunk`.
                    next(reader.iter_batches(0, [index], [column.leaves[0]]), None)
                ranges = [footer.value_range(index, column.leaves[0], stored) for index in indices]
                flat = replace(column, members=())
                low = flat.extract(pa.array([entry.low for entry in ranges], stored), self._types[key])
                high = flat.extract(pa.array([entry.high for entry in ranges], stored), self._types[key])
                return Bounds(low, high, np.array([entry.complete for entry in ranges]))
        return Bounds.of_constants(pa.nulls(len(indices), self._types[key]))

    def _suits_dictionary(self, key: str, file: int) -> bool:
        column = self._columns[file][key]
        text = column.stored in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        flat = not column.members and not column.listed
        # pandas stores a categorical with a dictionary type, which does not count as plain but suits here.
        plain = column.ready or pa.types.is_dictionary(self._footers[file].schema.field(column.field).type)
        return text and flat and plain and column.stored == self._value_types[key] and key not in self._high_cardinality

    def _measure(self, keys: list[str]) -> dict[str, float]:
        """Estimates the bytes per row of list and string columns.

        The footers give the number of values, and a few decoded rows give the size of a value.
        """
        totals = dict.fromkeys(keys, 0.0)
        rows = 0
        stride = -(-len(self.row_groups) // _SAMPLED_ROW_GROUPS) or 1
        for row_group in self.row_groups[::stride]:
            # The error is reported, or skipped, when the loader reads these rows.
            with contextlib.suppress(UnreadableRowGroupError):
                batch = next(self.read(row_group, keys, _SAMPLED_ROWS))
                rows += row_group.rows
                for key, array in zip(keys, batch.columns, strict=True):
                    if (column := self._columns[row_group.file].get(key)) is None:
                        totals[key] += array.nbytes / len(array) * row_group.rows
                        continue
                    values = array.flatten() if isinstance(array, pa.ListArray) else array
                    count = self._footers[row_group.file].chunk(row_group.index, column.leaves[0]).num_values
                    width = values.nbytes / len(values) if len(values) else 8
                    offset_bytes = 4 * row_group.rows if column.listed else 0
                    totals[key] += max(count, row_group.rows) * width + offset_bytes
        return {key: total / rows for key, total in totals.items() if rows}

    def _decode(
        self,
        row_group: RowGroup,
        columns: Sequence[Column],
        chunk_rows: int,
        dictionary_leaves: Sequence[int] = (),
        threads: bool = False,
    ) -> Iterator[pa.RecordBatch]:
        """Yields the row group in its stored types, with only the leaves that `columns` need."""
        file = self._files[row_group.file]
        file.check_unchanged()
        if not any(column.leaves for column in columns):
            yield from _without_columns(row_group.rows, chunk_rows)
            return

        def decode(stream: pa.NativeFile) -> Iterator[pa.RecordBatch]:
            return self._batches(stream, row_group, columns, chunk_rows, dictionary_leaves, threads)

        remaining = row_group.rows
        problem = "it holds another number of rows than the footer says"
        with file.open() as stream:
            try:
                for batch in decode(stream):
                    remaining -= batch.num_rows
                    # Check before yielding the last chunk, as the caller may never ask for another.
                    if remaining <= 0:
                        file.check_unchanged()
                    if remaining < 0:
                        break
                    yield batch
            except DECODE_ERRORS as error:
                file.rule_out_outage(error, decode)
                remaining = -1
                problem = brief(error)
        if remaining:
            file.check_unchanged()
            raise UnreadableRowGroupError(
                f"Row group {row_group.index} of {file.name} cannot be read: {problem}. Write or copy the file again; "
                "in training rows, data.on_error=skip passes over it."
            )

    def _batches(
        self,
        stream: pa.NativeFile,
        row_group: RowGroup,
        columns: Sequence[Column],
        chunk_rows: int,
        dictionary_leaves: Sequence[int],
        threads: bool,
    ) -> Iterator[pa.RecordBatch]:
        """Decodes a row group from an open file. `_decode` handles the errors."""
        leaves = sorted({leaf for column in columns for leaf in column.leaves})
        largest_buffer = 4 << 20 if self._files[row_group.file].filesystem else 64 << 10
        reader = pq.ParquetReader()
        reader.open(
            stream,
            metadata=self._footers[row_group.file].metadata,
            buffer_size=max(16 << 10, min(_BUFFER_BYTES // len(leaves), largest_buffer)),
            pre_buffer=False,
            read_dictionary=list(dictionary_leaves) or None,
            page_checksum_verification=True,
            **READER_OPTIONS,
        )
        lists = [column for column in columns if column.listed]
        coded = [column for column in columns if column.leaves[0] in dictionary_leaves and compiled.active()]
        if lists or coded:
            # This decodes no row, but raises for a damaged footer entry. See `Footer.chunk`.
            next(reader.iter_batches(0, [row_group.index], leaves), None)
        self._refuse_long_lists(stream, row_group, lists)
        page_readers = self._dictionary_pages(stream, row_group, coded)
        arrow_leaves = sorted({*leaves} - {column.leaves[0] for column in page_readers})
        if arrow_leaves:
            rows = min(chunk_rows, row_group.rows)
            batches = reader.iter_batches(rows, [row_group.index], arrow_leaves, use_threads=threads)
        else:
            batches = _without_columns(row_group.rows, chunk_rows)
        for batch in batches:
            if dictionary_leaves:
                for array in batch.columns:
                    _check_indices(array)
            if page_readers:
                arrays = [*batch.columns, *(pages.read(len(batch)) for pages in page_readers.values())]
                names = [*batch.schema.names, *(column.field for column in page_readers)]
                yield pa.RecordBatch.from_arrays(arrays, names=names)
            else:
                yield batch

    def _dictionary_pages(
        self, stream: pa.NativeFile, row_group: RowGroup, columns: Sequence[Column]
    ) -> dict[Column, DictionaryPages]:
        """Returns a page reader for each of the columns that can be read without Arrow's decoder."""
        footer = self._footers[row_group.file]
        readers = {}
        for column in columns:
            chunk = footer.chunk(row_group.index, column.leaves[0])
            nullable = footer.metadata.schema.column(column.leaves[0]).max_definition_level > 0
            if pages := DictionaryPages.open(stream, chunk, row_group.rows, nullable, column.stored):
                readers[column] = pages
        return readers

    def _refuse_long_lists(self, stream: pa.NativeFile, row_group: RowGroup, lists: Sequence[Column]) -> None:
        footer = self._footers[row_group.file]
        for name, leaf in ((column.field, leaf) for column in lists for leaf in column.leaves):
            chunk = footer.chunk(row_group.index, leaf)
            if may_explode(chunk, row_group.rows) and (row_group, leaf) not in self._checked_lists:
                longest = longest_list(stream, chunk, footer.metadata.schema.column(leaf).max_repetition_level)
                check_list_length(longest, name, self._files[row_group.file].name, exact=False)
                self._checked_lists.add((row_group, leaf))

    def _array(self, batch: pa.RecordBatch, file: int, key: str) -> pa.Array:
        if key not in self._columns[file]:
            return pa.repeat(self._constants[key][file], batch.num_rows)
        column = self._columns[file][key]
        wanted = self._value_types[key]
        if wanted == pa.int64() and column.stored == pa.uint64():
            # No type holds both int64 and uint64, so the sign may differ between row groups, as the width may.
            wanted = column.stored
        try:
            array = column.extract(batch.column(column.field), wanted)
        except pa.ArrowException as error:
            raise UserError(
                f"Column {key!r} of {self._files[file].name} is {column.stored}, and cannot become {wanted} as in the "
                f"other files without loss: {brief(error)}. Write the column with one type in all files."
            ) from None
        if column.listed:
            check_list_lengths(array, key, self._files[file].name)
        return array

    def _merge(self, filled: list[int]) -> dict[str, pa.DataType]:
        """Finds the plain columns of the `filled` files, and returns the types of those that all of them have."""
        files_by_schema: dict[bytes, list[int]] = {}
        for number in filled:
            files_by_schema.setdefault(
                self._footers[number].schema.remove_metadata().serialize().to_pybytes(), []
            ).append(number)
        groups = list(files_by_schema.values())
        known_spellings: dict[str, str] = {}
        for group in groups:
            file_layout = layout(self._footers[group[0]].schema)
            names = spellings(file_layout.columns, known_spellings)
            shared = {names[name]: column for name, column in file_layout.columns.items()}
            self._columns |= dict.fromkeys(group, shared)
            self.skipped |= file_layout.skipped
        types = {}
        all_null_columns: dict[int, set[str]] = {}
        for key in dict.fromkeys(key for group in groups for key in self._columns[group[0]]):
            if key in self.skipped:
                continue
            if lacking := next((group for group in groups if key not in self._columns[group[0]]), None):
                self.skipped[key] = f"{self._files[lacking[0]].name} lacks it, though other files have it"
                continue
            merged = self._merge_column(key, groups)
            if isinstance(merged, str):
                # A file in which the column is all null often has a type that its writer made up, so try without those.
                empty = self._files_without_values(key, filled)
                merged = self._merge_column(key, [[number] for number in filled if number not in empty])
                if not isinstance(merged, str):
                    self._constants[key] = pa.nulls(len(self._files), merged)
                    all_null_columns |= {number: {*all_null_columns.get(number, ()), key} for number in empty}
            if isinstance(merged, str):
                self.skipped[key] = merged
            else:
                types[key] = merged
        for number, keys in all_null_columns.items():
            self._columns[number] = {key: column for key, column in self._columns[number].items() if key not in keys}
        return types

    def _files_without_values(self, key: str, files: list[int]) -> set[int]:
        empty = set(files)
        for row_group in self.row_groups:
            if row_group.file not in empty:
                continue
            if any(values.null_count < len(values) for values in self._scan(row_group, key)):
                empty.remove(row_group.file)
        return empty

    def _merge_column(self, key: str, groups: list[list[int]]) -> pa.DataType | str:
        """Returns the column's common type over groups of files that each share a schema, or the reason why it has
        none.
        """
        columns = {group[0]: self._columns[group[0]][key] for group in groups}
        wide_decimal_files = {
            number
            for group in groups
            if pa.types.is_decimal(columns[group[0]].stored) and columns[group[0]].value_type is None
            for number in group
        }
        surveyed = self._survey_decimals(key, wide_decimal_files) if wide_decimal_files else None
        merged = None
        first = next(iter(columns), 0)
        for number, column in columns.items():
            kind = surveyed if number in wide_decimal_files else column.value_type
            if merged is None and column.listed == columns[first].listed:
                merged = kind
                first = number
                continue
            merged = common_type(merged, kind) if merged and kind else merged
            if merged is None or column.listed != columns[first].listed:
                here = self._describe_type(column, number)
                there = self._describe_type(columns[first], first)
                return f"it is {here} but {there}; write it with one type in all files"
        merged = merged or UNTYPED
        self._value_types[key] = merged
        return pa.list_(merged) if columns and columns[first].listed else merged

    def _describe_type(self, column: Column, file: int) -> str:
        prefix = "a list of " if column.listed else ""
        return f"{prefix}{column.stored} in {self._files[file].name}"

    def _survey_decimals(self, key: str, files: set[int]) -> pa.DataType:
        """Returns the type for a wide decimal column, from the footers' statistics if they decide it, else from its
        values.
        """
        survey = DecimalSurvey()
        row_groups = [row_group for row_group in self.row_groups if row_group.file in files]
        is_large = sum(row_group.rows for row_group in row_groups) > _SCANNED_ROWS
        has_all_statistics = is_large
        if is_large:
            for row_group in row_groups:
                column = self._columns[row_group.file][key]
                footer = self._footers[row_group.file]
                ends = footer.decimal_range(row_group.index, column.leaves[0]) if len(column.leaves) == 1 else None
                if ends:
                    survey.add_range(column.stored.scale, *ends)
                else:
                    has_all_statistics = False
        # Statistics cannot tell whether large values are all whole.
        if not has_all_statistics or (survey.scale > 0 and not survey.small):
            for row_group in row_groups:
                for values in self._scan(row_group, key):
                    survey.add(values)
        return survey.type

    def _scan(self, row_group: RowGroup, key: str) -> Iterator[pa.Array]:
        """Yields a column's values in their stored type."""
        column = self._columns[row_group.file][key]
        # The error is reported, or skipped, when the loader reads these rows.
        with contextlib.suppress(UnreadableRowGroupError):
            for batch in self._decode(row_group, [column], 1 << 14):
                yield stored_values(batch.column(column.field), column.members)


def _without_columns(rows: int, chunk_rows: int) -> Iterator[pa.RecordBatch]:
    return (rows_only(min(chunk_rows, rows - start)) for start in range(0, rows, chunk_rows))


def _check_indices(array: pa.Array) -> None:
    """Checks that a dictionary array's indices are in range. Arrow takes them from the file unchecked."""
    if pa.types.is_dictionary(array.type) and array.null_count < len(array):
        lowest, highest = pc.min_max(array.indices).as_py().values()
        if lowest < 0 or highest >= len(array.dictionary):
            raise pa.ArrowInvalid("an index lies outside its dictionary")


def _categorical(schema: pa.Schema) -> frozenset[str]:
    """Returns the columns that were categoricals in the DataFrame that was saved. Parquet itself has no such type."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        columns = schema.pandas_metadata["columns"]
        return frozenset(column["field_name"] for column in columns if column["pandas_type"] == "categorical")
    return frozenset()
