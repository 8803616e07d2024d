"""Works out from a file's first lines its separator, where its table starts, and whether it has a header."""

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

_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|", SPACES, " ")  # In a tie, the earlier separator wins.
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 19
# This matches numbers, dates, lists of numbers and booleans in any style. A column name hardly ever looks like these.
_VALUE = re.compile(r"(?i)[-+\[($€£]*+[.,]?\d(?:[\d\s.,:;|^/'%$€£\])+\uff0e-]|e[-+]?\d|t\d)*+z?|true|false|\[\]")
# In a cell that matches this, commas are a decimal mark or punctuation, and no separator.
_INNOCENT_COMMAS = re.compile(r"[-+]?[\d.]+,\d+|(?:[^,]|, )*+")


class _Row(NamedTuple):
    line: int  # the number of lines above it
    # the number of lines up to its end
    end: int
    cells: list[str]

    @property
    def has_comment_mark(self) -> bool:
        return self.cells[0].startswith(COMMENT_MARKS)

    @property
    def comment(self) -> bool:
        return is_comment(self.cells)


def sniff(text: str, name: str, config: TextConfig, contract: Contract, earlier: Dialect | None) -> Dialect | None:
    """Returns the dialect of a file that starts with `text`, or None if that is blank.

    `earlier` is the dialect of the source's first file, if this is a later one.
    """
    trained = contract.columns if contract.has_rules else {}
    text, skip, separator = _apply_settings(text, config, contract)
    known_names = {*map(folded, config.columns or (earlier and earlier.header) or contract.names or trained)}
    samples = _samples_by_separator(text, separator, config, contract)
    separator = _best_separator(samples, known_names, contract, name) if len(samples) > 1 else next(iter(samples))
    rows = samples[separator]
    if not rows:
        return None
    table = _Table(rows, separator == "\t", known_names, config, contract)
    check_columns(table.width, name)
    start_is_fixed = config.skip_lines is not None and skip >= config.skip_lines
    first, has_header = table.start(start_is_fixed, config.header, names_known=bool(config.columns or earlier))
    row = rows[first]
    if first:
        log.info("Passing over %d line(s) above the table in %s.", skip + row.line, name)
    if not has_header:
        return Dialect(separator, skip + row.line, table.stored_names(name) if contract.names else [""] * table.width)
    if (names := table.names(row)) is None:
        raise UserError(
            f"Line {skip + row.line + 1} of {name} has {len(row.cells)} cells, but the rows below it have "
            f"{table.width}. Correct it, or set data.text.separator or data.text.skip_lines."
        )
    if units := table.units_below(first, names):
        log.warning("Passing over the line below the header of %s, which holds no numbers: %r.", name, units.cells[:8])
    return Dialect(separator, skip + (units or row).end, names, row.cells, units.cells if units else None)


class _Start(NamedTuple):
    text: str  # without the skipped lines
    skipped_lines: int
    separator: str | None  # None if it must be detected


def _apply_settings(text: str, config: TextConfig, contract: Contract) -> _Start:
    """Applies `data.text.skip_lines`, `data.text.separator`, and a first line `sep=;` as Excel writes it."""
    skip = min(config.skip_lines or 0, len(text))
    separator = config.separator
    trained = contract.columns if contract.has_rules else {}
    # Settings that describe the training file need not describe a later one. If the lines to skip hold most of the
    # model's column names, they include this file's header.
    skipped_text = " ".join(text.split("\n", skip)[:skip]).casefold()
    if not contract.names and 2 * sum(folded(column) in skipped_text for column in trained) > len(trained):
        skip = 0
    if trained and separator == contract.separator:
        separator = None
    text = "".join(text.split("\n", skip)[skip:])
    if hint := re.match(r'(?i)"?sep=([^\w"\n])"?[,;\t]*\n', text):
        return _Start(text[hint.end() :], skip + 1, separator or hint[1])
    return _Start(text, skip, separator)


def _samples_by_separator(
    text: str, separator: str | None, config: TextConfig, contract: Contract
) -> dict[str, list[_Row]]:
    """Returns the file's first rows as each possible separator splits them."""
    # The sample ends with a whole line, and has at least five lines however long they are.
    five_lines = sum(map(len, text.split("\n", 5)[:5])) + 5
    text = text[: max(text.rfind("\n", 0, _SAMPLE_CHARACTERS) + 1, five_lines)]
    if separator == " ":
        candidates = [SPACES, " "]
    elif separator:
        candidates = [separator]
    else:
        candidates = [*_SEPARATORS, contract.separator or ","]
    return {
        mark: _rows(text, mark, config)
        for mark in candidates
        if mark[0] in text or mark in (",", separator, contract.separator)
    }


