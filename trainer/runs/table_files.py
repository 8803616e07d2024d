"""Rows on disk, in the format that the file's name says. Imports no torch."""

import json
import lzma
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import is_text
from jagline.batches.sources.text.formulas import escaped
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.trainer.runs.files import replacing
from jagline.trainer.runs.outputs import Input, check_file, is_signed, sign

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_TEXT = (*_DELIMITERS, ".jsonl", ".ndjson", ".json")
_ARROW = (".arrow", ".feather")
_NOT_WRITTEN = r"\.(txt|xlsx?|ods|zip|tar|avro|npy|npz|pkl|pickle|h5|html?|xml|ya?ml|db|sqlite|libsvm|tfrecords?)"


def format_of(out: Location) -> tuple[str, str | None]:
    """The format's ending, and the compression around it. A name that says no format means Parquet."""
    name = Path(out.name.lower())
    codec = _CODECS.get(name.suffix)
    ending = (name.with_suffix("") if codec else name).suffix
    if re.fullmatch(_NOT_WRITTEN, ending) or (codec and ending not in _TEXT):
        raise UserError(
            f"Cannot write the format that {out.name} names. End it in .parquet, .orc or .arrow; or in .csv, .tsv, "
            ".jsonl or .json, which .gz, .bz2, .xz, .zst or .lz4 may follow."
        )
    return ending, codec


def check_table(out: Location, inputs: Iterable[Input], column: str, what: str) -> None:
    """`check_file` for rows. An earlier output is signed, and has a column whose name matches the pattern `column`."""

    def is_ours(path: Location) -> bool:
        return is_signed(path) and any(re.fullmatch(column, name) for name in _column_names(path))

    check_file(out, inputs, is_ours, what)
    format_of(out)


def write_table(out: Location, tables: Iterable[pa.Table]) -> None:
    """One table or more, of one schema. `out` appears whole or not at all. In CSV, a list is written as JSON."""
    ending, _ = format_of(out)
    rest = iter(tables)
    first = next(rest)
    tables = chain([first], rest)
    try:
        with opened(out) as sink:
            if ending in _DELIMITERS:
                options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[ending])
                with pyarrow.csv.CSVWriter(sink, _flat(first[:0]).schema, write_options=options) as writer:
                    for table in tables:
                        writer.write_table(_flat(table))
            elif ending in _TEXT:
                _write_json(sink, tables, lines=ending != ".json")
            else:
                with _binary_writer(sink, ending, first.schema) as writer:
                    for table in tables:
                        writer.write(table)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise UserError(f"Cannot write {out}: {error}. Write Parquet instead.") from None


@contextmanager
def opened(out: Location) -> Iterator[Any]:
    """A binary stream that compresses as the name says, and takes the place of `out` if the block ends well."""
    _, codec = format_of(out)
    with replacing(out) as path:
        with lzma.open(path, "wb") if codec == "xz" else pa.output_stream(path, codec) as sink:
            yield sink
        sign(path, out)


def _binary_writer(sink: Any, ending: str, schema: pa.Schema) -> Any:
    if ending == ".orc":
        from pyarrow import orc

        return orc.ORCWriter(sink)
    return pa.ipc.new_file(sink, schema) if ending in _ARROW else pq.ParquetWriter(sink, schema)


def _write_json(sink: Any, tables: Iterable[pa.Table], lines: bool) -> None:
    separator = "\n" if lines else ",\n"
    before = ""
    sink.write(b"" if lines else b"[")
    for table in filter(len, tables):
        sink.write((before + separator.join(map(_json, table.to_pylist()))).encode())
        before = separator
    sink.write(before.encode() if lines else b"]\n")


def _flat(table: pa.Table) -> pa.Table:
    """The cells and names of a CSV, none of which a spreadsheet would run."""
    columns = []
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_nested(column.type):
            column = pa.array([None if value is None else _json(value) for value in column.to_pylist()], pa.string())
        elif is_text(column.type) or pa.types.is_string_view(column.type):
            column = escaped(column.cast(pa.large_string()).combine_chunks())
        columns.append(column)
    return pa.table(columns, escaped(pa.array(table.column_names, pa.string())).to_pylist())


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_text)
    except pa.ArrowInvalid:
        raise
    except ValueError:
        return _json(_finite(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | timedelta):
        return str(value)
    raise pa.ArrowInvalid(f"JSON cannot hold {type(value).__name__}")


def _column_names(path: Location) -> list[str]:
    """Of text, the words of the first line."""
    try:
        with path.open("rb") as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith(b"PAR1"):
                return list(pq.read_schema(file).names)
            if start == b"ARROW1":
                return list(pa.ipc.open_file(file).schema.names)
            ending, codec = format_of(path)
            if ending == ".orc":
                from pyarrow import orc

                return list(orc.ORCFile(file).schema.names)
            with lzma.open(file) if codec == "xz" else pa.input_stream(file, codec) as stream:
                line = stream.read(1 << 20).partition(b"\n")[0].decode(errors="replace")
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException):
        return []
    return re.findall(r'"([^"]*)":' if line.startswith(("{", "[")) else r'"([^"]*)"', line)  # our headers are quoted
