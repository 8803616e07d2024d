"""Reads off a file's first lines its separator, where its table starts, and whether a header names the columns."""

import contextlib
import csv
import itertools
import logging
import re
from collections import Counter
from typing import NamedTuple

from jagline.batches.sources.cells import HEX_ID, NULLS, TYPED_NULLS
from jagline.batches.sources.limits import check_columns
from jagline.batches.sources.text.delimited import COMMENT_MARKS, SPACES, Dialect, is_comment, tokenise
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract, folded
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|", SPACES, " ")  # the likelier to be meant, the earlier
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 19
# Numbers, dates and lists of numbers in any spelling, and booleans: what a column name hardly ever looks like.
_VALUE = re.compile(r"(?i)[-+\[($€£]*+[.,]?\d(?:[\d\s.,:;|^/'%$€£\])+\uff0e-]|e[-+]?\d|t\d)*+z?|true|false|\[\]")
_INNOCENT_COMMAS = re.compile(r"[-+]?[\d.]+,\d+|(?:[^,]|, )*+")


class _Row(NamedTuple):
    line: int  # the lines above it
    end: int
    cells: list[str]

    @property
    def marked(self) -> bool:
        return self.cells[0].startswith(COMMENT_MARKS)

    @property
    def comment(self) -> bool:
        return is_comment(self.cells)


def sniff(text: str, name: str, config: TextConfig, contract: Contract, earlier: Dialect | None) -> Dialect | None:
    """The dialect of a file that starts with `text`, or None if that is blank. `earlier` is its source's first."""
    skip = min(config.skip_lines or 0, len(text))
    separator = config.separator
    trained = contract.columns if contract.has_rules else {}
    # Keys that describe the training file need not describe a later one.
    above = " ".join(text.split("\n", skip)[:skip]).casefold()
    if not contract.names and 2 * sum(folded(column) in above for column in trained) > len(trained):
        skip = 0
    separator = None if trained and separator == contract.separator else separator
    text = "".join(text.split("\n", skip)[skip:])
    if hint := re.match(r'(?i)"?sep=([^\w"\n])"?[,;\t]*\n', text):  # Excel's own hint
        text = text[hint.end() :]
        skip = skip + 1
        separator = separator or hint[1]
    text = text[: max(text.rfind("\n", 0, _SAMPLE_CHARACTERS) + 1, sum(map(len, text.split("\n", 5)[:5])) + 5)]
    marks = (
        [SPACES, " "] if separator == " " else [separator] if separator else [*_SEPARATORS, contract.separator or ","]
    )
    samples = {
        mark: _rows(text, mark, config)
        for mark in marks
        if mark[0] in text or mark in (",", separator, contract.separator)
    }
    known = {*map(folded, config.columns or (earlier and earlier.header) or contract.names or trained)}
    separator = _separator(samples, known, contract, name) if len(samples) > 1 else next(iter(samples))
    if not (rows := samples[separator]):
        return None
    table = _Table(rows, separator == "\t", known, config, contract)
    check_columns(table.width, name)
    first, named = table.start(
        config.skip_lines is not None and skip >= config.skip_lines, config.header, bool(config.columns or earlier)
    )
    row = rows[first]
    if first:
        log.info("Passing over %d line(s) above the table in %s.", skip + row.line, name)
    if not named:
        return Dialect(separator, skip + row.line, table.stored_names(name) if contract.names else [""] * table.width)
    if (names := table.names(row)) is None:
        raise UserError(
            f"Line {skip + row.line + 1} of {name} has {len(row.cells)} cells, but the rows below it have "
            f"{table.width}. Correct it, or set data.text.separator or data.text.skip_lines."
        )
    if units := table.units_below(first, names):
        log.warning("Passing over the line below the header of %s, which holds no numbers: %r.", name, units.cells[:8])
    return Dialect(separator, skip + (units or row).end, names, row.cells, units.cells if units else None)


