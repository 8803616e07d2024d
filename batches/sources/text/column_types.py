"""Finds the rule for a column of text cells, from every one of its values."""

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

# Yields a column's cells block by block, as often as asked. Repeats may be left out.
Blocks = Callable[[], Iterable[pa.Array]]

_ID_PAIR = r"\d+(?:,[1-9]\d*|,0)?"
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uid|cid)$)|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"(?i)time|date|(^|_)(ts|at)$")
_LIST_NAME = re.compile(r"(?i)(^|[^a-z])(tags|keywords|tokens|hist|history|seq|sequence|list|ids)($|[^a-z])")
_LIST_SHARE = 0.02  # fewer cells with a separator than this are strays in a column of words, such as "AC|DC"
_KEPT_BYTES = 64 << 20  # a column up to this size is cleaned once for all questions
_PLAIN_EVIDENCE = 3  # distinct cells: fewer are odd ones, and no sign that their file is spelt another way


class Values:
    """The values of a column that are not missing. Each question stops at the first block that answers it."""

    def __init__(self, blocks: Blocks, nulls: Iterable[str]) -> None:
        self._blocks = blocks
        self._nulls = list(nulls)
        self._kept: list[pa.Array] | None = None
        self.probe = next(iter(self), pa.array([], pa.string()))[:16]

    def __iter__(self) -> Iterator[pa.Array]:
        if self._kept is not None:
            yield from self._kept
            return
        kept = []
        size = 0
        for block in self._blocks():
            if len(block := cells.masked(pc.utf8_trim_whitespace(block), self._nulls).drop_null()):
                kept += [block] * ((size := size + block.nbytes) < _KEPT_BYTES)
                yield block
        self._kept = kept if size < _KEPT_BYTES else None

    def all_fit(self, pattern: str) -> bool:
        return not fits(self.probe, pattern).false_count and not any(fits(block, pattern).false_count for block in self)

    def all_read(self, read: cells.Reader) -> bool:
        return not read(self.probe).null_count and not any(read(block).null_count for block in self)

    def example(self, pattern: str) -> str | None:
        found = (block.filter(pc.match_substring_regex(block, pattern)) for block in self)
        return next((block[0].as_py() for block in found if len(block)), None)

    def evidence(self, readers: Mapping[Any, cells.Reader]) -> dict[Any, set[str]]:
        """For each of two readers, a few of the cells that it alone can read."""
        found: dict[Any, set[str]] = {}
        for block in self:
            read = {key: reader(block).is_valid() for key, reader in readers.items()}
            for (key, ours), theirs in zip(read.items(), reversed(read.values()), strict=True):
                if len(alone := block.filter(pc.and_not(ours, theirs))[:_PLAIN_EVIDENCE]):
                    found.setdefault(key, set()).update(alone.to_pylist())
        return found


