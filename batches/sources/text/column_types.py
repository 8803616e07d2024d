"""Infers the rule for a column of text cells, from all of its values."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources import cells
from jagline.batches.sources.cells import ANY_NUMBER, MARKS, fits
from jagline.batches.sources.convert import convert, dates
from jagline.configs.common.errors import UserError
from jagline.configs.contract import ColumnRule, folded
from jagline.configs.section import TYPED_NAME, matching
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

# Each call yields a column's cells again, block by block. Repeated cells may be left out.
Blocks = Callable[[], Iterable[pa.Array]]

# "12,5" may be a fraction, or a list of two IDs.
_ID_PAIR = r"\d+(?:,[1-9]\d*|,0)?"
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uid|cid)$)|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"(?i)time|date|(^|_)(ts|at)$")
_LIST_NAME = re.compile(r"(?i)(^|[^a-z])(tags|keywords|tokens|hist|history|seq|sequence|list|ids)($|[^a-z])")
_LIST_SHARE = 0.02  # If a smaller share of cells has a separator, they are words such as "AC|DC", not lists.
_CACHED_BYTES = 64 << 20  # A column up to this size is cleaned only once, and then kept in memory.
# Fewer distinct cells than this are stray ones, and do not show that their whole file is written in another style.
_CONVINCING_CELLS = 3
# These match cells that can be read in two ways, such as 01/02/2024 and 1,234.
_AMBIGUOUS_DATE = r"^(?:0?[1-9]|1[0-2])[/-](?:0?[1-9]|1[0-2])[/-]"
_AMBIGUOUS_NUMBER = r"^\D*[1-9]\d?\d?[.,]\d\d\d\D*$"


class Values:
    """The cells of a column that are not missing, trimmed.

    Each method stops at the first block that decides its result.
    """

    def __init__(self, blocks: Blocks, nulls: Iterable[str]) -> None:
        self._blocks = blocks
        self._nulls = list(nulls)
        self._cache: list[pa.Array] | None = None
        # Most patterns already fail on these first few cells, which saves a pass over the column.
        self.probe = next(iter(self), pa.array([], pa.string()))[:16]

    def __iter__(self) -> Iterator[pa.Array]:
        if self._cache is not None:
            yield from self._cache
            return
        kept = []
        size = 0
        for block in self._blocks():
            block = cells.masked(pc.utf8_trim_whitespace(block), self._nulls).drop_null()
            if not len(block):
                continue
            size += block.nbytes
            if size < _CACHED_BYTES:
                kept.append(block)
            yield block
        self._cache = kept if size < _CACHED_BYTES else None

    def all_fit(self, pattern: str) -> bool:
        return not fits(self.probe, pattern).false_count and not any(fits(block, pattern).false_count for block in self)

    def all_read(self, read: cells.Reader) -> bool:
        return not read(self.probe).null_count and not any(read(block).null_count for block in self)

    def example(self, pattern: str) -> str | None:
        """Returns the first cell that contains a match of `pattern`, or None."""
        matches = (block.filter(pc.match_substring_regex(block, pattern)) for block in self)
        return next((block[0].as_py() for block in matches if len(block)), None)

    def evidence(self, readers: Mapping[Any, cells.Reader]) -> dict[Any, set[str]]:
        """Returns, for each of two readers, a few cells that only it can read. A reader with none is left out."""
        examples: dict[Any, set[str]] = {}
        for block in self:
            readable = {key: reader(block).is_valid() for key, reader in readers.items()}
            for (key, by_this), by_other in zip(readable.items(), reversed(readable.values()), strict=True):
                only_by_this = block.filter(pc.and_not(by_this, by_other))[:_CONVINCING_CELLS]
                if len(only_by_this):
                    examples.setdefault(key, set()).update(only_by_this.to_pylist())
        return examples


class Inference:
    """Infers the rules for the columns of one source.

    The columns are taken to share one decimal mark and one date order, so one column can decide these for another.
    `separator` is the one between the file's cells.
    """

    def __init__(
        self, name: str, columns: Mapping[str, Blocks], config: TextConfig, separator: str, quiet: bool = False
    ) -> None:
        self._name = name
        self._columns = columns
        self._config = config
        self._separator = separator
        self._log = (lambda *_: None) if quiet else log.log
        self.nulls = list(cells.NULLS if config.nulls is None else config.nulls)

    def rule(self, column: str, is_text: bool = False, listed: bool | None = None, legacy: bool = False) -> ColumnRule:
        """Infers a column's rule. `is_text` and `listed` say what is already known about it.

        With `legacy`, it infers as for a model that was stored without a contract, which knew fewer kinds of lists and
        IDs.
        """
        words = Values(self._columns[column], self.nulls)
        typed = self._typed_values(column)
        # RecBole's headers end in a type, as in `item_id:token` or `genres:token_seq`.
        typed_name = None if legacy else TYPED_NAME.search(column)
        ending = typed_name[1] if typed_name else ""
        if matching(self._config.strings, column):
            return ColumnRule(type="text")
        if patterns := matching(self._config.lists, column):
            return self._list_rule(words, self._config.lists[patterns[-1]], is_text)
        if listed or ending.endswith("_seq"):
            return self._list_rule(words, self._known_list_separator(column, words, ending, legacy), is_text)
        if (listed is False and is_text) or not len(words.probe):
            return ColumnRule(type="text" if is_text else "integer")
        may_be_typed = not is_text and len(typed.probe) and not self._holds_long_ids(column, typed, ending, legacy)
        if may_be_typed and (typed_rule := self._number_rule(column, typed) or self._date_rule(column, typed)):
            return typed_rule
        if ending != "token" and words.all_fit(cells.BRACKETED):
            return self._list_rule(words, None, is_text)
        if ending != "token" and (separator := self._list_separator(column, words, legacy)):
            message = "Column %r of %s holds lists split at %r, unless data.text.strings names it."
            self._log(logging.INFO, message, column, self._name, separator)
            return self._list_rule(words, separator, is_text)
        if not is_text:
            self._warn_of_strays(column, typed)
        if self._config.nulls is None and (word := Values(self._columns[column], ()).example("^(?:NA|None)$")):
            message = "In column %r of %s, %r counts as missing; data.text.nulls changes that."
            self._log(logging.INFO, message, column, self._name, word)
        return ColumnRule(type="text")

    def checked(self, column: str, rule: ColumnRule) -> ColumnRule:
        """Checks a column against the rule stored in training, and returns the rule to read it by.

        No cell may change how another is read, so a file that clearly has another style is refused and not
        reinterpreted.
        """
        if rule.listed:
            self._check_separator(column, rule)
        if rule.listed or (rule.type == "text" and rule.use == "id"):
            return rule
        is_time = "time" in (rule.type, rule.use)
        values = self._typed_values(column)
        key = "day_first" if is_time else "decimal"
        readers: Mapping[Any, cells.Reader] = cells.ORDERS if is_time else MARKS
        stored = getattr(rule, key)
        if not (example := values.example(_AMBIGUOUS_DATE if is_time else _AMBIGUOUS_NUMBER)):
            return rule
        evidence = values.evidence(readers)
        # If training met neither style, only one is ever accepted here: month first, or a decimal point. Other rows can
        # therefore cause a refusal, but never change a cell's value.
        if stored is None and is_time:
            return rule.replace(day_first=False) if (set(evidence) or self._evident_orders) == {False} else rule
        if stored is None:
            marks = set(evidence) or self._evident_marks or self._usual_marks
            if marks == {"point"}:
                return rule.replace(decimal="point")  # Programs write a point.
            if self._separator == ";":
                raise self._ambiguous(column, example, "a fraction or thousands", "data.text.decimal", trained=True)
            stored = "point"
        if not evidence or stored in evidence:
            return rule
        other_style, odd_cells = next(iter(evidence.items()))
        if len(odd_cells) >= _CONVINCING_CELLS:
            raise UserError(
                f"Column {column!r} of {self._name} has {min(odd_cells)!r}, which is not spelt as in training, so "
                f"{example!r} can be read in two ways. If the whole file is spelt so, set "
                f"data.text.{key}={str(other_style).lower()}. Otherwise correct those cells."
            )
        message = (
            "Column %r of %s has %r, which is not spelt as in training. %r is read as in training; see data.text.%s."
        )
        self._log(logging.WARNING, message, column, self._name, min(odd_cells), example, key)
        return rule

    def _check_separator(self, column: str, rule: ColumnRule) -> None:
        """Refuses a column whose lists clearly have another separator than in training."""
        words = Values(self._columns[column], rule.nulls or ())
        if rule.type != "text" or rule.separator is None or words.example(re.escape(rule.separator)):
            return
        other = self._list_separator(column, words, legacy=False)
        if (
            other
            and other not in " ,"
            and sum(pc.match_substring(block, other).true_count for block in words) >= _CONVINCING_CELLS
        ):
            raise UserError(
                f"Column {column!r} of {self._name} has {words.example(re.escape(other))!r:.60}, but training split "
                f"its lists at {rule.separator!r}. If this file splits them at {other!r}, say so in data.text.lists."
            )

    def _typed_values(self, column: str) -> Values:
        """Returns the column's cells without those that mean a missing value among numbers and dates."""
        return Values(self._columns[column], [*cells.NULLS, *cells.TYPED_NULLS, *self.nulls])

    def _list_rule(self, words: Values, separator: str | None, is_text: bool) -> ColumnRule:
        """Returns the rule for a column of lists, with the type inferred from their items."""
        rule = ColumnRule(type="text", listed=True, separator=separator, nulls=self.nulls)

        def blocks() -> Iterator[pa.Array]:
            return (pc.unique(convert(block, rule).flatten()) for block in words)

        items = Values(blocks, [*cells.NULLS, *cells.TYPED_NULLS])
        # If there are items but all are dashes or the like, they are words and not missing numbers.
        may_be_typed = not is_text and (len(items.probe) or not len(Values(blocks, ()).probe))
        kind = None
        if may_be_typed:
            kind = _plain_type(items) or ("time" if items.all_read(cells.ISO_DATE) else None)
        return rule.replace(type=kind or "text", nulls=None)

    def _known_list_separator(self, column: str, values: Values, ending: str, legacy: bool) -> str | None:
        """Returns the separator for a column that is known to hold lists, or None if its cells show none."""
        if ending:
            return " "
        if separator := self._list_separator(column, values, legacy):
            return separator
        for mark in ("|", ";") if legacy else ("|", ";", " "):
            if values.example(re.escape(mark)):
                return mark
        return "|" if legacy else None

    def _list_separator(self, column: str, values: Values, legacy: bool) -> str | None:
        """Returns the separator between items if the cells are clearly lists, and else None."""
        if not values.example(r"[|;, ^\x01-\x1f]"):
            return None
        number = rf"(?:{ANY_NUMBER}|nan|NaN)"
        for mark, word in cells.ITEM_MARKS.items():
            if legacy and mark not in "|;,":
                continue
            with_mark = 0
            total = 0
            for block in values:
                with_mark += pc.match_substring(block, mark).true_count
                total += len(block)
            between = rf"\x{{{ord(mark):x}}}"
            if with_mark and values.all_fit(rf"{number}(?: ?{between} ?{number})*{between}?"):
                return mark
            if with_mark > _LIST_SHARE * total and values.all_fit(rf"{word}(?:{between}{word})*"):
                return mark
        return " " if _holds_spaced_lists(column, values, legacy) else None

    def _holds_long_ids(self, column: str, values: Values, ending: str, legacy: bool) -> bool:
        """Returns whether the cells look like numbers but must stay text, since floats would merge different IDs."""
        if values.all_fit(rf"{cells.WHOLE}|\d\.?\d*[eE]\+\d\d") and values.example(r"\d{17}$"):
            if rounded := values.example("[eE]"):
                self._log(
                    logging.WARNING,
                    "Column %r of %s has long IDs, and %r is a rounded one.",
                    column,
                    self._name,
                    rounded,
                )
            return bool(rounded)
        if legacy or ending == "float" or _TIME_NAME.search(column) or not values.all_fit(r"\d+(?:\.\d+)?"):
            return False
        if ending == "token" or _ID_NAME.search(folded(column) if ":" in column else column):
            return bool(values.example(r"\.\d*[1-9]"))
        if values.example(r"^.{18}"):
            for block in values:
                texts = pc.unique(cells.replaced(block, r"(\.\d*?)0+$", r"\1"))
                if len(pc.unique(texts.cast(pa.float64()))) < 0.9 * len(texts):
                    return True
        # No program prints a float with 18 digits, and a decimal of that length has a short whole part.
        return bool(values.example(r"^(?:\d{6,8}\.\d{11,}|\d{9,}\.\d{8,})[1-9]$"))

    def _ambiguous(
        self, column: str, example: str | None, meanings: str, remedy: str, trained: bool = False
    ) -> UserError:
        place = f"Column {column!r} of {self._name} has {example!r}, which may be {meanings}"
        if trained:
            return UserError(f"{place}, and training met neither. Set {remedy}.")
        return UserError(
            f"{place}, and no other value tells which. Set {remedy}, or keep the column as text with data.text.strings."
        )

    @functools.cached_property
    def _evident_marks(self) -> set[str]:
        """The decimal marks of those columns that can be read in only one way."""
        marks = set()
        for values in map(self._typed_values, self._columns):
            fitting = [mark for mark, style in MARKS.items() if values.all_fit(style.pattern)]
            may_be_id_pairs = fitting == ["comma"] and self._separator != ";" and values.all_fit(_ID_PAIR)
            if len(fitting) == 1 and not may_be_id_pairs and values.example(re.escape(MARKS[fitting[0]].mark)):
                marks.add(fitting[0])
        return marks

    @property
    def _usual_marks(self) -> set[str]:
        """The decimal mark that usually goes with the file's separator."""
        return {",": {"point"}, ";": {"comma"}}.get(self._separator, set())

    @functools.cached_property
    def _evident_orders(self) -> set[bool]:
        """The values of `day_first` of those columns that can be read in only one way."""
        orders = [
            [key for key, read in cells.ORDERS.items() if values.all_read(read)]
            for values in map(self._typed_values, self._columns)
        ]
        return {fitting[0] for fitting in orders if len(fitting) == 1}

    def _number_rule(self, column: str, values: Values) -> ColumnRule | None:
        """Returns the rule if the column holds numbers or booleans, and else None. Raises if they are ambiguous."""
        mark = self._config.decimal
        kind = _plain_type(values)
        if kind in ("integer", "boolean"):
            return ColumnRule(type=kind)
        if kind is None and values.all_fit(rf"{cells.WHOLE}|\d+\.\d+\.\d+\.\d+"):
            return None  # These are IP addresses, or integers too long for 64 bits.
        fitting = [key for key, style in MARKS.items() if values.all_fit(style.pattern)]
        if not fitting or (mark and mark not in fitting and not kind):
            return None
        remedy = "data.text.decimal to point or comma"
        example = values.example("[.,]")
        if mark is None and values.all_fit(r"[1-9]\d\d(?:[ ,][1-9]\d\d)*") and values.example(r"\d[ ,]\d+[ ,]"):
            remedy = "data.text.lists for a list or data.text.decimal for a number"
            raise self._ambiguous(column, values.example(r"[ ,]"), "one number or a list of them", remedy)
        if mark is None and example and len(fitting) == 2:
            if not kind:
                marks = self._evident_marks or self._usual_marks
            elif self._evident_marks == {"comma"}:
                marks = {"point", "comma"}  # It reads as plain floats, but the other columns have decimal commas.
            else:
                marks = {"point"}
            if len(marks) != 1:
                raise self._ambiguous(column, example, "a fraction or a number of thousands", remedy)
            fitting = list(marks)
        elif mark is None and fitting == ["comma"]:
            example = values.example(",")
            if not example:
                return None  # These are dotted names, such as versions.
            if values.all_fit(_ID_PAIR) and self._evident_marks == {"point"}:
                return None  # The other columns have decimal points, so these are lists of one or two IDs.
            if values.all_fit(_ID_PAIR) and not self._evident_marks:
                if self._separator == "," and values.example(r",\d\d"):
                    remedy = "data.text.lists for a list or data.text.decimal=comma for a number"
                    raise self._ambiguous(column, example, "a fraction or a list of two IDs", remedy)
                message = "In column %r of %s, %r is read as a fraction. For a list, set data.text.lists."
                self._log(logging.WARNING, message, column, self._name, example)
        if not kind and "point" in fitting and values.all_fit(r"[^.]*") and values.example(r"(?:\d\D?){16}"):
            return None  # With too many digits for a float, this is a long ID or a list, and not an amount.
        decimal: Any = None
        if mark in fitting:
            decimal = mark
        elif example:
            decimal = fitting[0]
        readable = kind or values.all_read(MARKS[decimal or "point"])
        return ColumnRule(type="float", decimal=decimal) if readable else None

    def _date_rule(self, column: str, values: Values) -> ColumnRule | None:
        """Returns the rule if the column holds dates, and else None.

        Raises if the order of day and month is unclear.
        """
        if not values.all_fit(r"[\dA-Za-z]+\.?[-/. ].*\d.*") or not values.all_read(lambda text: dates(text, True)):
            return None
        orders = set(values.evidence(cells.ORDERS))
        day_first = self._config.day_first
        if len(orders) > 1:
            return None
        if day_first is not None and orders - {day_first}:
            raise UserError(f"The dates in column {column!r} of {self._name} contradict data.text.day_first. Unset it.")
        if day_first is None and (example := values.example(r"^\d\d?[/-]\d\d?[/-]")):
            orders = orders or self._evident_orders
            if len(orders) != 1:
                raise self._ambiguous(
                    column, example, "day first or month first", "data.text.day_first to true or false"
                )
            day_first = min(orders)
        return ColumnRule(type="time", day_first=day_first)

    def _warn_of_strays(self, column: str, values: Values) -> None:
        """Warns if just a few odd cells make a column of numbers or dates text, which the user would not expect."""
        strays: set[str] = set()
        typed_cells = 0
        for block in values:
            fitting = pc.or_(fits(block, f"{ANY_NUMBER}|{cells.COMMA.pattern}"), cells.ISO_DATE(block).is_valid())
            strays.update(block.filter(pc.invert(fitting))[:4].to_pylist())
            typed_cells += fitting.true_count
            if len(strays) > 3:
                return
        if typed_cells > 2 * len(strays) > 0 and not any(map(cells.HEX_ID.fullmatch, strays)):
            message = "Column %r of %s is read as text because of %r. If that means missing, add it to data.text.nulls."
            self._log(logging.WARNING, message, column, self._name, min(strays)[:60])


