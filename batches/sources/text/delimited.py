"""Delimited text to cells: by Arrow's parser where lines are plain, and by Python's stricter one elsewhere."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jagline.batches.sources.limits import MAX_LINE_BYTES
from jagline.configs.common.errors import UserError

COMMENT_MARKS = ("#", "//")
# Unlike `# a note`, a cell such as `#ff0000` or `//cdn.example.com` is a value.
_NOTE = re.compile(r"(#+|//+)(\s|$)")
SPACES = "  "  # as a separator: any number of spaces, as in aligned columns
_STAND_IN = "\x1f"  # for a separator of several bytes, which neither parser takes
_FOOTER = re.compile(r"\(\d+ rows?( affected)?\)|```")
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))

Columns = list[pa.DictionaryArray]


class QuotingError(UserError):
    """The quotes do not pair up under one style of quoting. Another style may fit."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    skip: int  # the lines above the first row
    names: list[str]  # one per cell of a row; empty where nothing gives one
    header: list[str] | None = None  # as written
    units: list[str] | None = None


def tokenise(text: str, separator: str, quoting: str, strict: bool = True) -> Any:
    """A `csv.reader` of the rows."""
    if separator == SPACES:
        text = re.sub(r"(?m)^ +| +$", "", text)
    elif separator != " " and '" ' in text:
        text = re.sub(rf'(?<!")" +(?=\n|{re.escape(separator)})', '"', text)
    if quoting == "backslash":  # only a quote or a backslash is escaped: \N is a null
        text = re.sub(r'\\(["\\])?', lambda match: match[0] if match[1] else "\\\\", text)
    return csv.reader(
        io.StringIO(text.replace(separator, _STAND_IN) if _is_long(separator) else text),
        delimiter=_STAND_IN if _is_long(separator) else separator[0],
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
        skipinitialspace=separator == SPACES or (separator != " " and ' "' in text),
        strict=strict,
    )


def split_cells(blocks: Iterable[str], name: str, dialect: Dialect, quoting: str, every_row: bool) -> Iterator[Columns]:
    """Each block's columns, less repeated headers and, unless `every_row`, the rows whose cells are all empty."""
    line = dialect.skip + 1
    pending = ""
    for block in blocks:
        text = pending + block
        pending = ""
        columns = None if quoting != "none" and '"' in text else _plain_columns(text, dialect)
        if columns is None:
            columns, pending = _columns(text, name, line, dialect, quoting)
        line += text.count("\n") - pending.count("\n")
        header = None if every_row and len(columns) == 1 else dialect.header  # a lone word may be a value too
        for cells in filter(None, [header, [""] * len(columns) * (not every_row)]):
            columns = _without(columns, cells)
        if len(columns[0]):
            yield columns
    if pending:
        raise _quoting_error(name, line)


def _plain_columns(text: str, dialect: Dialect) -> Columns | None:
    names = [str(index) for index in range(len(dialect.names))]
    if len(dialect.separator.encode()) > 1 or len(names) == 1:
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data := text.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))),
        )
    except pa.ArrowException:
        return None
    return [column.combine_chunks() for column in table.columns]


def _columns(text: str, name: str, line: int, dialect: Dialect, quoting: str) -> tuple[Columns, str]:
    """Also gives the lines of a last row whose quote is still open."""
    reader = tokenise(text, dialect.separator, quoting)
    width = len(dialect.names)
    rows = []
    done = 0
    pending = ""
    lines = text.split("\n") if width == 1 else []
    try:
        for row in reader:
            if len(row) == width and (width > 1 or lines[done].strip()):
                rows.append(row)
            elif (
                (whole := dialect.separator.join(row).strip(" "))
                and row != dialect.header
                and not _is_remark(whole, dialect)
            ):
                # An editor trims the tabs that end a line, and a spreadsheet pads an empty row as it likes.
                if (len(row) < width and dialect.separator == "\t") or not "".join(row).strip():
                    rows += [[*row[:width], *[""] * (width - len(row))]] * (len(row) > 1 or bool(whole.strip()))
                else:
                    raise UserError(
                        f"Line {line + done} of {name} has {len(row)} cells where the others have {width}: "
                        f"{whole[:60]!r}. Correct or remove it; a cell that holds {dialect.separator!r} needs quotes. "
                        "If that is not the separator, set data.text.separator."
                    )
            done = reader.line_num
    except csv.Error as error:
        if "end of data" not in str(error):
            raise _quoting_error(name, line + done) from None
        pending = text.split("\n", done)[-1]
    arrays = [pa.array(cells, pa.string()) for cells in (zip(*rows, strict=True) if rows else [()] * width)]
    if _is_long(dialect.separator):
        arrays = [pc.replace_substring(array, _STAND_IN, dialect.separator) for array in arrays]
    return [array.dictionary_encode() for array in arrays], pending


def _is_long(separator: str) -> bool:
    return len(separator) > 1 and separator != SPACES


def is_comment(cells: Sequence[str]) -> bool:
    """Whether a line reads as a comment rather than as a record that starts with `#`."""
    return cells[0].startswith(COMMENT_MARKS) and bool(
        _NOTE.match(cells[0]) or (len(cells) == 1 and " " in cells[0].strip())
    )


def _is_remark(line: str, dialect: Dialect) -> bool:
    """For a line that has another number of cells than the rows."""
    if dialect.separator == "\t":  # its rows may be short
        return ("\t" not in line and is_comment([line])) or bool(_FOOTER.fullmatch(line))
    lone_word = line.startswith(COMMENT_MARKS) and dialect.separator not in line
    return lone_word or is_comment([line]) or bool(_FOOTER.fullmatch(line))


def _quoting_error(name: str, line: int) -> QuotingError:
    return QuotingError(
        f"The row at line {line} of {name} has a quote that is not closed at the end of its cell. "
        "Correct it or, if quotes are ordinary characters in this file, set data.text.quoting=none."
    )


def _without(columns: Columns, cells: list[str]) -> Columns:
    """The columns without the rows that equal `cells`."""
    equal = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, cells, strict=False):
        same = pc.equal(pc.utf8_trim_whitespace(column.dictionary), cell).to_numpy(zero_copy_only=False)
        if not (equal := equal & same[column.indices.to_numpy()]).any():
            return columns
    return [column.filter(~equal).dictionary_decode().dictionary_encode() for column in columns]
