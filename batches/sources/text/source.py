"""CSV, TSV, JSON Lines and libsvm files. They are parsed once, when opened, since only all the values settle a type."""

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
from typing import Any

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
from jagline.batches.sources.text.records import record_cells, record_format
from jagline.batches.sources.text.spool import Spool, Stored
from jagline.batches.sources.text.totals import is_total
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract, folded
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

_SLOW_BYTES = 256 << 20
_TYPES = {"integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_(), "time": TIMESTAMP, "text": pa.string()}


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
        self._first: Dialect | None = None  # of the first delimited file with rows
        self._spellings: dict[str, str] = {}
        parsed = self._spool.fill(lambda: [self._parse(file) for file in files], self._job_key())
        self.files = []
        self.row_groups = []
        self.skipped = {}
        self._blocks: dict[str, dict[tuple[int, int], Stored]] = {}
        for number, (file, content) in enumerate(zip(files, parsed, strict=True)):
            starts = [0, *itertools.accumulate(rows for rows, _ in content["blocks"])]
            for index, (rows, stored) in enumerate(content["blocks"]):
                self.row_groups.append(RowGroup(number, index, starts[index], rows))
                for key, place in stored.items():
                    self._blocks.setdefault(key, {})[number, index] = place
            self.files.append(SourceFile(file.name, starts[-1], file.fingerprint))

        filled = [number for number, file in enumerate(self.files) if file.rows] or [0]
        names = dict.fromkeys(key for number in filled for key in parsed[number]["names"])
        check_columns(len(names), name)
        for number in filled:
            self.skipped |= parsed[number]["skipped"]
            for key in names.keys() - parsed[number]["names"] if parsed[number]["dialect"] else ():
                self.skipped.setdefault(key, f"{files[number].name} lacks it, though other files have it")
        first = parsed[filled[0]]
        self._form = first["form"]
        dialect = first["dialect"] or {}
        self._unnamed = bool(dialect) and not dialect["header"]
        columns = {key: functools.partial(self._values, key) for key in names if key not in self.skipped}
        inference = Inference(name, columns, config, dialect.get("separator", ","))
        texts = {*map(folded, text_columns)}
        lists = None if contract.lists is None else {*map(folded, contract.lists)}
        rules = {key: self._rule(inference, key, folded(key) in texts, lists) for key in columns}
        self.reading = Contract.model_construct(
            nulls=inference.nulls,
            separator=dialect.get("separator"),
            quoting=first.get("quoting"),
            names=first["names"] if self._unnamed else None,
            units=dialect.get("units"),
            columns=rules,
        )
        self.categorical = frozenset(key for key in columns if key.endswith((":token", ":token_seq")))
        self._types = {key: self._type(key) for key in columns}
        self._partitions, lacking = partition_columns(files, filled, names, text_columns)
        self.skipped |= lacking
        types = {key: kind or pa.string() for key, kind in self._types.items()}
        self.folder_columns = frozenset(self._partitions)
        self.schema = pa.schema(types | {key: values.type for key, values in self._partitions.items()})

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        self._files[row_group.file].check_unchanged()
        coded = [self._coded(row_group, key) for key in columns]
        for start in range(0, row_group.rows, chunk_rows):
            arrays = [values.take(indices[start : start + chunk_rows]) for values, indices in coded]
            rows = min(chunk_rows, row_group.rows - start)
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else rows_only(rows)

    def row_bytes(self, columns: Sequence[str]) -> float:
        def width(key: str) -> float:
            if key in self._partitions or pa.types.is_primitive(kind := self.schema.field(key).type):
                return 8
            return (
                sum(place[3] for place in self._blocks.get(key, {}).values()) / max(1, self.rows) * (1 + is_list(kind))
            )

        return max(1.0, sum(map(width, columns)))

    def check_unchanged(self) -> None:
        for_each(DataFile.check_unchanged, self._files)

    def find(self, column: str) -> str | None:
        return super().find("label" if column == "column_1" and self._form.startswith("libsvm") else column)

    def require(self, column: str) -> str:
        if self._unnamed and not self._config.columns and not self._contract.names and not self.find(column):
            raise UserError(
                f"{self.name} has no column {column!r}. It seems to have no header, so its columns are column_1 to "
                f"column_{len(self.reading.names or ())}. Set data.text.columns, or data.text.header=true."
            )
        return super().require(column)

    def _job_key(self) -> str | None:
        """The same for the ranks that one launcher started on this machine, while they open the same files."""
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
            # JSON's own numbers always have a point, and say nothing of how its strings are spelt.
            return stored if stored.decimal and self._form != "delimited" else inference.checked(key, stored)
        if self._form.startswith("libsvm") and re.fullmatch(r"feature_\d+", key):
            return ColumnRule(type="float", use="number", absent="zero")
        try:
            rule = inference.rule(key, is_text, None if lists is None else folded(key) in lists, lists is not None)
        except UserError:
            if not self._contract.has_rules:
                raise
            rule = ColumnRule(type="text")  # the model does not read it
        if self._form == "delimited":
            return rule
        places = self._blocks[key]
        sparse = len(places) < len(self.row_groups) or any(block.null_count for block in self._values(key))
        # JSON has no cause to pad its text.
        return rule.replace(absent="missing" if sparse else None, padded=rule.type == "text" or None)

    def _type(self, key: str) -> pa.DataType | None:
        """The rule's type if every cell has it. Otherwise the cells stay as they are, for the contract to read."""
        rule = self.reading.columns[key]
        kinds = [_TYPES[rule.type], *[pa.uint64(), *[pa.float64()] * (rule.use == "number")] * (rule.type == "integer")]
        sure = rule.type == "text" or (rule.type != "integer" and not self._contract.rule(key))
        for kind in kinds:
            with suppress(pa.ArrowInvalid, BadValueError):
                for block in () if sure else self._values(key):
                    self._typed(block, key, kind)
                return pa.list_(kind) if rule.listed else kind
        return None

    def _typed(self, cells: pa.Array, key: str, kind: pa.DataType) -> pa.Array:
        use = "number" if kind == pa.float64() else "id"
        rule: Any = self.reading.rule(key)
        values = convert(cells, rule.replace(use=use, float32=None, type="float" if use == "number" else rule.type))
        items = values.flatten() if rule.listed else values
        if items.type != kind and fits(items, "[01]" if kind == pa.bool_() else r"-?\d+").false_count:
            raise pa.ArrowInvalid
        return with_values(values, items.cast(kind)) if rule.listed else items.cast(kind)

    def _coded(self, row_group: RowGroup, key: str) -> tuple[pa.Array, pa.Array]:
        """A block's distinct values, and each row's index into them."""
        key = key if key in self._types or key in self._partitions else self.require(key)
        place = self._blocks.get(key, {}).get((row_group.file, row_group.index))
        if key in self._partitions:
            return self._partitions[key], pa.repeat(row_group.file, row_group.rows)
        values = self._spool.values(place) if place else pa.nulls(1, pa.string())
        if kind := self._types[key]:
            values = self._typed(values, key, kind.value_type if is_list(kind) else kind)
        check_list_lengths(values, key, self._files[row_group.file].name)
        return values, self._spool.indices(place) if place else pa.repeat(0, row_group.rows)

    def _values(self, key: str) -> Iterator[pa.Array]:
        return map(self._spool.values, self._blocks.get(key, {}).values())

    def _lines(self, file: DataFile) -> tuple[str, Iterator[str]]:
        """The first block, with any blank ones before it, and the rest."""
        encoding = self._config.encoding
        # A later file need not be in the training file's encoding.
        blocks = line_blocks(file, *((None, encoding) if self._contract.has_rules else (encoding,)))
        start = next(blocks, "")
        while start.isspace() and (more := next(blocks, "")):
            start = "\n" * start.count("\n") + more
        return start, blocks

    def _parse(self, file: DataFile) -> dict[str, Any]:
        """One file's names, unusable columns, dialect and blocks, each with its number of rows and stored columns."""
        start, blocks = self._lines(file)
        if file.size > _SLOW_BYTES:
            log.info("Parsing %s. Parquet would open at once.", file.name)
        parsed: dict[str, Any] = {"form": "delimited", "names": [], "skipped": {}, "dialect": None, "blocks": []}
        if form := record_format(
            start, file.name, self._contract, bool(self._config.columns or self._config.separator)
        ):
            for rows, columns in record_cells(itertools.chain([start], blocks), file.name, *form):
                stored = {key: self._spool.write(column) for key, column in columns}
                names = spellings(stored, self._spellings)
                parsed["blocks"].append((rows, {names[key]: place for key, place in stored.items()}))
            keys = dict.fromkeys(key for _, stored in parsed["blocks"] for key in stored)
            return parsed | {"form": form[0], "names": list(keys)}
        if not (dialect := sniff(start, file.name, self._config, self._contract, self._first)):
            file.check_may_be_empty()
            return parsed
        errors: list[UserError] = []
        first_line = start.split("\n", max(dialect.skip, 1))[max(dialect.skip - 1, 0)]
        for quoting in self._quotings(dialect, first_line):
            start, blocks = self._lines(file) if errors else (start, blocks)
            lines = itertools.chain(start.split("\n", dialect.skip)[dialect.skip :], blocks)
            cells = split_cells(lines, file.name, dialect, quoting, self._every_row)
            if errors and self._contract.has_rules:
                cells = _alike_in_any_quoting(cells, quoting, errors[0])
            if dialect.header and first_line == dialect.separator.join(_quoted(name) for name in dialect.header):
                dialect = replace(dialect, names=unescaped(pa.array(dialect.names)).to_pylist())  # as jagline writes
                cells = ([_unescaped(column) for column in columns] for columns in cells)
            try:
                return (
                    parsed | self._store(file, dialect, cells) | {"quoting": None if quoting == "double" else quoting}
                )
            except UserError as error:
                if not errors and not isinstance(error, QuotingError):
                    raise
                errors.append(error)
        raise errors[0]

    def _quotings(self, dialect: Dialect, first_line: str) -> list[str]:
        """The styles to try in turn."""
        if self._config.quoting:
            return [self._config.quoting]
        styles = ["double", "backslash"]
        if dialect.separator in ("\t", "\x01", "::"):
            styles.append("none")  # such files are usually written with no quoting at all
        stored = self._contract.quoting if dialect.separator == self._contract.separator else None
        if stored == "none" and dialect.header and '"' in first_line:
            return styles
        return sorted(styles, key=lambda style: style != stored)

    def _store(self, file: DataFile, dialect: Dialect, blocks: Iterator[Columns]) -> dict[str, Any]:
        given = self._given_names(file, dialect)
        names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
        names = list(map(spellings(names, self._spellings).__getitem__, names))
        # Unnamed columns under a header are dropped if they stay empty, as a separator at each line's end makes one.
        blank = {index for index, name in enumerate(given) if not name and any(given)}
        stored: list[tuple[int, list[Stored]]] = []
        for columns in self._without_total(file, blocks, stored):
            stored.append((len(columns[0]), [*map(self._spool.write, columns)]))
            blank = {at for at in blank if not pc.match_substring_regex(columns[at].dictionary, r"\S").true_count}
        kept = [name for index, name in enumerate(names) if index not in blank]
        skipped = {
            name: "several columns have this name; rename them" for name, count in Counter(kept).items() if count > 1
        }
        if dialect.header and given[0] in ("", "Unnamed: 0") and 0 not in blank and not self._config.columns:
            skipped[names[0]] = "it has no name, like the index of a saved DataFrame; name it to use it"
        if stored:
            self._first = self._first or dialect
        named = [(rows, dict(zip(names, places, strict=True))) for rows, places in stored]
        return {"names": kept, "skipped": skipped, "dialect": asdict(dialect), "blocks": named}

    def _without_total(
        self, file: DataFile, blocks: Iterator[Columns], stored: list[tuple[int, list[Stored]]]
    ) -> Iterator[Columns]:
        """The blocks, less a last row of totals. The caller adds each to `stored`."""
        if (last := next(blocks, None)) is None:
            return
        for block in blocks:
            yield last
            last = block

        def above(index: int) -> Iterator[pa.DictionaryArray]:
            for _, places in stored:
                indices = self._spool.indices(places[index])
                yield pa.DictionaryArray.from_arrays(indices, self._spool.values(places[index]))
            yield last[index][:-1]

        if not is_total(cells := [column[-1].as_py() for column in last], above):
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
                return dialect.names  # this file has the names itself, perhaps in another order
            if len(columns) != width:
                raise UserError(f"data.text.columns names {len(columns)} columns, but {file.name} has {width}.")
            return list(columns)
        continues = self._first and dialect.header is None and len(self._first.names) == width  # as `split` leaves them
        return self._first.names if self._first and continues else dialect.names


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _unescaped(column: pa.DictionaryArray) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(column.indices, unescaped(column.dictionary), safe=False)


def _alike_in_any_quoting(blocks: Iterator[Columns], quoting: str, error: UserError) -> Iterator[Columns]:
    """One row's odd quote must not change how a trained model reads the others, so then its `error` stands."""
    changed = {"none": '^".*"$', "backslash": r"\\", "double": '"'}[quoting]
    for columns in blocks:
        if any(pc.match_substring_regex(column.dictionary, changed).true_count for column in columns):
            raise error
        yield columns
