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
    """With no rule, the values as they are."""
    try:
        values = values if rule is None else convert(values, rule)
    except BadValueError as error:
        error.column = column
        raise
    check_list_lengths(values, column, "the rows")
    return composed(values) if rule and rule.composed else values


def may_be_absent(column: str, contract: Contract, given: Iterable[str]) -> bool:
    """Whether training rows left the column out too, and no unknown name among `given` looks like a slip for it."""
    rule = contract.rule(column)
    if rule is None or rule.absent is None:
        return False
    digits = str.maketrans("", "", "0123456789")  # tag_17 is another key than tag_1, and no slip
    unknown = [name for name in given if not contract.rule(name) and name.translate(digits) != column.translate(digits)]
    return not difflib.get_close_matches(column, unknown[:256], 1, 0.8)


def with_contract(source: Source, contract: Contract, trained_on: bool = False) -> Source:
    """The source with its columns read by their rules.

    The rules of text IDs were found from the rows that are `trained_on`, so those need only their Unicode form.
    """
    rules = {}
    to_compose = set()
    for field in source.schema:
        rule = contract.rule(field.name)
        textual = is_text(field.type.value_type if is_list(field.type) else field.type)
        if textual and (rule.composed if rule else contract.composes):
            to_compose.add(field.name)
        if rule is None:
            continue
        in_file = source.reading.rule(field.name) if contract.has_rules else None
        if in_file:  # where training showed no decimal mark or date order, a text file may confirm the usual one
            rule = rule.replace(decimal=in_file.decimal, day_first=in_file.day_first)
        settled = bool(rule.listed) == is_list(field.type)
        if textual:
            settled &= (rule.type, rule.use) == ("text", "id") and (trained_on or in_file is not None)
        else:
            settled &= convert(pa.nulls(0, field.type), rule).type == field.type and rule.absent != "zero"
        if not settled:
            rules[field.name] = rule
    names = source.schema.names
    present = {*map(folded, [*names, *source.skipped])}
    lacking = [name for name in contract.columns if folded(name) not in present]
    absent = {name: rule for name in lacking if may_be_absent(name, contract, names) and (rule := contract.rule(name))}
    return (
        ContractSource(source, rules, absent, to_compose=to_compose - {*rules})
        if rules or absent or to_compose
        else source
    )


def with_names(source: Source, names: Iterable[str]) -> Source:
    """The source with these of its columns spelt so, in whatever case it has them."""
    respelt = {found: name for name in names if (found := source.find(name)) and found != name}
    return ContractSource(source, {}, {}, respelt) if respelt else source


def converted_batch(batch: pa.RecordBatch, contract: Contract) -> pa.RecordBatch:
    """For a batch of plain columns."""
    columns = {name: converted(batch[name], name, contract.rule(name)) for name in batch.schema.names}
    present = {*map(folded, columns)}
    for name in contract.columns:
        if folded(name) not in present and may_be_absent(name, contract, batch.schema.names):
            columns[name] = converted(pa.nulls(len(batch), pa.int64()), name, contract.rule(name))
    return pa.RecordBatch.from_pydict(columns) if columns else batch


class ContractSource(Source):
    def __init__(
        self,
        source: Source,
        rules: Mapping[str, ColumnRule],
        absent: Mapping[str, ColumnRule],
        respelt: Mapping[str, str] | None = None,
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
        given = dict(zip(source.schema.names, source.schema.types, strict=True)) | dict.fromkeys(absent, pa.int64())
        self.schema = pa.schema(
            (name, convert(pa.nulls(0, kind), self._rules[name]).type if name in self._rules else kind)
            for name, kind in given.items()
        )
        self._own = {(respelt or {}).get(name, name): name for name in given}  # the source's spelling of each
        self.schema = pa.schema(zip(self._own, self.schema.types, strict=True))
        self._spelt = {own: name for name, own in self._own.items()}
        self.reading = self.reading.replace(
            columns={self._spelt.get(name, name): rule for name, rule in self.reading.columns.items()}
        )

    def read(self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
        return self.read_fast(row_group, columns, chunk_rows, (), threads=False)

    def read_fast(
        self, row_group: RowGroup, columns: Sequence[str], chunk_rows: int, dictionaries: Collection[str], threads: bool
    ) -> Iterator[pa.RecordBatch]:
        names, own = self._split(columns)
        start = 0
        coded = {*self._split([*dictionaries])[1]}.intersection(own)
        for batch in self._source.read_fast(row_group, own, chunk_rows, coded, threads):
            given = dict(zip(own, batch.columns, strict=True)) | dict.fromkeys(
                self._absent, pa.nulls(len(batch), "int64")
            )
            given |= {name: composed(given[name]) for name in own if name in self._to_compose}
            try:
                arrays = [converted(given[name], name, self._rules.get(name)) for name in names]
            except BadValueError as error:
                row = "" if error.row is None else f", row {self.row_in_file(row_group, start + error.row) + 1:,}"
                place = f"{self.files[row_group.file].name}, column {error.column!r}{row}"
                raise UserError(f"{place}: {error.problem}") from None
            start += len(batch)
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns)) if arrays else rows_only(len(batch))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self._source.row_bytes(self._split(columns)[1])

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def row_in_file(self, row_group: RowGroup, row: int) -> int:
        return self._source.row_in_file(row_group, row)

    def as_given(self) -> Source:
        return self._source.as_given()

    def find(self, column: str) -> str | None:
        return (
            column if column in self._own else self._spelt.get(self._source.find(column) or "") or super().find(column)
        )

    def require(self, column: str) -> str:
        return self.find(column) or self._source.require(column)

    def _split(self, columns: Sequence[str]) -> tuple[list[str], list[str]]:
        """The columns as the source spells them, and those of them that it has."""
        names = [self._own[self.require(column)] for column in columns]
        return names, [name for name in dict.fromkeys(names) if name not in self._absent]