def _holds_spaced_lists(column: str, values: Values, legacy: bool) -> bool:
    """Returns whether the cells are lists with spaces between their items, as opposed to prose or names."""
    item = r"-?(?:0|[1-9]\d*)(?:\.\d*)?(?:[eE][-+]\d+)?"  # No leading zero: telephone numbers have spaces too.
    if not legacy and _LIST_NAME.search(column):
        item = r"\S+"
    elif not legacy and values.example(r"\s\S+\s") and values.example(r"^\S+(\s+\S+)?$|(\s+\S+){4}"):
        # Cells have three or more items and not always three or four, so codes such as `a12` count as items too.
        item += r"|\w*[A-Za-z_]\w*\d\w*|\d+[A-Za-z_]\w*"
        phrases = next(iter(values))
        if 2 * len(pc.unique(pc.utf8_split_whitespace(phrases).flatten())) < len(phrases):
            item += r"|[\p{Ll}\d_-]+"  # A few words occur in many combinations, as tags do.
    return bool(values.example(" ")) and values.all_fit(rf"(?:{item})(?: +(?:{item}))*")


def _plain_type(values: Values) -> Any:
    """Returns "integer", "float" or "boolean" if all cells are such as programs write them, and else None."""
    # Whole numbers such as 1.0 count as floats, unless a float would lose some of their digits.
    if values.all_fit(cells.WHOLE) and (not values.example(r"\.") or values.example(r"\d{16}")):
        if not values.example(r"\d{19}"):
            return "integer"
        bounds = [
            int(cell.partition(".")[0])
            for block in values
            for cell in block.filter(fits(block, r"-.*|\+?\d{19}.*")).to_pylist()
        ]
        limit = 2**63 if min(bounds) < 0 else 2**64
        return "integer" if min(bounds) >= -(2**63) and max(bounds) < limit else None
    if values.all_fit(cells.POINT.pattern):
        return "float"
    return "boolean" if values.all_fit(cells.BOOLEAN) else None