def _rows(text: str, separator: str, config: TextConfig) -> list[_Row]:
    """The first rows that are not blank. Faulty quotes are tolerated here and reported by the real parse."""
    quoting = config.quoting or ("backslash" if '\\"' in text and '""' not in text.replace('\\""', "") else "double")
    reader = tokenise(text, separator, quoting, strict=False)
    rows = []
    line = 0
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(reader, _SAMPLE_ROWS):
            if len(cells) > 1 or "".join(cells).strip():
                rows.append(_Row(line, reader.line_num, [cell.strip() for cell in cells]))
            line = reader.line_num
    return rows


def _widths(rows: list[_Row]) -> list[int]:
    records = [row for row in rows if not row.comment and any(row.cells)]
    # A lone `#word` is a record only in a table of one column.
    wide = any(len(row.cells) > 1 for row in records)
    return [len(row.cells) for row in records if not (wide and row.marked and len(row.cells) == 1)] or [
        len(row.cells) for row in rows
    ]


def _usual_width(widths: list[int]) -> int:
    """In a tie the lower rows count for more. Titles may outnumber the rows of a small table."""
    if len(widths) == 2 and widths[0] > widths[1]:
        return widths[0]
    return Counter(width for width in reversed(widths) if width > 1 or widths[-1] == 1).most_common(1)[0][0]


def _overlap(row: _Row, known: set[str]) -> int:
    return len(known & {folded(cell.removeprefix("# ")) for cell in row.cells}) if known else 0


def _separator(samples: dict[str, list[_Row]], known: set[str], contract: Contract, name: str) -> str:
    """The mark that shows the known names or else splits the most rows alike."""
    scores = {}
    for mark, rows in samples.items():
        if not (widths := _widths(rows)):
            continue
        width = _usual_width(widths)
        named = max(rows, key=lambda row: _overlap(row, known))
        body = list(itertools.dropwhile(lambda count: count == 1, widths))
        trimmed = mark == "\t" and body and max(body) == body[0] and not any(map(_VALUE.fullmatch, rows[0].cells))
        share = (len(body) if trimmed else widths.count(width) * (width > 1)) / len(widths)
        if mark in (SPACES, " "):  # prose has spaces too, so every row must agree
            share = 0.49 * (share == 1 and len(widths) > 1)
        elif 2 * sum(count > 1 for count in body) <= len(body) and not trimmed:
            share = 0
        if len(named.cells) == _overlap(named, known) == 1 and max(widths) == 1:
            share = 2  # a lone column, whose cells may hold any other mark
        sizes = len(contract.names or ()), len(contract.names or ()) - len(contract.labels or ())
        # A mark that cuts through quoted cells leaves their quotes behind.
        cut = sum(cell.count('"') for row in rows for cell in row.cells)
        scores[mark] = _overlap(named, known), width in sizes, share, share > 0 and mark == contract.separator, -cut
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if not best or not any(scores[best[0]][:3]):
        return "," if "," in samples else next(iter(samples))
    if best[0] in (";", "::") and "," in best and scores[","][2]:
        cells = (cell for row in samples[best[0]] for cell in row.cells)
        if best[0] == "::" or not all(map(_INNOCENT_COMMAS.fullmatch, cells)):
            raise UserError(f"Both {best[0]!r} and ',' split every line of {name} evenly. Set data.text.separator.")
    return best[0]


