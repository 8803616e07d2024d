"""Splits delimited text into cells. Arrow's parser reads plain lines, and Python's stricter one reads the rest."""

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
SPACES = "  "  # As a separator, this stands for any number of spaces, as in aligned columns.
_STAND_IN = "\x1f"  # Neither parser takes a separator of several characters, so this replaces it.
# Database clients end their output with a count of rows, and Markdown ends a block with a fence.
_FOOTER = re.compile(r"\(\d+ rows?( affected)?\)|```")
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))

Columns = list[pa.DictionaryArray]


class QuotingError(UserError):
    """The quotes do not pair up under one style of quoting. Another style may fit."""


@dataclass(frozen=True)
class Dialect:
    """The layout of one delimited file."""

    separator: str
    skip: int  # the number of lines above the first row
    names: list[str]  # a name for each cell of a row, which is empty if nothing names that column
    header: list[str] | None = None  # the header's cells as they are written, if there is a header
    # the cells of a line of units below the header, if there is one
    units: list[str] | None = None


def tokenise(text: str, separator: str, quoting: str, strict: bool = True) -> Any:
    """Returns a `csv.reader` over the rows of `text`."""
    if separator == SPACES:
        text = re.sub(r"(?m)^ +| +$", "", text)
    elif separator != " " and '" ' in text:
        text = re.sub(rf'(?<!")" +(?=\n|{re.escape(separator)})', '"', text)
    # Only a quote or a backslash is escaped. Any other backslash must stay, as in the null \N.
    if quoting == "backslash":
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
    """Yields each block's columns, without repeated headers. Rows of empty cells are dropped unless `every_row`."""
    line = dialect.skip + 1
    pending = ""
    for block in blocks:
        text = pending + block
        pending = ""
        columns = None if quoting != "none" and '"' in text else _plain_columns(text, dialect)
        if columns is None:
            columns, pending = _columns(text, name, line, dialect, quoting)
        line += text.count("\n") - pending.count("\n")
        # In a table of one column, a row that equals the header may be a real value.
        if dialect.header and not (every_row and len(columns) == 1):
            columns = _without(columns, dialect.header)
        if not every_row:
            columns = _without(columns, [""] * len(columns))
        if len(columns[0]):
            yield columns
    if pending:
        raise _quoting_error(name, line)


def _plain_columns(text: str, dialect: Dialect) -> Columns | None:
    """Parses text without quotes by Arrow's fast parser. Returns None if that cannot read it."""
    names = [str(index) for index in range(len(dialect.names))]
    if len(dialect.separator.encode()) > 1 or len(names) == 1:
        return None
    data = text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))),
        )
    except pa.ArrowException:
        return None
    return [column.combine_chunks() for column in table.columns]


def _columns(text: str, name: str, line: int, dialect: Dialect, quoting: str) -> tuple[Columns, str]:
    """Parses text by Python's parser. Returns its columns, and the lines of a last row whose quote is still open."""
    reader = tokenise(text, dialect.separator, quoting)
    width = len(dialect.names)
    rows = []
    lines_read = 0
    pending = ""
    lines = text.split("\n") if width == 1 else []
    try:
        for row in reader:
            if len(row) == width and (width > 1 or lines[lines_read].strip()):
                rows.append(row)
            elif (
                (joined := dialect.separator.join(row).strip(" "))
                and row != dialect.header
                and not _is_remark(joined, dialect)
            ):
                # An editor trims the tabs that end a line, and a spreadsheet pads an empty row as it likes.
                if (len(row) < width and dialect.separator == "\t") or not "".join(row).strip():
                    if len(row) > 1 or joined.strip():
                        padding = [""] * (width - len(row))
                        rows.append([*row[:width], *padding])
                else:
                    raise UserError(
                        f"Line {line + lines_read} of {name} has {len(row)} cells where the others have {width}: "
                        f"{joined[:60]!r}. Correct or remove it; a cell that holds {dialect.separator!r} needs quotes. "
                        "If that is not the separator, set data.text.separator."
                    )
            lines_read = reader.line_num
    except csv.Error as error:
        if "end of data" not in str(error):
            raise _quoting_error(name, line + lines_read) from None
        pending = text.split("\n", lines_read)[-1]
    arrays = [pa.array(cells, pa.string()) for cells in (zip(*rows, strict=True) if rows else [()] * width)]
    if _is_long(dialect.separator):
        arrays = [pc.replace_substring(array, _STAND_IN, dialect.separator) for array in arrays]
    return [array.dictionary_encode() for array in arrays], pending


def _is_long(separator: str) -> bool:
    return len(separator) > 1 and separator != SPACES


def is_comment(cells: Sequence[str]) -> bool:
    """Returns whether a line is a comment, as opposed to a record that happens to start with `#`."""
    return cells[0].startswith(COMMENT_MARKS) and bool(
        _NOTE.match(cells[0]) or (len(cells) == 1 and " " in cells[0].strip())
    )


def _is_remark(line: str, dialect: Dialect) -> bool:
    """Returns whether a line with the wrong number of cells is a comment or a footer, which can be passed over."""
    if dialect.separator == "\t":  # Rows of tab-separated files may be short.
        return ("\t" not in line and is_comment([line])) or bool(_FOOTER.fullmatch(line))
    lone_word = line.startswith(COMMENT_MARKS) and dialect.separator not in line
    return lone_word or is_comment([line]) or bool(_FOOTER.fullmatch(line))


def _quoting_error(name: str, line: int) -> QuotingError:
    return QuotingError(
        f"The row at line {line} of {name} has a quote that is not closed at the end of its cell. "
        "Correct it or, if quotes are ordinary characters in this file, set data.text.quoting=none."
    )


def _without(columns: Columns, cells: list[str]) -> Columns:
    """Returns the columns without the rows that equal `cells`."""
    equal = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, cells, strict=False):
        same = pc.equal(pc.utf8_trim_whitespace(column.dictionary), cell).to_numpy(zero_copy_only=False)
        equal &= same[column.indices.to_numpy()]
        if not equal.any():
            return columns
    return [column.filter(~equal).dictionary_decode().dictionary_encode() for column in columns]
