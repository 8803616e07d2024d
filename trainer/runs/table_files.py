"""Writes rows to a file, in the format that its name ends in. It imports no torch."""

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
# Endings of formats that we cannot write. They are refused, so that such a file does not silently hold Parquet.
_UNSUPPORTED = r"\.(txt|xlsx?|ods|zip|tar|avro|npy|npz|pkl|pickle|h5|html?|xml|ya?ml|db|sqlite|libsvm|tfrecords?)"


def format_of(out: Location) -> tuple[str, str | None]:
    """Returns the ending that names the format, and the compression codec if there is one.

    A name with no known ending means Parquet.
    """
    name = Path(out.name.lower())
    codec = _CODECS.get(name.suffix)
    ending = (name.with_suffix("") if codec else name).suffix
    if re.fullmatch(_UNSUPPORTED, ending) or (codec and ending not in _TEXT):
        raise UserError(
            f"Cannot write the format that {out.name} names. End it in .parquet, .orc or .arrow; or in .csv, .tsv, "
            ".jsonl or .json, which .gz, .bz2, .xz, .zst or .lz4 may follow."
        )
    return ending, codec


def check_table(out: Location, inputs: Iterable[Input], column: str, what: str) -> None:
    """Checks that the command may write rows to `out`, as `check_file` does.

    An existing file counts as an earlier output if it is signed, and has a column whose name matches the pattern
    `column`.
    """

    def is_ours(path: Location) -> bool:
        return is_signed(path) and any(re.fullmatch(column, name) for name in _column_names(path))

    check_file(out, inputs, is_ours, what)
    format_of(out)


def write_table(out: Location, tables: Iterable[pa.Table]) -> None:
    """Writes one or more tables of the same schema to `out`, which appears whole or not at all.

    In CSV, a list is written as JSON.
    """
    ending, _ = format_of(out)
    rest = iter(tables)
    first = next(rest)
    tables = chain([first], rest)
    try:
        with opened(out) as sink:
            if ending in _DELIMITERS:
                options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[ending])
                with pyarrow.csv.CSVWriter(sink, _for_csv(first[:0]).schema, write_options=options) as writer:
                    for table in tables:
                        writer.write_table(_for_csv(table))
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
    """Yields a binary stream that compresses as the name says, and replaces `out` if the block raises nothing."""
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
    """Writes the rows as JSON Lines, or without `lines` as one JSON array."""
    separator = "\n" if lines else ",\n"
    prefix = ""
    sink.write(b"" if lines else b"[")
    for table in filter(len, tables):
        sink.write((prefix + separator.join(map(_to_json, table.to_pylist()))).encode())
        prefix = separator
    sink.write(prefix.encode() if lines else b"]\n")


def _for_csv(table: pa.Table) -> pa.Table:
    """Returns the table with nested values as JSON, and with text escaped so that no spreadsheet runs it."""
    columns = []
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_nested(column.type):
            column = pa.array([None if value is None else _to_json(value) for value in column.to_pylist()], pa.string())
        elif is_text(column.type) or pa.types.is_string_view(column.type):
            column = escaped(column.cast(pa.large_string()).combine_chunks())
        columns.append(column)
    return pa.table(columns, escaped(pa.array(table.column_names, pa.string())).to_pylist())


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_text)
    except pa.ArrowInvalid:
        raise
    except ValueError:
        return _to_json(_without_non_finite(value))


def _without_non_finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | timedelta):
        return str(value)
    raise pa.ArrowInvalid(f"JSON cannot hold {type(value).__name__}")


def _column_names(path: Location) -> list[str]:
    """Returns the column names of a file that we may have written, or none if it cannot be read."""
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
    is_json = line.startswith(("{", "["))
    # In a text file they are the first row's JSON keys, or the header's cells, which we always quote.
    return re.findall(r'"([^"]*)":' if is_json else r'"([^"]*)"', line)
