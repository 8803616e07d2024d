"""Decides what a column of text cells holds, from every one of its values."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources import cells
from jagline.batches.sources.cells import fits, masked
from jagline.batches.sources.plain import TIMESTAMP, UNTYPED, with_values
from jagline.batches.sources.text.values import (
    ANY_NUMBER,
    COMMA,
    DRESSED_COMMA,
    DRESSED_POINT,
    Blocks,
    Reading,
    Values,
    date_orders,
    likeliest_separator,
    list_separator,
    plain_reading,
)
from jagline.configs.common.errors import UserError
from jagline.configs.section import matches, matching
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

_ID_PAIR = r"\d+(?:,[1-9]\d*|,0)?"


class Known:
    """What a trained run knows of the columns, in folded case. `lists` is None when it does not say."""

    def __init__(self, text: Iterable[str], lists: Iterable[str] | None) -> None:
        self.text = {column.casefold() for column in text}
        self.lists = None if lists is None else {column.casefold() for column in lists}


class Inference:
    """Reads the columns of one source, which tell about each other: they share one decimal mark and one date order."""

    def __init__(
        self, name: str, columns: Mapping[str, Blocks], config: TextConfig, known: Known, separator: str
    ) -> None:
        self._name, self._columns, self._config, self._separator = name, columns, config, separator
        self._known = known
        given = config.nulls
        self._nulls = pa.array(["", *(cells.NULLS if given is None else given)])
        self._typed_nulls = pa.array(["", *cells.NULLS, *cells.TYPED_NULLS, *(given or ())])

    def reading(self, column: str) -> Reading:
        blocks = self._columns[column]
        words = Values(blocks, self._nulls)
        if any(matches(pattern, column) for pattern in self._config.strings):
            return self._text()
        if patterns := matching(self._config.lists, column):
            bracketed = words.all_fit(cells.BRACKETED)
            return self._lists(column, words, None if bracketed else self._config.lists[patterns[-1]])
        is_text = column.casefold() in self._known.text
        if self._known.lists is not None and column.casefold() in self._known.lists:
            return self._lists(column, words, likeliest_separator(words))
        if self._known.lists is not None and is_text:
            return self._text()
        if not len(words.probe):
            return self._text() if is_text else Reading(UNTYPED, lambda block: pa.nulls(len(block), UNTYPED))
        typed = Values(blocks, self._typed_nulls)
        if typed.all_fit(rf"{cells.WHOLE}|\d\.?\d*[eE]\+\d\d") and typed.example(r"\d{17}$"):
            if rounded := typed.example("[eE]"):  # floats would merge the intact long IDs too
                log.warning("Column %r of %s has long IDs, and %r is a rounded one.", column, self._name, rounded)
            is_text = is_text or bool(rounded)
        if not is_text and len(typed.probe):
            found = plain_reading(typed, self._config.decimal, self._check_points(column))
            if found := found or self._local_numbers(column, typed) or self._dates(column, typed):
                return found
        if words.all_fit(cells.BRACKETED):
            return self._lists(column, words, None)
        if separator := list_separator(words):
            log.info(
                "Column %r of %s holds lists split at %r, unless data.text.strings names it.",
                column,
                self._name,
                separator,
            )
            return self._lists(column, words, separator)
        if not is_text:
            self._warn_of_strays(column, typed)
        if self._config.nulls is None and (word := Values(blocks, self._nulls[:1]).example("^(?:NA|None)$")):
            log.info(
                "In column %r of %s, %r counts as missing; data.text.nulls changes that.", column, self._name, word
            )
        return self._text()

    def _text(self) -> Reading:
        return Reading(pa.string(), functools.partial(masked, nulls=self._nulls))

    def _lists(self, column: str, words: Values, separator: str | None) -> Reading:
        def item_blocks() -> Iterator[pa.Array]:
            return (pc.unique(cells.split_lists(block, separator).flatten()) for block in words)

        items, nulls = Values(item_blocks, self._typed_nulls), self._nulls
        typed = column.casefold() not in self._known.text and (len(items.probe) or not Values(item_blocks, nulls).probe)
        item = (plain_reading(items) if typed else None) or self._text()

        def convert(block: pa.Array) -> pa.Array:
            lists = cells.split_lists(masked(block, nulls), separator)
            return with_values(lists, item.convert(lists.flatten()))

        return Reading(pa.list_(item.type), convert)

    def _ambiguous(self, column: str, example: str | None, meanings: str, remedy: str) -> UserError:
        return UserError(
            f"Column {column!r} of {self._name} has {example!r}, which may be {meanings}, and no other value tells "
            f"which. Set {remedy}, or keep the column as text with data.text.strings."
        )

    def _check_points(self, column: str) -> Callable[[Values], None]:
        def check(values: Values) -> None:
            if self._config.decimal is None and values.all_fit(DRESSED_COMMA.pattern) and self._marks == {"comma"}:
                remedy = "data.text.decimal to point or comma"
                raise self._ambiguous(column, values.example(r"\."), "a fraction or a number of thousands", remedy)

        return check

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        marks = set()
        for blocks in self._columns.values():
            values = Values(blocks, self._typed_nulls)
            point, comma = values.all_fit(DRESSED_POINT.pattern), values.all_fit(DRESSED_COMMA.pattern)
            if comma and self._separator != ";" and values.all_fit(_ID_PAIR):
                continue
            if point != comma and values.example(r"\." if point else ","):
                marks.add("point" if point else "comma")
        return marks

    def _local_numbers(self, column: str, values: Values) -> Reading | None:
        """Numbers with a decimal comma, thousands marks or a unit."""
        point, comma = values.all_fit(DRESSED_POINT.pattern), values.all_fit(DRESSED_COMMA.pattern)
        mark: str | None = self._config.decimal
        if not (point or comma) or values.all_fit(cells.WHOLE) or values.all_fit(r"\d+\.\d+\.\d+\.\d+"):
            return None
        if mark is None and values.all_fit(r"[1-9]\d\d(?:[ ,][1-9]\d\d)*") and values.example(r"\d[ ,]\d+[ ,]"):
            remedy = "data.text.lists for a list or data.text.decimal for a number"
            raise self._ambiguous(column, values.example(r"[ ,]"), "one number or a list of them", remedy)
        if mark is None and point and comma and (example := values.example("[.,]")):
            marks = self._marks or {",": {"point"}, ";": {"comma"}}.get(self._separator, set())
            if len(marks) != 1:
                remedy = "data.text.decimal to point or comma"
                raise self._ambiguous(column, example, "a fraction or a number of thousands", remedy)
            mark = min(marks)
        elif mark is None and not point:
            if not (example := values.example(",")):
                return None  # dotted names such as versions
            if values.all_fit(_ID_PAIR) and self._marks == {"point"}:
                return None  # beside decimal points, these are lists of one or two IDs
            if values.all_fit(_ID_PAIR) and not self._marks:
                if self._separator == "," and values.example(r",\d\d"):
                    remedy = "data.text.lists for a list or data.text.decimal=comma for a number"
                    raise self._ambiguous(column, example, "a fraction or a list of two IDs", remedy)
                log.warning(
                    "In column %r of %s, %r is read as a fraction. For a list, set data.text.lists.",
                    column,
                    self._name,
                    example,
                )
        if mark == "comma" or (mark is None and not point):
            style = COMMA if values.all_fit(COMMA.pattern) else DRESSED_COMMA
            return values.reading(pa.float64(), style) if comma else None
        if point and values.all_fit(r"[^.]*") and values.example(r"(?:\d\D?){16}"):
            return None  # too many digits for a float: a long ID or a list, not an amount
        return values.reading(pa.float64(), DRESSED_POINT) if point else None

    def _dates(self, column: str, values: Values) -> Reading | None:
        for style in cells.EVIDENT_DATES:
            if values.all_fit(style.pattern):
                return self._warn_unless(values.reading(TIMESTAMP, style), column)
        orders = date_orders(values)
        if len(orders) < 2 and self._config.day_first is None:
            return next(iter(orders.values()), None)
        if not orders:
            return None
        day_first = self._config.day_first
        if day_first is None:
            others = (date_orders(Values(blocks, self._typed_nulls)) for blocks in self._columns.values())
            evident = {min(other) for other in others if len(other) == 1}
            if len(evident) != 1:
                remedy = "data.text.day_first to true or false"
                raise self._ambiguous(column, values.probe[0].as_py(), "day first or month first", remedy)
            day_first = min(evident)
        if day_first not in orders:
            raise UserError(f"The dates in column {column!r} of {self._name} contradict data.text.day_first. Unset it.")
        return orders[day_first]

    def _warn_unless(self, dates: Reading | None, column: str) -> Reading | None:
        if dates is None:
            log.warning("Column %r of %s is read as text, because not all its dates exist.", column, self._name)
        return dates

    def _warn_of_strays(self, column: str, values: Values) -> None:
        """A few odd cells make a whole column text, which its owner would not expect."""
        strays: set[str] = set()
        others = 0
        for block in values:
            fitting = fits(block, f"{ANY_NUMBER}|{COMMA.pattern}|{cells.EVIDENT_DATES[0].pattern}")
            strays.update(block.filter(pc.invert(fitting))[:4].to_pylist())
            others += fitting.true_count
            if len(strays) > 3:
                return
        if others > 2 * len(strays) > 0 and not any(map(cells.HEX_ID.fullmatch, strays)):
            log.warning(
                "Column %r of %s is read as text because of %r. If that means missing, add it to data.text.nulls.",
                column,
                self._name,
                min(strays)[:60],
            )
