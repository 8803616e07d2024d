"""Reads CSV, TSV, JSON Lines and libsvm files.

A file is parsed once, when it is opened, since a column's type depends on all its values. Its cells are kept in a
`Spool`, and each parsed block becomes a row group.
"""

import functools
import hashlib
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.sources.base import RowGroup, Source, SourceFile
from jagline.batches.sources.cells import fits
from jagline.batches.sources.convert import convert
from jagline.batches.sources.files import DataFile, for_each
from jagline.batches.sources.limits import check_columns, check_list_lengths
from jagline.batches.sources.merging import spellings
from jagline.batches.sources.partitions import partition_columns
from jagline.batches.sources.plain import TIMESTAMP, rows_only, with_values
from jagline.batches.sources.text.column_types import Inference
from jagline.batches.sources.text.decoding import line_blocks
from jagline.batches.sources.text.delimited import Columns, Dialect, QuotingError, split_cells
from jagline.batches.sources.text.dialect import sniff
from jagline.batches.sources.text.formulas import unescaped
from jagline.batches.sources.text.records import RecordFormat, record_cells, record_format
from jagline.batches.sources.text.spool import Spool, Stored
from jagline.batches.sources.text.totals import is_total
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract, folded
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

# For a file larger than this, a log message explains the wait.
_SLOW_BYTES = 256 << 20
_TYPES = {"integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_(), "time": TIMESTAMP, "text": pa.string()}


class _ParsedFile(TypedDict):
    """What parsing a file found. Ranks pass it to each other as JSON."""

    form: str  # "delimited", or the name of a `RecordFormat`
    names: list[str]
    skipped: dict[str, str]  # the reason for each unusable column
    dialect: dict[str, Any] | None  # the fields of its `Dialect`, if it is delimited
    quoting: Any  # as in `Contract`: "backslash", "none", or None for the usual double quotes
    blocks: list[tuple[int, dict[str, Stored]]]  # each block's number of rows, and where its columns are in the spool


def _parsed_as_empty() -> _ParsedFile:
    return _ParsedFile(form="delimited", names=[], skipped={}, dialect=None, quoting=None, blocks=[])


class TextSource(Source):
    def __init__(
        self,
        name: str,
        files: Sequence[DataFile],
        config: TextConfig,
        text_columns: Collection[str],
        contract: Contract,
        every_row: bool,
    ) -> None:
        self.name = name
        self._files = list(files)
        self._config = config
        self._spool = Spool()
        self._contract = contract
        self._every_row = every_row
        self._first_dialect: Dialect | None = None  # the dialect of the first delimited file that has rows
        self._spellings: dict[str, str] = {}
        parsed: list[_ParsedFile] = self._spool.fill(lambda: [self._parse(file) for file in files], self._job_key())
        self.files = []
        self.row_groups = []
        self.skipped = {}
        self._blocks: dict[str, dict[tuple[int, int], Stored]] = {}  # by column, and then by (file, row group)
        self._index_blocks(parsed)

        filled = [number for number, file in enumerate(self.files) if file.rows] or [0]
        names = dict.fromkeys(key for number in filled for key in parsed[number]["names"])
        check_columns(len(names), name)
        for number in filled:
            self.skipped |= parsed[number]["skipped"]
            if parsed[number]["dialect"]:  # Records may leave a column out, but a delimited file may not.
                for key in names.keys() - parsed[number]["names"]:
                    self.skipped.setdefault(key, f"{files[number].name} lacks it, though other files have it")
        columns = [key for key in names if key not in self.skipped]

        first = parsed[filled[0]]
        self._form = first["form"]
        self._has_no_header = first["dialect"] is not None and not first["dialect"]["header"]
        self.reading = self._infer_reading(columns, first, text_columns)
        self.categorical = frozenset(key for key in columns if key.endswith((":token", ":token_seq")))
        self._types = {key: self._arrow_type(key) for key in columns}
        self._partitions, lacking = partition_columns(files, filled, names, text_columns)
        self.skipped |= lacking
        types = {key: kind or pa.string() for key, kind in self._types.items()}
        self.folder_columns = frozenset(self._partitions)
        self.schema = pa.schema(types | {key: values.type for key, values in self._partitions.items()})

    def _index_blocks(self, parsed: list[_ParsedFile]) -> None:
        """Makes a row group of each parsed block, and records where its columns are in the spool."""
        for number, (file, content) in enumerate(zip(self._files, parsed, strict=True)):
            first_row = 0
            for index, (rows, columns) in enumerate(content["blocks"]):
                self.row_groups.append(RowGroup(number, index, first_row, rows))
                for key, stored in columns.items():
                    self._blocks.setdefault(key, {})[number, index] = Stored(*stored)  # JSON has made it a list.
                first_row += rows
            self.files.append(SourceFile(file.name, first_row, file.fingerprint))

    def _infer_reading(self, columns: list[str], first: _ParsedFile, text_columns: Collection[str]) -> Contract:
        """Returns a rule for each column, together with the layout of the first file that has rows."""
        dialect = first["dialect"] or {}
        blocks = {key: functools.partial(self._distinct_cells, key) for key in columns}
        inference = Inference(self.name, blocks, self._config, dialect.get("separator", ","))
        texts = {*map(folded, text_columns)}
        lists = None if self._contract.lists is None else {*map(folded, self._contract.lists)}
        rules = {key: self._rule(inference, key, folded(key) in texts, lists) for key in columns}
        return Contract.model_construct(
            nulls=inference.nulls,
            separator=dialect.get("separator"),
            quoting=first["quoting"],
            names=first["names"] if self._has_no_header else None,
            units=dialect.get("units"),
            columns=rules,
        )

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        self._files[row_group.file].check_unchanged()
        coded = [self._dictionary_and_indices(row_group, key) for key in columns]
        for start in range(0, row_group.rows, chunk_rows):
            arrays = [values.take(indices[start : start + chunk_rows]) for values, indices in coded]
            rows = min(chunk_rows, row_group.rows - start)
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else rows_only(rows)

    def row_bytes(self, columns: Sequence[str]) -> float:
        def width(key: str) -> float:
            if key in self._partitions:
                return 8
            kind = self.schema.field(key).type
            if pa.types.is_primitive(kind):
                return 8
            text_bytes = sum(stored.text_bytes for stored in self._blocks.get(key, {}).values()) / max(1, self.rows)
            return 2 * text_bytes if is_list(kind) else text_bytes

        return max(1.0, sum(map(width, columns)))

    def check_unchanged(self) -> None:
        for_each(DataFile.check_unchanged, self._files)

    def find(self, column: str) -> str | None:
        return super().find("label" if column == "column_1" and self._form.startswith("libsvm") else column)

    def require(self, column: str) -> str:
        if self._has_no_header and not self._config.columns and not self._contract.names and not self.find(column):
            raise UserError(
                f"{self.name} has no column {column!r}. It seems to have no header, so its columns are column_1 to "
                f"column_{len(self.reading.names or ())}. Set data.text.columns, or data.text.header=true."
            )
        return super().require(column)

    def _job_key(self) -> str | None:
        """Returns a key that is the same for the ranks of one launcher on this machine when they open the same files.

        These ranks share one parse. It returns None if this is the only rank here.
        """
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < 2:
            return None
        for file in self._files:
            with file.open() as stream:
                file.remember(stream)
        files = [(file.path, file.fingerprint) for file in self._files]
        job = os.getppid(), os.environ.get("MASTER_PORT"), files, self._config, self._every_row
        return hashlib.sha256(repr(job).encode(errors="replace")).hexdigest()[:32]

    def _rule(self, inference: Inference, key: str, is_text: bool, lists: set[str] | None) -> ColumnRule:
        if stored := self._contract.rule(key):
            # JSON's numbers always have a decimal point, so they say nothing about the style of numbers in its strings.
            return stored if stored.decimal and self._form != "delimited" else inference.checked(key, stored)
        if self._form.startswith("libsvm") and re.fullmatch(r"feature_\d+", key):
            return ColumnRule(type="float", use="number", absent="zero")
        try:
            rule = inference.rule(
                key, is_text, listed=None if lists is None else folded(key) in lists, legacy=lists is not None
            )
        except UserError:
            if not self._contract.has_rules:
                raise
            rule = ColumnRule(type="text")  # The model does not read this column, so its type does not matter.
        if self._form == "delimited":
            return rule
        blocks = self._blocks[key]
        sparse = len(blocks) < len(self.row_groups) or any(block.null_count for block in self._distinct_cells(key))
        # JSON has no reason to pad its text, so spaces around a value are part of it.
        return rule.replace(absent="missing" if sparse else None, padded=rule.type == "text" or None)

    def _arrow_type(self, key: str) -> pa.DataType | None:
        """Returns the rule's Arrow type if every cell can be cast to it.

        Otherwise it returns None, and the cells stay text for the contract to read.
        """
        rule = self.reading.columns[key]
        kinds = [_TYPES[rule.type]]
        if rule.type == "integer":
            kinds.append(pa.uint64())
            if rule.use == "number":
                kinds.append(pa.float64())
        # A rule that was inferred from these very cells fits them all, but an integer's may still need uint64.
        surely_fits = rule.type == "text" or (rule.type != "integer" and not self._contract.rule(key))
        for kind in kinds:
            with suppress(pa.ArrowInvalid, BadValueError):
                if not surely_fits:
                    for block in self._distinct_cells(key):
                        self._cast(block, key, kind)
                return pa.list_(kind) if rule.listed else kind
        return None

    def _cast(self, cells: pa.Array, key: str, kind: pa.DataType) -> pa.Array:
        use = "number" if kind == pa.float64() else "id"
        rule: Any = self.reading.rule(key)
        values = convert(cells, rule.replace(use=use, float32=None, type="float" if use == "number" else rule.type))
        items = values.flatten() if rule.listed else values
        if items.type != kind and fits(items, "[01]" if kind == pa.bool_() else r"-?\d+").false_count:
            raise pa.ArrowInvalid
        return with_values(values, items.cast(kind)) if rule.listed else items.cast(kind)

    def _dictionary_and_indices(self, row_group: RowGroup, key: str) -> tuple[pa.Array, pa.Array]:
        """Returns a block's distinct values, and each row's index into them."""
        key = key if key in self._types or key in self._partitions else self.require(key)
        stored = self._blocks.get(key, {}).get((row_group.file, row_group.index))
        if key in self._partitions:
            return self._partitions[key], pa.repeat(row_group.file, row_group.rows)
        values = self._spool.values(stored) if stored else pa.nulls(1, pa.string())
        if kind := self._types[key]:
            values = self._cast(values, key, kind.value_type if is_list(kind) else kind)
        check_list_lengths(values, key, self._files[row_group.file].name)
        return values, self._spool.indices(stored) if stored else pa.repeat(0, row_group.rows)

    def _distinct_cells(self, key: str) -> Iterator[pa.Array]:
        return map(self._spool.values, self._blocks.get(key, {}).values())

    def _lines(self, file: DataFile) -> tuple[str, Iterator[str]]:
        """Returns the file's first block that is not blank, preceded by any blank lines, and an iterator
        over the rest.
        """
        encoding = self._config.encoding
        # A later file need not be in the training file's encoding, so for a trained model it is only the fallback.
        blocks = line_blocks(file, None, fallback=encoding) if self._contract.has_rules else line_blocks(file, encoding)
        start = next(blocks, "")
        while start.isspace() and (more := next(blocks, "")):
            start = "\n" * start.count("\n") + more
        return start, blocks

    def _parse(self, file: DataFile) -> _ParsedFile:
        """Parses a file into the spool."""
        start, blocks = self._lines(file)
        if file.size > _SLOW_BYTES:
            log.info("Parsing %s. Parquet would open at once.", file.name)
        said_to_be_delimited = bool(self._config.columns or self._config.separator)
        if form := record_format(start, file.name, self._contract, said_to_be_delimited):
            return self._parse_records(file, itertools.chain([start], blocks), form)
        if dialect := sniff(start, file.name, self._config, self._contract, self._first_dialect):
            return self._parse_delimited(file, start, blocks, dialect)
        file.check_may_be_empty()
        return _parsed_as_empty()

    def _parse_records(self, file: DataFile, blocks: Iterator[str], form: RecordFormat) -> _ParsedFile:
        parsed = _parsed_as_empty()
        parsed["form"] = form.name
        for rows, columns in record_cells(blocks, file.name, form):
            stored = {key: self._spool.write(column) for key, column in columns}
            names = spellings(stored, self._spellings)
            parsed["blocks"].append((rows, {names[key]: stored[key] for key in stored}))
        parsed["names"] = list(dict.fromkeys(key for _, stored in parsed["blocks"] for key in stored))
        return parsed

    def _parse_delimited(self, file: DataFile, start: str, blocks: Iterator[str], dialect: Dialect) -> _ParsedFile:
        """Tries each style of quoting in turn. If none fits, it raises the first one's error."""
        errors: list[UserError] = []
        first_line = start.split("\n", max(dialect.skip, 1))[max(dialect.skip - 1, 0)]
        for quoting in self._quotings(dialect, first_line):
            if errors:
                start, blocks = self._lines(file)
            lines = itertools.chain(start.split("\n", dialect.skip)[dialect.skip :], blocks)
            cells = split_cells(lines, file.name, dialect, quoting, self._every_row)
            if errors and self._contract.has_rules:
                cells = _alike_in_any_quoting(cells, quoting, errors[0])
            if dialect.header and first_line == dialect.separator.join(_quoted(name) for name in dialect.header):
                # jagline quotes every name when it writes a CSV, and escapes cells that look like formulas.
                dialect = replace(dialect, names=unescaped(pa.array(dialect.names)).to_pylist())
                cells = ([_unescaped(column) for column in columns] for columns in cells)
            try:
                return self._store(file, dialect, cells, quoting)
            except UserError as error:
                if not errors and not isinstance(error, QuotingError):
                    raise
                errors.append(error)
        raise errors[0]

    def _quotings(self, dialect: Dialect, first_line: str) -> list[str]:
        """Returns the styles of quoting to try, in order."""
        if self._config.quoting:
            return [self._config.quoting]
        styles = ["double", "backslash"]
        if dialect.separator in ("\t", "\x01", "::"):
            styles.append("none")  # Such files are usually written with no quoting at all.
        stored = self._contract.quoting if dialect.separator == self._contract.separator else None
        if stored == "none" and dialect.header and '"' in first_line:
            return styles
        return sorted(styles, key=lambda style: style != stored)

    def _store(self, file: DataFile, dialect: Dialect, blocks: Iterator[Columns], quoting: str) -> _ParsedFile:
        """Writes a delimited file's blocks to the spool, and names their columns."""
        given_names = self._given_names(file, dialect)
        names = [name or f"column_{number}" for number, name in enumerate(given_names, 1)]
        spelling_of = spellings(names, self._spellings)
        names = [spelling_of[name] for name in names]
        # An unnamed column under a header is dropped if it is all empty. A separator at each line's end makes one.
        blank = {index for index, name in enumerate(given_names) if not name and any(given_names)}
        stored: list[tuple[int, list[Stored]]] = []
        for columns in self._without_total(file, blocks, stored):
            stored.append((len(columns[0]), [*map(self._spool.write, columns)]))
            blank = {
                position
                for position in blank
                if not pc.match_substring_regex(columns[position].dictionary, r"\S").true_count
            }
        kept = [name for index, name in enumerate(names) if index not in blank]
        skipped = {
            name: "several columns have this name; rename them" for name, count in Counter(kept).items() if count > 1
        }
        if dialect.header and given_names[0] in ("", "Unnamed: 0") and 0 not in blank and not self._config.columns:
            skipped[names[0]] = "it has no name, like the index of a saved DataFrame; name it to use it"
        if stored:
            self._first_dialect = self._first_dialect or dialect
        named = [(rows, dict(zip(names, stored_columns, strict=True))) for rows, stored_columns in stored]
        return _ParsedFile(
            form="delimited",
            names=kept,
            skipped=skipped,
            dialect=asdict(dialect),
            quoting=None if quoting == "double" else quoting,
            blocks=named,
        )

    def _without_total(
        self, file: DataFile, blocks: Iterator[Columns], stored: list[tuple[int, list[Stored]]]
    ) -> Iterator[Columns]:
        """Yields the blocks, without a last row of totals. The caller must add each block to `stored` as it gets it."""
        if (last := next(blocks, None)) is None:
            return
        for block in blocks:
            yield last
            last = block

        def above(index: int) -> Iterator[pa.DictionaryArray]:
            for _, stored_columns in stored:
                indices = self._spool.indices(stored_columns[index])
                yield pa.DictionaryArray.from_arrays(indices, self._spool.values(stored_columns[index]))
            yield last[index][:-1]

        cells = [column[-1].as_py() for column in last]
        if not is_total(cells, above):
            yield last
            return
        log.warning("Passing over the last row of %s, which holds totals: %r.", file.name, cells[:8])
        if len(last[0]) > 1:
            yield [column[:-1].dictionary_decode().dictionary_encode() for column in last]

    def _given_names(self, file: DataFile, dialect: Dialect) -> list[str]:
        width = len(dialect.names)
        if columns := self._config.columns:
            known = {name.casefold() for name in columns}
            if 2 * sum(name.casefold() in known for name in dialect.names) > width:
                return dialect.names  # This file has the names in its header, perhaps in another order.
            if len(columns) != width:
                raise UserError(f"data.text.columns names {len(columns)} columns, but {file.name} has {width}.")
            return list(columns)
        # When `split` cuts up a file, only the first piece has the header.
        if self._first_dialect and dialect.header is None and len(self._first_dialect.names) == width:
            return self._first_dialect.names
        return dialect.names


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _unescaped(column: pa.DictionaryArray) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(column.indices, unescaped(column.dictionary), safe=False)


def _alike_in_any_quoting(blocks: Iterator[Columns], quoting: str, error: UserError) -> Iterator[Columns]:
    """Yields the blocks, but raises `error` if a cell would read differently in another style of quoting.

    One row's odd quote must not change how a trained model reads the other rows.
    """
    changed = {"none": '^".*"$', "backslash": r"\\", "double": '"'}[quoting]
    for columns in blocks:
        if any(pc.match_substring_regex(column.dictionary, changed).true_count for column in columns):
            raise error
        yield columns
