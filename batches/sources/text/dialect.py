"""Reads off a file's first lines its separator, where its table starts, and whether a header names the columns."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jagline.batches.sources.cells import HEX_ID, NULLS, TYPED_NULLS
from jagline.batches.sources.limits import MAX_COLUMNS, check_columns
from jagline.configs.common.errors import UserError
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

COMMENT_MARKS = ("#", "//")
SPACES = "  "  # as a separator: any number of spaces, as in aligned columns

_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|")  # the likelier to be meant, the earlier
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 100_000
_MISSING = {"", *NULLS, *TYPED_NULLS}
# Numbers, dates and lists of numbers in any spelling, and booleans: what a column name hardly ever looks like.
_VALUE = re.compile(r"(?i)[-+\[($€£]*+[.,]?\d(?:[\d\s.,:;|/'%$€£\])+\uff0e-]|e[-+]?\d|t\d)*+z?|true|false|\[\]")
_INNOCENT_COMMAS = re.compile(r"[-+]?[\d.]+,\d+|(?:[^,]|, )*+")


@dataclass(frozen=True)
class Dialect:
    separator: str
    start: int  # where the rows begin, in characters
    names: list[str]  # one per cell of a row; empty where the header gives none
    header: list[str] | None  # as written


@dataclass(frozen=True)
class _Row:
    start: int
    end: int
    cells: list[str]
    spaced: bool = False

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def sniff(text: str, name: str, config: TextConfig, expected: Sequence[str] = ()) -> Dialect | None:
    """The dialect of a file that starts with `text`, or None if that is blank. `expected` names an earlier file's."""
    start, separator = 0, config.separator
    for _ in range(min(config.skip_lines or 0, len(text))):
        start = text.find("\n", start) + 1 or len(text)
    if hint := re.compile(r'(?i)"?sep=([^\w"\n])"?[,;\t]*\n').match(text, start):  # Excel's own hint
        start, separator = hint.end(), separator or hint[1]
    quoted = config.quoting != "none"
    if separator == " ":
        separator = _even_spacing(text, start, quoted) or SPACES
    separator = separator or _separator(text, start, name, quoted)
    rows = _rows(text, start, separator, quoted)
    if not rows:
        return None
    width = _usual_width(rows)[0]
    check_columns(width, name)
    table = _Table(rows, width, config, expected)
    first = 0 if config.skip_lines is not None else table.first_row()
    header = table.is_header(first) if config.header is None else config.header
    stray = rows[first - 1]
    if first and not (header or table.fits(stray) or len(stray.cells) == 1 or stray.cells[0].startswith(COMMENT_MARKS)):
        first -= 1  # without a header below it, this is no title but a faulty row or header: refuse it
    row = rows[first]
    if first:
        log.info("Passing over %d line(s) above the table in %s.", text.count("\n", 0, row.start), name)
    names = table.names(row) if header else [""] * width
    if names is None or not (header or table.fits(row)):
        line = text.count("\n", 0, row.start) + 1
        raise UserError(
            f"Line {line} of {name} has {len(row.cells)} cells, but the rows below it have {width}. "
            "Correct it, or set data.text.separator or data.text.skip_lines."
        )
    if not header:
        return Dialect(separator, row.start, names, None)
    if units := table.units_below(first):
        log.warning("Passing over the line below the header of %s, which holds no numbers: %r.", name, units.cells[:8])
    return Dialect(separator, (units or row).end, names, row.cells)


