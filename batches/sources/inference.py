"""Decides what a column of text cells holds, from every one of its values."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources import cells
from jagline.batches.sources.cells import NumberStyle, fits, masked
from jagline.batches.sources.plain import TIMESTAMP, UNTYPED, with_values
from jagline.configs.errors import UserError
from jagline.configs.section import matches, matching
from jagline.configs.text import TextConfig

log = logging.getLogger("jagline")

Convert = Callable[[pa.Array], pa.Array]
# Yields a column's cells block by block, as often as asked. Repeats may be left out.
Blocks = Callable[[], Iterable[pa.Array]]

_POINT, _COMMA = NumberStyle("."), NumberStyle(",")
_DRESSED_POINT, _DRESSED_COMMA = NumberStyle(".", dressed=True), NumberStyle(",", dressed=True)
_ANY_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ID_PAIR = r"\d+(?:,[1-9]\d*|,0)?"
# Fewer cells with a separator than this are strays in a column of words, such as "AC|DC".
_LIST_SHARE = 0.02
_PROBE = 16


@dataclass(frozen=True)
class Reading:
    type: pa.DataType
    convert: Convert


class _Values:
    """The values of a column that are not missing. Each question stops at the first block that answers it."""

    def __init__(self, blocks: Blocks, nulls: pa.Array) -> None:
        self.blocks, self.nulls = blocks, nulls
        self.probe = next(iter(self), pa.array([], pa.string()))[:_PROBE]

    def __iter__(self) -> Iterator[pa.Array]:
        present = (masked(block, self.nulls).drop_null() for block in self.blocks())
        return (block for block in present if len(block))

    def all_fit(self, pattern: str) -> bool:
        return not fits(self.probe, pattern).false_count and not any(fits(block, pattern).false_count for block in self)

    def example(self, pattern: str) -> str | None:
        found = (block.filter(pc.match_substring_regex(block, pattern)) for block in self)
        return next((block[0].as_py() for block in found if len(block)), None)

    def reading(self, kind: pa.DataType, convert: Convert) -> Reading | None:
        """`convert` as a reading, if every value survives it."""
        try:
            for block in self:
                convert(block)
        except pa.ArrowInvalid:
            return None
        nulls = self.nulls
        return Reading(kind, lambda block: convert(masked(block, nulls)))


class Inference:
    """Reads the columns of one source, which tell about each other: they share one decimal mark and one date order."""

    def __init__(
        self, name: str, columns: Mapping[str, Blocks], config: TextConfig, text_columns: Iterable[str], separator: str
    ) -> None:
        self._name, self._columns, self._config, self._separator = name, columns, config, separator
        self._text_columns = {column.casefold() for column in text_columns}
        given = config.nulls
        self._nulls = pa.array(["", *(cells.NULLS if given is None else given)])
        self._typed_nulls = pa.array(["", *cells.NULLS, *cells.TYPED_NULLS, *(given or ())])

    def reading(self, column: str) -> Reading:
        blocks = self._columns[column]
        words = _Values(blocks, self._nulls)
        if any(matches(pattern, column) for pattern in self._config.strings):
            return self._text()
        if patterns := matching(self._config.lists, column):
            bracketed = words.all_fit(cells.BRACKETED)
            return self._lists(column, words, None if bracketed else self._config.lists[patterns[-1]])
        is_text = column.casefold() in self._text_columns
        if not len(words.probe):
            return self._text() if is_text else Reading(UNTYPED, lambda block: pa.nulls(len(block), UNTYPED))
        typed = _Values(blocks, self._typed_nulls)
        if typed.all_fit(rf"{cells.WHOLE}|\d\.?\d*[eE]\+\d\d") and typed.example(r"\d{17}$"):
            if rounded := typed.example("[eE]"):  # floats would merge the intact long IDs too
                log.warning("Column %r of %s has long IDs, and %r is a rounded one.", column, self._name, rounded)
            is_text = is_text or bool(rounded)
        if not is_text and len(typed.probe):
            found = _plain_reading(typed, self._config.decimal, self._check_points(column))
            if found := found or self._local_numbers(column, typed) or self._dates(column, typed):
                return found
        if words.all_fit(cells.BRACKETED):
            return self._lists(column, words, None)
        if separator := _list_separator(words):
            log.info(
                "Column %r of %s holds lists split at %r, unless data.text.strings names it.",
                column,
                self._name,
                separator,
            )
            return self._lists(column, words, separator)
        if not is_text:
            self._warn_of_strays(column, typed)
        if self._config.nulls is None and (word := _Values(blocks, self._nulls[:1]).example("^(?:NA|None)$")):
            log.info(
                "In column %r of %s, %r counts as missing; data.text.nulls changes that.", column, self._name, word
            )
        return self._text()

    def _text(self) -> Reading:
        return Reading(pa.string(), functools.partial(masked, nulls=self._nulls))

    def _lists(self, column: str, words: _Values, separator: str | None) -> Reading:
        def item_blocks() -> Iterator[pa.Array]:
            return (pc.unique(cells.split_lists(block, separator).flatten()) for block in words)

        items, nulls = _Values(item_blocks, self._typed_nulls), self._nulls
        typed = column.casefold() not in self._text_columns and (
            len(items.probe) or not _Values(item_blocks, nulls).probe
        )
        item = (_plain_reading(items) if typed else None) or self._text()

        def convert(block: pa.Array) -> pa.Array:
            lists = cells.split_lists(masked(block, nulls), separator)
            return with_values(lists, item.convert(lists.flatten()))

        return Reading(pa.list_(item.type), convert)

    def _ambiguous(self, column: str, example: str | None, meanings: str, remedy: str) -> UserError:
        return UserError(
            f"Column {column!r} of {self._name} has {example!r}, which may be {meanings}, and no other value tells "
            f"which. Set {remedy}, or keep the column as text with data.text.strings."
        )

    def _check_points(self, column: str) -> Callable[[_Values], None]:
        def check(values: _Values) -> None:
            if self._config.decimal is None and values.all_fit(_DRESSED_COMMA.pattern) and self._marks == {"comma"}:
                remedy = "data.text.decimal to point or comma"
                raise self._ambiguous(column, values.example(r"\."), "a fraction or a number of thousands", remedy)

        return check

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        marks = set()
        for blocks in self._columns.values():
            values = _Values(blocks, self._typed_nulls)
            point, comma = values.all_fit(_DRESSED_POINT.pattern), values.all_fit(_DRESSED_COMMA.pattern)
            if comma and self._separator != ";" and values.all_fit(_ID_PAIR):
                continue
            if point != comma and values.example(r"\." if point else ","):
                marks.add("point" if point else "comma")
        return marks

    def _local_numbers(self, column: str, values: _Values) -> Reading | None:
        """Numbers with a decimal comma, thousands marks or a unit."""
        point, comma = values.all_fit(_DRESSED_POINT.pattern), values.all_fit(_DRESSED_COMMA.pattern)
        mark = self._config.decimal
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
                remedy = "data.text.lists for a list or data.text.decimal=comma for a number"
                raise self._ambiguous(column, example, "a fraction or a list of two IDs", remedy)
        if mark == "comma" or (mark is None and not point):
            style = _COMMA if values.all_fit(_COMMA.pattern) else _DRESSED_COMMA
            return values.reading(pa.float64(), style) if comma else None
        if point and values.all_fit(r"[^.]*") and values.example(r"(?:\d\D?){16}"):
            return None  # too many digits for a float: a long ID or a list, not an amount
        return values.reading(pa.float64(), _DRESSED_POINT) if point else None

    def _dates(self, column: str, values: _Values) -> Reading | None:
        for style in cells.EVIDENT_DATES:
            if values.all_fit(style.pattern):
                return self._warn_unless(values.reading(TIMESTAMP, style), column)
        orders = _date_orders(values)
        if len(orders) < 2 and self._config.day_first is None:
            return next(iter(orders.values()), None)
        if not orders:
            return None
        day_first = self._config.day_first
        if day_first is None:
            others = (_date_orders(_Values(blocks, self._typed_nulls)) for blocks in self._columns.values())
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

    def _warn_of_strays(self, column: str, values: _Values) -> None:
        """A few odd cells make a whole column text, which its owner would not expect."""
        strays: set[str] = set()
        others = 0
        for block in values:
            fitting = fits(block, f"{_ANY_NUMBER}|{_COMMA.pattern}|{cells.EVIDENT_DATES[0].pattern}")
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


def _plain_reading(
    values: _Values, decimal: str | None = None, check_floats: Callable[[_Values], None] | None = None
) -> Reading | None:
    """Integers, floats and booleans as programs write them."""
    whole = values.all_fit(cells.WHOLE)
    if whole and (not values.example(r"\.") or values.example(r"\d{16}")):
        signed, unsigned = (functools.partial(cells.integers, kind=kind) for kind in (pa.int64(), pa.uint64()))
        return values.reading(pa.int64(), signed) or values.reading(pa.uint64(), unsigned)
    if values.all_fit(_POINT.pattern):
        if decimal == "comma" and values.all_fit(_DRESSED_COMMA.pattern):
            return None
        if check_floats and values.example(r"\."):
            check_floats(values)
        return values.reading(pa.float64(), _POINT)
    return values.reading(pa.bool_(), cells.booleans) if values.all_fit(cells.BOOLEAN) else None


def _date_orders(values: _Values) -> dict[bool, Reading]:
    """The readings that fit dates such as 01/02/2024, by whether the day comes first."""
    for styles in cells.TWO_WAY_DATES:
        if len(values.probe) and values.all_fit(styles[0].pattern):
            readings = {style is styles[0]: values.reading(TIMESTAMP, style) for style in styles}
            return {day_first: reading for day_first, reading in readings.items() if reading}
    return {}


def _list_separator(values: _Values) -> str | None:
    """What stands between the items, if the cells are evidently lists. Prose has spaces around its punctuation."""
    if not values.example("[|;, ]"):
        return None
    number = rf"(?:{_ANY_NUMBER}|nan|NaN)"
    for separator, word in (("|", r"[^|\s](?:[^|]*[^|\s])?"), (";", r"[^;=\s](?:[^;=]*[^;=\s])?"), (",", r"[^,=\s/]+")):
        counts = [(pc.match_substring(block, separator).true_count, len(block)) for block in values]
        marked, total = sum(count for count, _ in counts), sum(size for _, size in counts)
        if marked and values.all_fit(rf"{number}(?: ?[{separator}] ?{number})*"):
            return separator
        if marked and marked >= _LIST_SHARE * total and values.all_fit(rf"{word}(?:[{separator}]{word})*"):
            return separator
    unpadded = r"-?(?:0|[1-9]\d*)(?:\.\d*)?(?:[eE][-+]\d+)?"  # telephone numbers have spaces too
    return " " if values.all_fit(rf"{unpadded}(?: +{unpadded})*") and values.example(" ") else None