def _rows(text: str, separator: str, config: TextConfig) -> list[_Row]:
    """Returns the first rows that are not blank. Faulty quotes are tolerated here, and reported by the real parse."""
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
    """Returns the number of cells of each row that may be a record."""
    records = [row for row in rows if not row.comment and any(row.cells)]
    # A lone `#word` is a record only in a table of one column.
    wide = any(len(row.cells) > 1 for row in records)
    widths = [len(row.cells) for row in records if not (wide and row.has_comment_mark and len(row.cells) == 1)]
    return widths or [len(row.cells) for row in rows]


def _usual_width(widths: list[int]) -> int:
    """Returns the most common width. In a tie, the one further down the file wins.

    Rows of one cell are ignored unless the last row is one, since titles may outnumber the rows of a small table.
    """
    if len(widths) == 2 and widths[0] > widths[1]:
        return widths[0]
    return Counter(width for width in reversed(widths) if width > 1 or widths[-1] == 1).most_common(1)[0][0]


def _known_names_in(row: _Row, known: set[str]) -> int:
    return len(known & {folded(cell.removeprefix("# ")) for cell in row.cells}) if known else 0


class _Score(NamedTuple):
    """How well a separator splits the sample. Scores are compared field by field."""

    known_names: int  # the most known column names that any row shows
    has_trained_width: bool  # whether rows are as wide as in the training file, with or without its labels
    even_share: float  # the share of the rows that it splits into the usual number of cells
    is_trained_separator: bool
    minus_quotes: int  # A wrong separator cuts through quoted cells, which leaves their quotes behind.


def _score(mark: str, rows: list[_Row], known: set[str], contract: Contract) -> _Score:
    widths = _widths(rows)
    width = _usual_width(widths)
    likeliest_header = max(rows, key=lambda row: _known_names_in(row, known))
    known_names = _known_names_in(likeliest_header, known)
    below_titles = list(itertools.dropwhile(lambda count: count == 1, widths))
    # Below a full header, rows may have lost the tabs at their ends.
    trimmed = (
        mark == "\t"
        and below_titles
        and max(below_titles) == below_titles[0]
        and not any(map(_VALUE.fullmatch, rows[0].cells))
    )
    if trimmed:
        share = len(below_titles) / len(widths)
    elif width > 1:
        share = widths.count(width) / len(widths)
    else:
        share = 0
    if mark in (SPACES, " "):
        # Prose has spaces too, so every row must agree, and a mark that splits half of the rows alike still wins.
        share = 0.49 if share == 1 and len(widths) > 1 else 0
    elif 2 * sum(count > 1 for count in below_titles) <= len(below_titles) and not trimmed:
        share = 0
    if len(likeliest_header.cells) == known_names == 1 and max(widths) == 1:
        share = 2  # This is a single known column, whose cells may contain any other mark.
    trained_width = len(contract.names or ())
    return _Score(
        known_names,
        has_trained_width=width in (trained_width, trained_width - len(contract.labels or ())),
        even_share=share,
        is_trained_separator=share > 0 and mark == contract.separator,
        minus_quotes=-sum(cell.count('"') for row in rows for cell in row.cells),
    )


def _best_separator(samples: dict[str, list[_Row]], known: set[str], contract: Contract, name: str) -> str:
    """Returns the separator that shows the known column names, or else splits the most rows alike."""
    scores = {mark: _score(mark, rows, known, contract) for mark, rows in samples.items() if rows}
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    top = scores[best[0]] if best else None
    if top is None or not (top.known_names or top.has_trained_width or top.even_share):
        return "," if "," in samples else next(iter(samples))
    if best[0] in (";", "::") and "," in best and scores[","].even_share:
        cells = (cell for row in samples[best[0]] for cell in row.cells)
        if best[0] == "::" or not all(map(_INNOCENT_COMMAS.fullmatch, cells)):
            raise UserError(f"Both {best[0]!r} and ',' split every line of {name} evenly. Set data.text.separator.")
    return best[0]


