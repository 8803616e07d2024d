"""Questions about all the values of one column of text, and the readings that need nothing else."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources import cells
from jagline.batches.sources.cells import NumberStyle, fits, masked
from jagline.batches.sources.plain import TIMESTAMP

Convert = Callable[[pa.Array], pa.Array]
# Yields a column's cells block by block, as often as asked. Repeats may be left out.
Blocks = Callable[[], Iterable[pa.Array]]

POINT, COMMA = NumberStyle("."), NumberStyle(",")
DRESSED_POINT, DRESSED_COMMA = NumberStyle(".", dressed=True), NumberStyle(",", dressed=True)
ANY_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Fewer cells with a separator than this are strays in a column of words, such as "AC|DC".
_LIST_SHARE = 0.02
_PROBE = 16


@dataclass(frozen=True)
class Reading:
    type: pa.DataType
    convert: Convert


class Values:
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


def plain_reading(
    values: Values, decimal: str | None = None, check_floats: Callable[[Values], None] | None = None
) -> Reading | None:
    """Integers, floats and booleans as programs write them."""
    whole = values.all_fit(cells.WHOLE)
    if whole and (not values.example(r"\.") or values.example(r"\d{16}")):
        signed, unsigned = (functools.partial(cells.integers, kind=kind) for kind in (pa.int64(), pa.uint64()))
        return values.reading(pa.int64(), signed) or values.reading(pa.uint64(), unsigned)
    if values.all_fit(POINT.pattern):
        if decimal == "comma" and values.all_fit(DRESSED_COMMA.pattern):
            return None
        if check_floats and values.example(r"\."):
            check_floats(values)
        return values.reading(pa.float64(), POINT)
    return values.reading(pa.bool_(), cells.booleans) if values.all_fit(cells.BOOLEAN) else None


def date_orders(values: Values) -> dict[bool, Reading]:
    """The readings that fit dates such as 01/02/2024, by whether the day comes first."""
    for styles in cells.TWO_WAY_DATES:
        if len(values.probe) and values.all_fit(styles[0].pattern):
            readings = {style is styles[0]: values.reading(TIMESTAMP, style) for style in styles}
            return {day_first: reading for day_first, reading in readings.items() if reading}
    return {}


def likeliest_separator(values: Values) -> str | None:
    """For cells that are known to be lists, however few and short. None if they are bracketed."""
    if values.all_fit(cells.BRACKETED):
        return None
    return list_separator(values) or ("|" if values.example(r"\|") or not values.example(";") else ";")


def list_separator(values: Values) -> str | None:
    """What stands between the items, if the cells are evidently lists. Prose has spaces around its punctuation."""
    if not values.example("[|;, ]"):
        return None
    number = rf"(?:{ANY_NUMBER}|nan|NaN)"
    for separator, word in (("|", r"[^|\s](?:[^|]*[^|\s])?"), (";", r"[^;=\s](?:[^;=]*[^;=\s])?"), (",", r"[^,=\s/]+")):
        counts = [(pc.match_substring(block, separator).true_count, len(block)) for block in values]
        marked, total = sum(count for count, _ in counts), sum(size for _, size in counts)
        if marked and values.all_fit(rf"{number}(?: ?[{separator}] ?{number})*[{separator}]?"):
            return separator
        if marked and marked >= _LIST_SHARE * total and values.all_fit(rf"{word}(?:[{separator}]{word})*"):
            return separator
    unpadded = r"-?(?:0|[1-9]\d*)(?:\.\d*)?(?:[eE][-+]\d+)?"  # telephone numbers have spaces too
    return " " if values.all_fit(rf"{unpadded}(?: +{unpadded})*") and values.example(" ") else None