class _Table:
    """The sampled rows, and which of their columns hold numbers, dates or the like."""

    def __init__(self, rows: list[_Row], tabs: bool, known: set[str], config: TextConfig, contract: Contract) -> None:
        self._rows = rows
        self._known = known
        self._contract = contract
        self._nulls = {"", *NULLS, *TYPED_NULLS, *(config.nulls or ())}
        widths = _widths(rows)
        self.width = _usual_width(widths)
        self._trimmed = tabs
        if tabs:  # an editor may have trimmed the empty cells that end a line
            words = (row for row in rows[:3] if not row.comment and not any(map(_VALUE.fullmatch, row.cells)))
            header = max((len(row.cells) for row in words if all(row.cells[1:])), default=0)
            self.width = (
                header if header >= max(self.width, 2) else max(*widths, 0 if contract.names else len(config.columns))
            )
        body = [
            row.cells for row in rows[len(rows) // 2 :] if self._fits(row) and any(map(_VALUE.fullmatch, row.cells))
        ]
        present = (
            [cell for cell in cells if cell not in self._nulls] for cells in itertools.zip_longest(*body, fillvalue="")
        )
        self._typed = [
            index
            for index, cells in enumerate(present)
            if cells and sum(bool(_VALUE.fullmatch(cell)) for cell in cells) >= 0.8 * len(cells)
        ]

    def start(self, fixed: bool, header: bool | None, continued: bool) -> tuple[int, bool]:
        """The first row below any titles and comments, and whether it is a header."""
        rows = self._rows[: 1 if fixed else None]
        stored = self._contract.names is not None
        best = max(range(len(rows)), key=lambda index: _overlap(rows[index], self._known))
        needed = len(self._known) / 2 if continued or stored else 0
        if _overlap(rows[best], self._known) > needed and not any(map(self._is_data, rows[:best])):
            return best, header is not False
        for index, (row, below) in enumerate(itertools.zip_longest(rows, rows[1:])):
            dense = self._is_dense(row)
            named_below = below and self._has_names(below) and below.cells != row.cells
            if self._has_names(row) and not (stored and self._is_readable(row)):
                # A title with a comma in it is as wide as a narrow table.
                set_apart = (
                    below and self.width <= 3 and (below.line > row.end or self._is_prose(row) > self._is_prose(below))
                )
                title = named_below and (row.marked or not self._fits(row) or set_apart)
                if not (title or (row.comment and below and below.comment)):
                    return index, header is not False
            elif dense and not (row.comment and not self._has_values(row)):
                if header or (header is None and not (continued or stored) and self._reads_as_names(index)):
                    return index, True
                break
        data = (index for index, row in enumerate(rows) if self._has_values(row) or not self._is_remark(row))
        return next(data, len(rows) - 1), bool(header)

    def names(self, row: _Row) -> list[str] | None:
        """The header's cells, lined up with those of the rows. None if they cannot be."""
        cells = [re.sub(r"^(#|//)\s+", "", row.cells[0]), *row.cells[1:]]
        if len(cells) >= self.width:
            return None if any(cells[self.width :]) else cells[: self.width]
        body = [other.cells for other in self._rows if len(other.cells) == self.width]
        if not any(any(other[len(cells) :]) for other in body):  # rows end in a separator
            return cells + [""] * (self.width - len(cells))
        numbered = all(other[0] == str(number) for number, other in enumerate(body, 1))  # R's row names
        return ["", *cells] if numbered and len(cells) == self.width - 1 else None

    def stored_names(self, name: str) -> list[str]:
        """The training file's columns, with or without its labels: whichever the cells fit."""
        full = list(self._contract.names or ())
        labels = self._contract.labels or ()

        def misfits(names: list[str]) -> tuple[int, int]:
            """Words where training had numbers; then numbers where it had words, and labels other than 0 and 1."""
            pairs = [pair for row in self._rows for pair in zip(names, row.cells, strict=False)]
            cells = [(column, cell, self._contract.rule(column)) for column, cell in pairs if cell not in self._nulls]
            kinds = [(rule.type == "text", bool(_VALUE.fullmatch(cell))) for _, cell, rule in cells if rule]
            odd_labels = sum(column in labels and cell not in ("0", "1") for column, cell, _ in cells)
            return kinds.count((False, False)), kinds.count((True, True)) + odd_labels

        choices = [full, [column for column in full if column not in labels]]
        fitting = [names for names in choices if self.width == len(names) or self._trimmed * len(names) > self.width]
        if len(fitting) == 2 and self.width == len(fitting[1]) and fitting[1] != full[: self.width]:
            # The label may be left out, or an editor may have trimmed an empty last cell.
            with_label, without = map(misfits, fitting)
            if with_label[0] == without[0] and with_label[1] < without[1] and len({*_widths(self._rows)}) == 1:
                raise UserError(
                    f"{name} may lack its label, or else its last cell. Give it a header: {' '.join(full)}."
                )
        if fitting:
            return min(reversed(fitting), key=misfits)
        if self.width == len(full) + 1 and not any(any(row.cells[len(full) :]) for row in self._rows):
            return [*full, ""]
        raise UserError(
            f"{name} has no header and {self.width} columns, but the model was trained on {len(full)}, or "
            f"{len(choices[1])} without the label. Give the same columns, or a header."
        )

    def units_below(self, index: int, names: list[str]) -> _Row | None:
        """A second header line, which cannot be data: words above all numbers, and no cell that comes again."""
        if index + 1 >= len(self._rows) or (row := self._rows[index + 1]).cells == self._rows[index].cells:
            return None
        if row.cells == self._contract.units:
            return row
        if index + 3 >= len(self._rows) or len(row.cells) != self.width or any(map(_VALUE.fullmatch, row.cells)):
            return None
        words = [column for column in self._typed if row.cells[column] not in self._nulls]
        if not words or any(HEX_ID.fullmatch(row.cells[column]) for column in words) or self._recurs(index + 1):
            return None
        return None if self._contract.has_rules and self._is_readable(row, names) else row

    def _fits(self, row: _Row) -> bool:
        return len(row.cells) == self.width or (self._trimmed and len(row.cells) < self.width)

    def _is_dense(self, row: _Row) -> bool:
        return self._fits(row) and 2 * sum(map(bool, row.cells)) > self.width

    def _is_data(self, row: _Row) -> bool:
        return self._is_dense(row) and self._has_values(row) and self.width > 3 and not row.comment

    def _is_remark(self, row: _Row) -> bool:
        return (
            row.comment
            or (row.marked and not self._fits(row))
            or (len(row.cells) == 1 < self.width and not (self._trimmed and self._contract.names))
        )

    def _is_prose(self, row: _Row) -> bool:
        return any(" " in cell or cell.istitle() for cell in row.cells)

    def _is_readable(self, row: _Row, names: list[str] | None = None) -> bool:
        """Whether the contract takes the row as data: it has no word where the model needs a number or a time."""
        pairs = zip(names or self.stored_names("The file"), row.cells, strict=False)
        rules = (
            self._contract.rule(name) for name, cell in pairs if cell not in self._nulls and not _VALUE.fullmatch(cell)
        )
        return all(rule is None or rule.use == "id" for rule in rules)

    def _has_values(self, row: _Row) -> bool:
        return self._fits(row) and any(_VALUE.fullmatch(row.cells[at]) for at in self._typed if at < len(row.cells))

    def _recurs(self, index: int) -> bool:
        cells = self._rows[index].cells
        below = (other.cells for other in self._rows[index + 1 :] if self._fits(other) and other.cells != cells)
        return any(cell and cell == again for other in below for cell, again in zip(cells, other, strict=False))

    def _reads_as_names(self, index: int) -> bool:
        """With nothing but text to go by: names are distinct, and do not come again as values."""
        cells = [cell for cell in self._rows[index].cells if cell]
        if len(cells) > 3 and cells == [str(number) for number in range(len(cells))]:  # pandas' default names
            return True
        return not (self._has_values(self._rows[index]) or self._recurs(index) or all(map(HEX_ID.fullmatch, cells)))

    def _has_names(self, row: _Row) -> bool:
        """Whether words stand above columns of numbers."""
        if 2 * sum(map(bool, row.cells)) < min(self.width, 8) or (cells := self.names(row)) is None:
            return False
        above = [cells[index] for index in self._typed if cells[index] not in self._nulls]
        words = [cell for cell in above if not _VALUE.fullmatch(cell) and not HEX_ID.fullmatch(cell)]
        # Numbers serve as names only when they count up, as years and indices do. Otherwise a word is a stray value.
        numbers = [(len(cell), cell) for cell in above if _VALUE.fullmatch(cell)]
        return bool(words) and (2 * len(words) > len(above) or (all(cells[1:]) and numbers == sorted(set(numbers))))