def _rows(text: str, start: int, separator: str, quoted: bool) -> list[_Row]:
    """The first rows that are not blank. Faulty quotes are tolerated here and reported by the real parser."""
    mark, pad = " +" if separator == SPACES else re.escape(separator), "" if separator == " " else " *"
    inside = r'"((?:[^"]|"")*+)"|"((?:[^"\\]|\\.)*+)"' if quoted else r"(?!)()()"
    cell = re.compile(rf"(?>{pad})(?:(?:{inside})|((?:(?!{mark})[^\n])*+))(?:(?>{pad})(\n)|{pad}{mark})")
    rows: list[_Row] = []
    count = 0
    while start < len(text) and len(rows) < _SAMPLE_ROWS and (count < _SAMPLE_CELLS or len(rows) < 5):
        end = text.index("\n", start) + 1
        line = text[start:end]
        if not quoted or '"' not in line:
            cells = line.split(None if separator == SPACES else separator)
        else:
            cells, end = [], start
            while len(cells) <= MAX_COLUMNS and (match := cell.match(text, end)):
                cells.append(match[1].replace('""', '"') if match[1] else match[2] or match[3] or "")
                end = match.end()
                if match[4]:
                    break
        if len(cells) > MAX_COLUMNS:
            return [*rows, *[_Row(start, end, cells)] * (len(rows) + 1)]  # outweighs the rest, and is refused
        if any(cells := [item.strip() for item in cells]):
            rows.append(_Row(start, end, cells, " " in line))
        start, count = end, count + len(cells) + len(line) // 16
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. In a tie the lower rows count for more."""
    rows = [row for row in rows if not row.cells[0].startswith(COMMENT_MARKS)] or rows
    widths = Counter(len(row.cells) for row in reversed(rows))
    if len(widths) > 1 and len(rows[-1].cells) > 1:
        widths.pop(1, None)  # titles may outnumber the rows of a small table
    if len(rows) == 2 and len(rows[0].cells) > len(rows[1].cells):
        return len(rows[0].cells), 1
    return widths.most_common(1)[0] if widths else (1, 0)


def _separator(text: str, start: int, name: str, quoted: bool) -> str:
    samples = {mark: _rows(text, start, mark, quoted) for mark in _SEPARATORS if mark in text}
    shares = {}
    for mark, rows in samples.items():
        width, count = _usual_width(rows)
        rows = [row for row in rows if not row.cells[0].startswith(COMMENT_MARKS)] or rows
        if 1 < width <= MAX_COLUMNS or (width > MAX_COLUMNS and count == len(rows)):
            below_titles = rows[next(index for index, row in enumerate(rows) if len(row.cells) > 1) :]
            if 2 * sum(len(row.cells) > 1 for row in below_titles) > len(below_titles):
                shares[mark] = count / len(rows)
    if not shares and (wide := [mark for mark, rows in samples.items() if _usual_width(rows)[0] > MAX_COLUMNS]):
        return wide[0]
    if max(shares.values(), default=0) < 0.5 and (spacing := _even_spacing(text, start, quoted)):
        return spacing
    if not shares:
        return ","
    best = [mark for mark, share in shares.items() if share == max(shares.values())]
    # A mark that cuts through quoted cells leaves their quotes behind.
    cut = {mark: sum(cell.count('"') for row in samples[mark] for cell in row.cells) for mark in best}
    best = [mark for mark in best if cut[mark] == min(cut.values())]
    if best[0] in (";", "::") and "," in best:
        cells = (cell for row in samples[best[0]] for cell in row.cells)
        if best[0] == "::" or not all(map(_INNOCENT_COMMAS.fullmatch, cells)):
            raise UserError(
                f"Both {best[0]!r} and ',' split every line of {name} evenly. Say which with data.text.separator."
            )
    return best[0]


def _even_spacing(text: str, start: int, quoted: bool) -> str | None:
    """Runs of spaces or single ones, whichever splits every row alike. Prose has spaces too, so every row must."""
    for mark in (SPACES, " "):
        rows = [row for row in _rows(text, start, mark, quoted) if not row.cells[0].startswith(COMMENT_MARKS)]
        width, count = _usual_width(rows)
        if width > 1 and count == len(rows) > 1:
            return mark
    return None


class _Table:
    """The sampled rows, and which of their columns hold numbers, dates or the like."""

    def __init__(self, rows: list[_Row], width: int, config: TextConfig, expected: Sequence[str]) -> None:
        self._rows, self._width, self._named = rows, width, bool(config.columns)
        self._expected = {name.casefold() for name in config.columns or expected}
        body = [row.cells for row in rows[len(rows) // 2 :] if len(row.cells) == width]
        body = [cells for cells in body if any(map(_VALUE.fullmatch, cells))]
        self._typed = []
        for index, column in enumerate(zip(*body, strict=True)):
            present = [cell for cell in column if cell not in _MISSING]
            if present and sum(bool(_VALUE.fullmatch(cell)) for cell in present) >= 0.8 * len(present):
                self._typed.append(index)
        self._nulls = _MISSING | set(config.nulls or ())

    def fits(self, row: _Row) -> bool:
        return len(row.cells) == self._width

    def first_row(self) -> int:
        """The header or, without one, the first row: what comes after titles and comments."""
        rows = self._rows
        for index, row in enumerate(rows[:-1]):
            if self._is_expected(row):
                return index
            following = rows[index + 1]
            named_below = self._has_names(following) and following.cells != row.cells
            if row.cells[0].startswith(COMMENT_MARKS):
                commented_header = self._has_names(row) and not following.cells[0].startswith(COMMENT_MARKS)
                if self.fits(row) and not named_below and (commented_header or self._has_values(row)):
                    return index
            elif not self.fits(row):
                if self._has_names(row) and len(row.cells) > 1 and not named_below:
                    return index
            elif 2 * row.filled > self._width:
                # A title with a comma in it is as wide as a narrow table.
                set_apart = following.start > row.end or (row.spaced and not following.spaced)
                if not (named_below and set_apart and self._width <= 3 and not self._has_values(following)):
                    return index
            else:
                # A spreadsheet pads a title with empty cells. A sparse row is one if it cannot be data.
                full = next((later for later in range(index, len(rows)) if 2 * rows[later].filled > self._width), None)
                word_on_number = (
                    0 in self._typed and row.cells[0] not in self._nulls and not _VALUE.fullmatch(row.cells[0])
                )
                if full is None or not (word_on_number or self.is_header(full)):
                    return index
        return len(rows) - 1

    def is_header(self, index: int) -> bool:
        row = self._rows[index]
        counted = [cell for cell in row.cells if cell]
        if self._is_expected(row) or self._has_names(row):
            return True
        if len(counted) > 3 and counted == [str(number) for number in range(len(counted))]:  # pandas' default names
            return not self._named
        if self._has_values(row) or self._named or self._expected or not self.fits(row) or 2 * row.filled < self._width:
            return False
        # Nothing but text: names are distinct, and do not come again as values.
        below = [other.cells for other in self._rows[index + 1 :] if self.fits(other) and other.cells != row.cells]
        recurs = any(cell and cell == cells[column] for cells in below for column, cell in enumerate(row.cells))
        return not recurs and not all(map(HEX_ID.fullmatch, counted))

    def names(self, row: _Row) -> list[str] | None:
        """The header's cells, lined up with those of the rows. None if they cannot be."""
        cells = [re.sub(r"^(#|//)\s+", "", row.cells[0]), *row.cells[1:]]
        if len(cells) >= self._width:
            return None if any(cells[self._width :]) else cells[: self._width]
        body = [other.cells for other in self._rows if self.fits(other)]
        if not any(any(other[len(cells) :]) for other in body):  # rows end in a separator
            return cells + [""] * (self._width - len(cells))
        numbered = all(other[0] == str(number) for number, other in enumerate(body, 1))  # R's row names
        return ["", *cells] if numbered and len(cells) == self._width - 1 else None

    def units_below(self, index: int) -> _Row | None:
        """A second header line, such as one of units or types: words, and no values, where the numbers are."""
        if index + 3 >= len(self._rows) or not self.fits(row := self._rows[index + 1]) or self._has_values(row):
            return None
        words = [row.cells[column] for column in self._typed if row.cells[column] not in self._nulls]
        return row if words and row.cells != self._rows[index].cells and not any(map(HEX_ID.fullmatch, words)) else None

    def _is_expected(self, row: _Row) -> bool:
        return 2 * len(self._expected & {cell.casefold() for cell in row.cells}) > len(self._expected)

    def _has_values(self, row: _Row) -> bool:
        return self.fits(row) and any(_VALUE.fullmatch(row.cells[index]) for index in self._typed)

    def _has_names(self, row: _Row) -> bool:
        """Whether words stand above columns of numbers."""
        cells = self.names(row) if 2 * row.filled >= min(self._width, 8) else None
        if cells is None:
            return False
        above = [cells[index] for index in self._typed if cells[index] not in self._nulls]
        words = [cell for cell in above if not _VALUE.fullmatch(cell) and not HEX_ID.fullmatch(cell)]
        # Numbers serve as names only when they count up, as years and indices do. Otherwise a word is a stray value.
        numbers = [(len(cell), cell) for cell in above if _VALUE.fullmatch(cell)]
        return bool(words) and (2 * len(words) > len(above) or (all(cells[1:]) and numbers == sorted(set(numbers))))
