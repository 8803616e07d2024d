"""Splits delimited text into cells with Arrow's parser, after checking the quoting that Arrow would let pass."""

import logging
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jagline.batches.sources.files import brief
from jagline.batches.sources.limits import MAX_LINE_BYTES
from jagline.batches.sources.text.dialect import COMMENT_MARKS, SPACES, Dialect
from jagline.configs.common.errors import UserError

log = logging.getLogger("jagline")

# Stands in for a separator that Arrow cannot take: one of several bytes.
_STAND_IN = "\x1f"
_FOOTER = re.compile(r"\(\d+ rows?( affected)?\)|```")
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?")
_INSIDE_QUOTES = {"double": rb'[^"]*+(?:""[^"]*+)*+', "backslash": rb'[^"\\]*+(?:\\[\s\S][^"\\]*+)*+'}


class QuotingError(UserError):
    """The quotes do not pair up under one style of quoting. Another style may fit."""


def split_cells(
    blocks: Iterable[bytes], name: str, line: int, dialect: Dialect, quoting: str
) -> Iterator[list[pa.DictionaryArray]]:
    """Each block's columns of trimmed strings, without blank rows and repeated headers. `line` numbers the first."""
    separator = " " if dialect.separator == SPACES else dialect.separator
    mark = separator if len(separator.encode()) == 1 else _STAND_IN
    if mark != separator:
        blocks = (block.replace(separator.encode(), mark.encode()) for block in blocks)
    quotes = None if quoting == "none" else _Quotes(mark, quoting)
    pending = b""
    for block in blocks:
        data, pending = pending + block, b""
        if quotes and b'"' in data:
            end = quotes.rows.match(data).end()  # type: ignore[union-attr]
            data, pending = data[:end], data[end:]
            if pending and (len(pending) > MAX_LINE_BYTES or not quotes.open_row.fullmatch(pending)):
                raise _quoting_error(name, line + data.count(b"\n"))
            data = quotes.standardised(data)
        if dialect.separator == SPACES:
            data = _single_spaces(data)
        if data:
            columns = [_trimmed(column, mark, separator) for column in _parse(data, name, line, mark, dialect, quotes)]
            columns = _without(columns, [""] * len(columns))
            yield _without(columns, dialect.header) if dialect.header else columns
        line += data.count(b"\n")
    if pending:
        raise _quoting_error(name, line)


def without_total(blocks: Iterable[list[pa.DictionaryArray]], name: str) -> Iterator[list[pa.DictionaryArray]]:
    """The blocks that have rows, less the line of sums that a spreadsheet may end in."""
    last = None
    for columns in blocks:
        if len(columns[0]):
            if last:
                yield last
            last = columns
    if last is None:
        return
    cells, first = [column[-1].as_py() for column in last], last[0].dictionary_decode()
    numbers_above = pc.all(pc.match_substring_regex(first[:-1], r"^[-+]?\d")).as_py()
    if _TOTAL.fullmatch(cells[0]) and pc.equal(first, cells[0]).true_count == 1 and (numbers_above or "" in cells):
        log.warning("Passing over the last row of %s, which starts with %r.", name, cells[0])
        last = _without(last, cells)
    if len(last[0]):
        yield last


class _Quotes:
    def __init__(self, mark: str, quoting: str) -> None:
        self._backslash = quoting == "backslash"
        sep, inside = re.escape(mark.encode()), _INSIDE_QUOTES[quoting]
        pad = b"" if mark == " " else b" *+"
        cell = rb'%b(?:"%b"%b|(?!")[^%b\n]*+)' % (pad, inside, pad, sep)
        self.rows = re.compile(rb"(?:%b(?:%b%b)*+\n)*+" % (cell, sep, cell))
        self.open_row = re.compile(rb'(?:%b%b)*+%b"%b' % (cell, sep, pad, inside))
        self._quoted = re.compile(rb'(?<![^%b\n])%b"(%b)"' % (sep, pad, inside))
        self._padded = mark != " "

    def standardised(self, data: bytes) -> bytes:
        """`data` with doubled quotes, and no spaces before an opening one."""
        if self._backslash:
            return self._quoted.sub(lambda match: b'"%b"' % re.sub(rb'\\(["\\])', _unescaped, match[1]), data)
        return self._quoted.sub(rb'"\1"', data) if self._padded and b' "' in data else data


def _unescaped(match: re.Match[bytes]) -> bytes:
    return b'""' if match[1] == b'"' else match[1]


def _single_spaces(data: bytes) -> bytes:
    if not (b"  " in data or b" \n" in data or b"\n " in data or data.startswith(b" ")):
        return data
    return re.sub(rb'(?m)((?<![^ \n])"[^"]*+(?:""[^"]*+)*+")|^ ++| ++$|( ) ++', rb"\1\2", data)


def _quoting_error(name: str, line: int) -> QuotingError:
    return QuotingError(
        f"The row at line {line} of {name} has a quote that is not closed at the end of its cell. "
        "Correct it or, if quotes are ordinary characters in this file, set data.text.quoting=none."
    )


def _parse(data: bytes, name: str, line: int, mark: str, dialect: Dialect, quotes: _Quotes | None) -> list[pa.Array]:
    faulty = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        text = row.text.strip()
        repeated_header = [cell.strip(' "') for cell in row.text.split(mark)] == dialect.header
        if (
            text.startswith(COMMENT_MARKS)
            or _FOOTER.fullmatch(text)
            or not text.strip(f'{mark} \t"')
            or repeated_header
        ):
            return "skip"
        faulty.append(row)
        return "error"

    names = [str(index) for index in range(len(dialect.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=mark, quote_char='"' if quotes else False, newlines_in_values=True, invalid_row_handler=judge
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string())), check_utf8=False
            ),
        )
    except pa.ArrowException as error:
        if not faulty:
            raise UserError(f"{name} cannot be read as text from line {line} on: {brief(error)}.") from None
        row = faulty[0]
        line += (b"\n" + data).count(b"\n", 0, max(0, (b"\n" + data).find(b"\n%b\n" % row.text.encode())))
        raise UserError(
            f"Line {line} of {name} has {row.actual_columns} cells where the others have {row.expected_columns}: "
            f"{row.text[:60]!r}. Correct or remove it; a cell that holds {dialect.separator!r} needs quotes. "
            "If that is not the separator, set data.text.separator."
        ) from None
    return [column.combine_chunks() for column in table.columns]


def _trimmed(column: pa.DictionaryArray, mark: str, separator: str) -> pa.DictionaryArray:
    values = column.dictionary if mark == separator else pc.replace_substring(column.dictionary, mark, separator)
    return pa.DictionaryArray.from_arrays(column.indices, pc.utf8_trim_whitespace(values), safe=False)


def _without(columns: list[pa.DictionaryArray], cells: list[str]) -> list[pa.DictionaryArray]:
    """The columns without the rows that equal `cells`."""
    equal = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, cells, strict=False):
        equal &= pc.equal(column.dictionary, cell).to_numpy(zero_copy_only=False)[column.indices.to_numpy()]
        if not equal.any():
            return columns
    keep = pa.array(~equal)
    return [column.filter(keep).dictionary_decode().dictionary_encode() for column in columns]