class Inference:
    """Reads the columns of one source, which tell about each other: they share one decimal mark and one date order."""

    def __init__(
        self, name: str, columns: Mapping[str, Blocks], config: TextConfig, separator: str, quiet: bool = False
    ) -> None:
        self._name = name
        self._columns = columns
        self._config = config
        self._separator = separator
        self._note = (lambda *_: None) if quiet else log.log
        self.nulls = list(cells.NULLS if config.nulls is None else config.nulls)

    def rule(self, column: str, is_text: bool = False, listed: bool | None = None, old: bool = False) -> ColumnRule:
        """`is_text` and `listed` are what is known already. `old` reads as for a model stored without a contract."""
        words = Values(self._columns[column], self.nulls)
        typed = self._typed(column)
        ending = "" if old or not (match := TYPED_NAME.search(column)) else match[1]
        if matching(self._config.strings, column):
            return ColumnRule(type="text")
        if patterns := matching(self._config.lists, column):
            return self._lists(words, self._config.lists[patterns[-1]], is_text)
        if listed or ending.endswith("_seq"):
            marks = [mark for mark in ("|", ";", *[" "] * (not old)) if words.example(re.escape(mark))]
            separator = " " if ending else self._list_separator(column, words, old) or next(iter(marks), None)
            return self._lists(words, separator or ("|" if old else None), is_text)
        if (listed is False and is_text) or not len(words.probe):
            return ColumnRule(type="text" if is_text else "integer")
        open_type = not is_text and len(typed.probe) and not self._holds_long_ids(column, typed, ending, old)
        if open_type and (found := self._numbers(column, typed) or self._dates(column, typed)):
            return found
        if ending != "token" and words.all_fit(cells.BRACKETED):
            return self._lists(words, None, is_text)
        if ending != "token" and (separator := self._list_separator(column, words, old)):
            message = "Column %r of %s holds lists split at %r, unless data.text.strings names it."
            self._note(logging.INFO, message, column, self._name, separator)
            return self._lists(words, separator, is_text)
        if not is_text:
            self._warn_of_strays(column, typed)
        if self._config.nulls is None and (word := Values(self._columns[column], ()).example("^(?:NA|None)$")):
            message = "In column %r of %s, %r counts as missing; data.text.nulls changes that."
            self._note(logging.INFO, message, column, self._name, word)
        return ColumnRule(type="text")

    def checked(self, column: str, rule: ColumnRule) -> ColumnRule:
        """The stored rule. No cell changes how another is read, so a file that plainly has another one is refused."""
        if rule.listed:
            self._check_separator(column, rule)
        if rule.listed or (rule.type == "text" and rule.use == "id"):
            return rule
        timed = "time" in (rule.type, rule.use)
        values = self._typed(column)
        key, readers = ("day_first", cells.ORDERS) if timed else ("decimal", MARKS)
        two_way = r"^(?:0?[1-9]|1[0-2])[/-](?:0?[1-9]|1[0-2])[/-]" if timed else r"^\D*[1-9]\d?\d?[.,]\d\d\d\D*$"
        stored = getattr(rule, key)
        if not (example := values.example(two_way)):
            return rule
        shown = values.evidence(readers)
        # If training met neither reading, only one is ever taken, so other rows can at most bring a refusal.
        if stored is None and timed:
            return rule.replace(day_first=False) if (set(shown) or self._orders) == {False} else rule
        if stored is None:
            marks = set(shown) or self._marks or self._usual_marks
            if marks == {"point"}:
                return rule.replace(decimal="point")  # as in any program's output
            if self._separator == ";":
                raise self._ambiguous(column, example, "a fraction or thousands", "data.text.decimal", trained=True)
            stored = "point"
        if not shown or stored in shown:
            return rule
        other, odd_cells = next(iter(shown.items()))
        if len(odd_cells) >= _PLAIN_EVIDENCE:
            raise UserError(
                f"Column {column!r} of {self._name} has {min(odd_cells)!r}, which is not spelt as in training, so "
                f"{example!r} can be read in two ways. If the whole file is spelt so, set "
                f"data.text.{key}={str(other).lower()}. Otherwise correct those cells."
            )
        message = (
            "Column %r of %s has %r, which is not spelt as in training. %r is read as in training; see data.text.%s."
        )
        self._note(logging.WARNING, message, column, self._name, min(odd_cells), example, key)
        return rule

    def _check_separator(self, column: str, rule: ColumnRule) -> None:
        words = Values(self._columns[column], rule.nulls or ())
        if rule.type != "text" or rule.separator is None or words.example(re.escape(rule.separator)):
            return
        other = self._list_separator(column, words, old=False)
        if (
            other
            and other not in " ,"
            and sum(pc.match_substring(b, other).true_count for b in words) >= _PLAIN_EVIDENCE
        ):
            raise UserError(
                f"Column {column!r} of {self._name} has {words.example(re.escape(other))!r:.60}, but training split "
                f"its lists at {rule.separator!r}. If this file splits them at {other!r}, say so in data.text.lists."
            )

    def _typed(self, column: str) -> Values:
        return Values(self._columns[column], [*cells.NULLS, *cells.TYPED_NULLS, *self.nulls])

    def _lists(self, words: Values, separator: str | None, is_text: bool) -> ColumnRule:
        rule = ColumnRule(type="text", listed=True, separator=separator, nulls=self.nulls)

        def blocks() -> Iterator[pa.Array]:
            return (pc.unique(convert(block, rule).flatten()) for block in words)

        items = Values(blocks, [*cells.NULLS, *cells.TYPED_NULLS])
        typed = not is_text and (len(items.probe) or not len(Values(blocks, ()).probe))
        kind = _plain_type(items) if typed else None
        timed = typed and not kind and items.all_read(cells.ISO_DATE)
        return rule.replace(type=kind or ("time" if timed else "text"), nulls=None)

    def _list_separator(self, column: str, values: Values, old: bool) -> str | None:
        """What stands between the items, if the cells are evidently lists."""
        if not values.example(r"[|;, ^\x01-\x1f]"):
            return None
        number = rf"(?:{ANY_NUMBER}|nan|NaN)"
        for mark, word in cells.ITEM_MARKS.items():
            counts = [
                (pc.match_substring(block, mark).true_count, len(block)) for block in values if not old or mark in "|;,"
            ]
            marked = sum(count for count, _ in counts)
            between = rf"\x{{{ord(mark):x}}}"
            if marked and values.all_fit(rf"{number}(?: ?{between} ?{number})*{between}?"):
                return mark
            if marked > _LIST_SHARE * sum(size for _, size in counts) and values.all_fit(
                rf"{word}(?:{between}{word})*"
            ):
                return mark
        item = r"-?(?:0|[1-9]\d*)(?:\.\d*)?(?:[eE][-+]\d+)?"  # not 030: telephone numbers have spaces too
        if not old and _LIST_NAME.search(column):
            item = r"\S+"
        elif not old and values.example(r"\s\S+\s") and values.example(r"^\S+(\s+\S+)?$|(\s+\S+){4}"):
            item += r"|\w*[A-Za-z_]\w*\d\w*|\d+[A-Za-z_]\w*"  # codes, and more of them in some cells than in others
            phrases = next(iter(values))
            if 2 * len(pc.unique(pc.utf8_split_whitespace(phrases).flatten())) < len(phrases):
                item += r"|[\p{Ll}\d_-]+"  # a few words in many combinations
        return " " if values.example(" ") and values.all_fit(rf"(?:{item})(?: +(?:{item}))*") else None

    def _holds_long_ids(self, column: str, values: Values, ending: str, old: bool) -> bool:
        """Whether floats would merge IDs that differ."""
        if values.all_fit(rf"{cells.WHOLE}|\d\.?\d*[eE]\+\d\d") and values.example(r"\d{17}$"):
            if rounded := values.example("[eE]"):
                self._note(
                    logging.WARNING,
                    "Column %r of %s has long IDs, and %r is a rounded one.",
                    column,
                    self._name,
                    rounded,
                )
            return bool(rounded)
        if old or ending == "float" or _TIME_NAME.search(column) or not values.all_fit(r"\d+(?:\.\d+)?"):
            return False
        if ending == "token" or _ID_NAME.search(folded(column) if ":" in column else column):
            return bool(values.example(r"\.\d*[1-9]"))
        for block in values if values.example(r"^.{18}") else ():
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
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        marks = set()
        for values in map(self._typed, self._columns):
            fitting = [mark for mark, style in MARKS.items() if values.all_fit(style.pattern)]
            pairs = fitting == ["comma"] and self._separator != ";" and values.all_fit(_ID_PAIR)
            if len(fitting) == 1 and not pairs and values.example(re.escape(MARKS[fitting[0]].mark)):
                marks.add(fitting[0])
        return marks

    @property
    def _usual_marks(self) -> set[str]:
        return {",": {"point"}, ";": {"comma"}}.get(self._separator, set())

    @functools.cached_property
    def _orders(self) -> set[bool]:
        orders = [
            [key for key, read in cells.ORDERS.items() if values.all_read(read)]
            for values in map(self._typed, self._columns)
        ]
        return {fitting[0] for fitting in orders if len(fitting) == 1}

    def _numbers(self, column: str, values: Values) -> ColumnRule | None:
        mark = self._config.decimal
        kind = _plain_type(values)
        if kind in ("integer", "boolean") or (kind is None and values.all_fit(rf"{cells.WHOLE}|\d+\.\d+\.\d+\.\d+")):
            return ColumnRule(type=kind) if kind else None
        fitting = [key for key, style in MARKS.items() if values.all_fit(style.pattern)]
        if not fitting or (mark and mark not in fitting and not kind):
            return None
        remedy = "data.text.decimal to point or comma"
        example = values.example("[.,]")
        if mark is None and values.all_fit(r"[1-9]\d\d(?:[ ,][1-9]\d\d)*") and values.example(r"\d[ ,]\d+[ ,]"):
            remedy = "data.text.lists for a list or data.text.decimal for a number"
            raise self._ambiguous(column, values.example(r"[ ,]"), "one number or a list of them", remedy)
        if mark is None and example and len(fitting) == 2:
            marks = (
                (self._marks == {"comma"} and {"point", "comma"}) or {"point"}
                if kind
                else self._marks or self._usual_marks
            )
            if len(marks) != 1:
                raise self._ambiguous(column, example, "a fraction or a number of thousands", remedy)
            fitting = list(marks)
        elif mark is None and fitting == ["comma"]:
            if not (example := values.example(",")) or (values.all_fit(_ID_PAIR) and self._marks == {"point"}):
                return None  # dotted names such as versions; or, beside decimal points, lists of one or two IDs
            if values.all_fit(_ID_PAIR) and not self._marks:
                if self._separator == "," and values.example(r",\d\d"):
                    remedy = "data.text.lists for a list or data.text.decimal=comma for a number"
                    raise self._ambiguous(column, example, "a fraction or a list of two IDs", remedy)
                message = "In column %r of %s, %r is read as a fraction. For a list, set data.text.lists."
                self._note(logging.WARNING, message, column, self._name, example)
        if not kind and "point" in fitting and values.all_fit(r"[^.]*") and values.example(r"(?:\d\D?){16}"):
            return None  # too many digits for a float: a long ID or a list, not an amount
        decimal: Any = mark if mark in fitting else fitting[0] if example else None
        readable = kind or values.all_read(MARKS[decimal or "point"])
        return ColumnRule(type="float", decimal=decimal) if readable else None

    def _dates(self, column: str, values: Values) -> ColumnRule | None:
        if not values.all_fit(r"[\dA-Za-z]+\.?[-/. ].*\d.*") or not values.all_read(lambda text: dates(text, True)):
            return None
        shown = set(values.evidence(cells.ORDERS))
        day_first = self._config.day_first
        if len(shown) > 1:
            return None
        if day_first is not None and shown - {day_first}:
            raise UserError(f"The dates in column {column!r} of {self._name} contradict data.text.day_first. Unset it.")
        if day_first is None and (example := values.example(r"^\d\d?[/-]\d\d?[/-]")):
            if len(shown := shown or self._orders) != 1:
                raise self._ambiguous(
                    column, example, "day first or month first", "data.text.day_first to true or false"
                )
            day_first = min(shown)
        return ColumnRule(type="time", day_first=day_first)

    def _warn_of_strays(self, column: str, values: Values) -> None:
        """A few odd cells make a whole column text, which its owner would not expect."""
        strays = set[str]()
        others = 0
        for block in values:
            fitting = pc.or_(fits(block, f"{ANY_NUMBER}|{cells.COMMA.pattern}"), cells.ISO_DATE(block).is_valid())
            strays.update(block.filter(pc.invert(fitting))[:4].to_pylist())
            others += fitting.true_count
            if len(strays) > 3:
                return
        if others > 2 * len(strays) > 0 and not any(map(cells.HEX_ID.fullmatch, strays)):
            message = "Column %r of %s is read as text because of %r. If that means missing, add it to data.text.nulls."
            self._note(logging.WARNING, message, column, self._name, min(strays)[:60])


def _plain_type(values: Values) -> Any:
    """Integers, floats and booleans as programs write them."""
    if values.all_fit(cells.WHOLE) and (not values.example(r"\.") or values.example(r"\d{16}")):
        if not values.example(r"\d{19}"):
            return "integer"
        bounds = [
            int(cell.partition(".")[0])
            for block in values
            for cell in block.filter(fits(block, r"-.*|\+?\d{19}.*")).to_pylist()
        ]
        return "integer" if min(bounds) >= -(2**63) and max(bounds) < (2**63 if min(bounds) < 0 else 2**64) else None
    return "float" if values.all_fit(cells.POINT.pattern) else "boolean" if values.all_fit(cells.BOOLEAN) else None