class _Table:
    """The sampled rows under one separator, with the table's width and which of its columns hold numbers or dates."""

    def __init__(self, rows: list[_Row], tabs: bool, known: set[str], config: TextConfig, contract: Contract) -> None:
        self._rows = rows
        self._known = known
        self._contract = contract
        self._nulls = {"", *NULLS, *TYPED_NULLS, *(config.nulls or ())}
        widths = _widths(rows)
        self.width = _usual_width(widths)
        self._may_be_trimmed = tabs
        if tabs:  # An editor may have trimmed the empty cells that end a line.
            word_rows = (row for row in rows[:3] if not row.comment and not any(map(_VALUE.fullmatch, row.cells)))
            header_width = max((len(row.cells) for row in word_rows if all(row.cells[1:])), default=0)
            if header_width >= max(self.width, 2):
                self.width = header_width
            else:
                self.width = max(*widths, 0 if contract.names else len(config.columns))
        # The lower half of the sample is least likely to hold titles or a header.
        body = [
            row.cells for row in rows[len(rows) // 2 :] if self._fits(row) and any(map(_VALUE.fullmatch, row.cells))
        ]
        present = (
            [cell for cell in cells if cell not in self._nulls] for cells in itertools.zip_longest(*body, fillvalue="")
        )
        self._typed_columns = [
            index
            for index, cells in enumerate(present)
            if cells and sum(bool(_VALUE.fullmatch(cell)) for cell in cells) >= 0.8 * len(cells)
        ]

    def start(self, fixed: bool, header: bool | None, names_known: bool) -> tuple[int, bool]:
        """Returns the index of the first row below any titles and comments, and whether that row is a header.

        With `fixed`, the table starts at the first row. `header` is the user's setting. `names_known` says that the
        config or an earlier file names the columns.
        """
        rows = self._rows[: 1 if fixed else None]
        trained_without_header = self._contract.names is not None
        best = max(range(len(rows)), key=lambda index: _known_names_in(rows[index], self._known))
        needed = len(self._known) / 2 if names_known or trained_without_header else 0
        if _known_names_in(rows[best], self._known) > needed and not any(map(self._is_data, rows[:best])):
            return best, header is not False
        for index, (row, below) in enumerate(itertools.zip_longest(rows, rows[1:])):
            dense = self._is_dense(row)
            named_below = below and self._has_names(below) and below.cells != row.cells
            if self._has_names(row) and not (trained_without_header and self._is_readable(row)):
                # A title with a comma in it is as wide as a narrow table.
                set_apart = (
                    below and self.width <= 3 and (below.line > row.end or self._is_prose(row) > self._is_prose(below))
                )
                title = named_below and (row.has_comment_mark or not self._fits(row) or set_apart)
                if not (title or (row.comment and below and below.comment)):
                    return index, header is not False
            elif dense and not (row.comment and not self._has_values(row)):
                if header or (
                    header is None and not (names_known or trained_without_header) and self._reads_as_names(index)
                ):
                    return index, True
                break
        data = (index for index, row in enumerate(rows) if self._has_values(row) or not self._is_remark(row))
        return next(data, len(rows) - 1), bool(header)

    def names(self, row: _Row) -> list[str] | None:
        """Returns a header's cells, lined up with those of the rows, or None if they cannot be."""
        cells = [re.sub(r"^(#|//)\s+", "", row.cells[0]), *row.cells[1:]]
        if len(cells) >= self.width:
            return None if any(cells[self.width :]) else cells[: self.width]
        body = [other.cells for other in self._rows if len(other.cells) == self.width]
        if not any(any(other[len(cells) :]) for other in body):  # The rows end in a separator.
            return cells + [""] * (self.width - len(cells))
        # R writes row numbers as a first column, and no name for it.
        numbered = all(other[0] == str(number) for number, other in enumerate(body, 1))
        return ["", *cells] if numbered and len(cells) == self.width - 1 else None

    def stored_names(self, name: str) -> list[str]:
        """Returns the names for a file without a header: the training file's, with or without labels, whichever fit."""
        full = list(self._contract.names or ())
        labels = self._contract.labels or ()

        def misfits(names: list[str]) -> tuple[int, int]:
            """Counts the cells that speak against these names, first strongly and then weakly."""
            words_for_numbers = 0
            odd_values = 0  # numbers where training had words, and labels other than 0 and 1
            for row in self._rows:
                for column, cell in zip(names, row.cells, strict=False):
                    if cell in self._nulls:
                        continue
                    rule = self._contract.rule(column)
                    is_value = bool(_VALUE.fullmatch(cell))
                    if rule and rule.type != "text" and not is_value:
                        words_for_numbers += 1
                    if rule and rule.type == "text" and is_value:
                        odd_values += 1
                    if column in labels and cell not in ("0", "1"):
                        odd_values += 1
            return words_for_numbers, odd_values

        choices = [full, [column for column in full if column not in labels]]
        fitting = [
            names for names in choices if self.width == len(names) or (self._may_be_trimmed and len(names) > self.width)
        ]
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
        """Returns the row below the header at `index` if it is a second header line, such as one of units.

        Such a row cannot be data: it has no number, has words above columns of numbers, and none of its cells comes
        again.
        """
        if index + 1 >= len(self._rows):
            return None
        row = self._rows[index + 1]
        if row.cells == self._rows[index].cells:
            return None
        if row.cells == self._contract.units:
            return row
        if index + 3 >= len(self._rows) or len(row.cells) != self.width or any(map(_VALUE.fullmatch, row.cells)):
            return None
        words = [column for column in self._typed_columns if row.cells[column] not in self._nulls]
        if not words or any(HEX_ID.fullmatch(row.cells[column]) for column in words) or self._recurs(index + 1):
            return None
        return None if self._contract.has_rules and self._is_readable(row, names) else row

    def _fits(self, row: _Row) -> bool:
        return len(row.cells) == self.width or (self._may_be_trimmed and len(row.cells) < self.width)

    def _is_dense(self, row: _Row) -> bool:
        """Returns whether the row has the table's width, with more than half of its cells filled."""
        return self._fits(row) and 2 * sum(map(bool, row.cells)) > self.width

    def _is_data(self, row: _Row) -> bool:
        return self._is_dense(row) and self._has_values(row) and self.width > 3 and not row.comment

    def _is_remark(self, row: _Row) -> bool:
        return (
            row.comment
            or (row.has_comment_mark and not self._fits(row))
            or (len(row.cells) == 1 < self.width and not (self._may_be_trimmed and self._contract.names))
        )

    def _is_prose(self, row: _Row) -> bool:
        return any(" " in cell or cell.istitle() for cell in row.cells)

    def _is_readable(self, row: _Row, names: list[str] | None = None) -> bool:
        """Returns whether the contract accepts the row as data: it has no word where the model needs a number or a
        time.
        """
        pairs = zip(names or self.stored_names("The file"), row.cells, strict=False)
        rules = (
            self._contract.rule(name) for name, cell in pairs if cell not in self._nulls and not _VALUE.fullmatch(cell)
        )
        return all(rule is None or rule.use == "id" for rule in rules)

    def _has_values(self, row: _Row) -> bool:
        return self._fits(row) and any(
            _VALUE.fullmatch(row.cells[column]) for column in self._typed_columns if column < len(row.cells)
        )

    def _recurs(self, index: int) -> bool:
        """Returns whether some cell of this row comes again further down its column."""
        cells = self._rows[index].cells
        below = (other.cells for other in self._rows[index + 1 :] if self._fits(other) and other.cells != cells)
        return any(cell and cell == again for other in below for cell, again in zip(cells, other, strict=False))

    def _reads_as_names(self, index: int) -> bool:
        """Judges a row when no column of numbers helps: it is a header if none of its cells comes again as a value."""
        cells = [cell for cell in self._rows[index].cells if cell]
        # These are pandas' default column names.
        if len(cells) > 3 and cells == [str(number) for number in range(len(cells))]:
            return True
        return not (self._has_values(self._rows[index]) or self._recurs(index) or all(map(HEX_ID.fullmatch, cells)))

    def _has_names(self, row: _Row) -> bool:
        """Returns whether the row has words above the columns of numbers."""
        if 2 * sum(map(bool, row.cells)) < min(self.width, 8) or (cells := self.names(row)) is None:
            return False
        above = [cells[index] for index in self._typed_columns if cells[index] not in self._nulls]
        words = [cell for cell in above if not _VALUE.fullmatch(cell) and not HEX_ID.fullmatch(cell)]
        # Numbers serve as names only when they count up, as years and indices do. Otherwise a word is a stray value.
        numbers = [(len(cell), cell) for cell in above if _VALUE.fullmatch(cell)]
        return bool(words) and (2 * len(words) > len(above) or (all(cells[1:]) and numbers == sorted(set(numbers))))
