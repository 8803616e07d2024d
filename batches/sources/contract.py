"""Applies an input contract to a source or to a batch, whatever its format."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list, is_text
from jagline.batches.sources.base import RowGroup, Source
from jagline.batches.sources.composing import composed
from jagline.batches.sources.convert import convert
from jagline.batches.sources.limits import check_list_lengths
from jagline.batches.sources.plain import rows_only
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, Contract, folded


def converted(values: pa.Array, column: str, rule: ColumnRule | None) -> pa.Array:
    """Converts a column's values by its rule. Without a rule, it only checks the lengths of lists."""
    try:
        values = values if rule is None else convert(values, rule)
    except BadValueError as error:
        error.column = column
        raise
    check_list_lengths(values, column, "the rows")
    return composed(values) if rule and rule.composed else values


def may_be_absent(column: str, contract: Contract, given: Iterable[str]) -> bool:
    """Returns whether rows that have only the columns `given` may lack `column`.

    They may if training rows lacked it too, unless an unknown name among `given` looks like a misspelling of it.
    """
    rule = contract.rule(column)
    if rule is None or rule.absent is None:
        return False
    # Names that differ only in digits, such as tag_1 and tag_17, are no misspellings.
    digits = str.maketrans("", "", "0123456789")
    unknown = [name for name in given if not contract.rule(name) and name.translate(digits) != column.translate(digits)]
    return not difflib.get_close_matches(column, unknown[:256], n=1, cutoff=0.8)


def with_contract(source: Source, contract: Contract, trained_on: bool = False) -> Source:
    """Returns the source with its columns converted by their rules.

    `trained_on` says that the rules were inferred from this very source. Its text IDs then only need to be brought into
    NFC.
    """
    rules = {}
    to_compose = set()
    for field in source.schema:
        rule = contract.rule(field.name)
        holds_text = is_text(field.type.value_type if is_list(field.type) else field.type)
        if holds_text and (rule.composed if rule else contract.composes):
            to_compose.add(field.name)
        if rule is None:
            continue
        in_file = source.reading.rule(field.name) if contract.has_rules else None
        if in_file:
            # If training showed no decimal mark or date order, the text file itself may have confirmed the usual one.
            rule = rule.replace(decimal=in_file.decimal, day_first=in_file.day_first)
        is_converted = bool(rule.listed) == is_list(field.type)
        if holds_text:
            is_converted &= (rule.type, rule.use) == ("text", "id") and (trained_on or in_file is not None)
        else:
            is_converted &= convert(pa.nulls(0, field.type), rule).type == field.type and rule.absent != "zero"
        if not is_converted:
            rules[field.name] = rule
    names = source.schema.names
    present = {*map(folded, [*names, *source.skipped])}
    lacking = [name for name in contract.columns if folded(name) not in present]
    absent = {}
    for name in lacking:
        rule = contract.rule(name)
        if rule and may_be_absent(name, contract, names):
            absent[name] = rule
    if not (rules or absent or to_compose):
        return source
    return ContractSource(source, rules, absent, to_compose=to_compose - {*rules})


def with_names(source: Source, names: Iterable[str]) -> Source:
    """Returns the source with its columns renamed to these spellings, where they differ in case or a `:type` ending."""
    renamed = {spelling: name for name in names if (spelling := source.find(name)) and spelling != name}
    return ContractSource(source, {}, {}, renamed) if renamed else source


def converted_batch(batch: pa.RecordBatch, contract: Contract) -> pa.RecordBatch:
    """Converts a batch of plain columns by their rules, and adds the columns that may be absent."""
    columns = {name: converted(batch[name], name, contract.rule(name)) for name in batch.schema.names}
    present = {*map(folded, columns)}
    for name in contract.columns:
        if folded(name) not in present and may_be_absent(name, contract, batch.schema.names):
            columns[name] = converted(pa.nulls(len(batch), pa.int64()), name, contract.rule(name))
    return pa.RecordBatch.from_pydict(columns) if columns else batch


class ContractSource(Source):
    """Wraps a source, and converts its columns as they are read.

    `rules` are for columns that the source has, and `absent` for those that it lacks, which are filled in. `renamed`
    maps a source's name to a new one. The columns `to_compose` are only brought into NFC.
    """

    def __init__(
        self,
        source: Source,
        rules: Mapping[str, ColumnRule],
        absent: Mapping[str, ColumnRule],
        renamed: Mapping[str, str] | None = None,
        to_compose: Collection[str] = (),
    ) -> None:
        self._to_compose = to_compose
        self._source = source
        self._rules = {**rules, **absent}
        self._absent = set(absent)
        self.name = source.name
        self.skipped = source.skipped
        self.files = source.files
        self.row_groups = source.row_groups
        self.categorical = source.categorical
        self.reading = source.reading.replace(columns=source.reading.columns | self._rules)
        self.side_tables: list[Any] = getattr(source, "side_tables", [])
        types = dict(zip(source.schema.names, source.schema.types, strict=True)) | dict.fromkeys(absent, pa.int64())
        converted_types = [
            convert(pa.nulls(0, kind), self._rules[name]).type if name in self._rules else kind
            for name, kind in types.items()
        ]
        self._source_names = {(renamed or {}).get(name, name): name for name in types}
        self._new_names = {source_name: name for name, source_name in self._source_names.items()}
        self.schema = pa.schema(zip(self._source_names, converted_types, strict=True))
        self.reading = self.reading.replace(
            columns={self._new_names.get(name, name): rule for name, rule in self.reading.columns.items()}
        )

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        return self.read_fast(row_group, columns, chunk_rows, (), threads=False)

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        names = self._in_source_spelling(columns)
        stored = self._stored_columns(columns)
        start = 0
        coded = set(self._stored_columns(dictionaries)).intersection(stored)
        for batch in self._source.read_fast(row_group, stored, chunk_rows, coded, threads):
            values = dict(zip(stored, batch.columns, strict=True))
            values |= dict.fromkeys(self._absent, pa.nulls(len(batch), "int64"))
            values |= {name: composed(values[name]) for name in stored if name in self._to_compose}
            try:
                arrays = [converted(values[name], name, self._rules.get(name)) for name in names]
            except BadValueError as error:
                row = "" if error.row is None else f", row {self.row_in_file(row_group, start + error.row) + 1:,}"
                place = f"{self.files[row_group.file].name}, column {error.column!r}{row}"
                raise UserError(f"{place}: {error.problem}") from None
            start += len(batch)
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else rows_only(len(batch))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self._source.row_bytes(self._stored_columns(columns))

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        return self._source.row_in_file(row_group, row)

    def as_given(self) -> Source:
        return self._source.as_given()

    def find(self, column: str) -> str | None:
        if column in self._source_names:
            return column
        return self._new_names.get(self._source.find(column) or "") or super().find(column)

    def require(self, column: str) -> str:
        return self.find(column) or self._source.require(column)

    def _in_source_spelling(self, columns: Iterable[str]) -> list[str]:
        return [self._source_names[self.require(column)] for column in columns]

    def _stored_columns(self, columns: Iterable[str]) -> list[str]:
        """Returns those of the columns that the wrapped source has, once each and in its spelling."""
        return [name for name in dict.fromkeys(self._in_source_spelling(columns)) if name not in self._absent]
