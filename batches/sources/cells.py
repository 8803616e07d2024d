"""Reads numbers, dates and lists from text cells. No function here lets one cell affect how another is read."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.plain import TIMESTAMP, with_values

NULLS = ("NULL", "null", "Null", "(null)", "\\N", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "?")
# These mean a missing value among numbers and dates, but are ordinary values in a column of words.
_DASHES = ("-", "--", "\u2013", "\u2014", ".")
TYPED_NULLS = (*_DASHES, "na", "none", "NONE", "nil", "NAN", "-nan", "missing", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!")

WHOLE = r"[-+]?(?:0|[1-9]\d*)(?:\.0+)?"
ANY_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"
HEX_ID = re.compile(r"(?=.*\d)[0-9a-fA-F]{8,}")
BOOLEAN = r"(?i:true|false)"
_CURRENCY = r"[$€£¥₹]"
_FULL_WIDTH = r"\x{ff0d}?[\x{ff10}-\x{ff19}]+(?:\x{ff0e}[\x{ff10}-\x{ff19}]+)?"
_SPACE = r"[ \x{a0}\x{202f}\x{2009}]"

# A reader converts cells, and returns null for each cell that it cannot read.
Reader = Callable[[pa.Array], pa.Array]


def fits(values: pa.Array, pattern: str) -> pa.Array:
    """Returns whether each cell matches `pattern` in full."""
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def replaced(values: pa.Array, pattern: str, replacement: str) -> pa.Array:
    """Replaces each match of `pattern`. If there is none, the array is not copied."""
    matches = pc.match_substring_regex(values, pattern).true_count
    return pc.replace_substring_regex(values, pattern, replacement) if matches else values


def only(values: pa.Array, kept: pa.Array) -> pa.Array:
    """Returns the values with null wherever `kept` is false."""
    return pc.if_else(kept, values, pa.scalar(None, values.type)) if kept.false_count else values


def masked(values: pa.Array, nulls: Iterable[str]) -> pa.Array:
    """Returns the values with null in place of each empty cell and each spelling in `nulls`."""
    return only(values, pc.invert(pc.is_in(values, pa.array(["", *nulls], values.type))))


def first_fit(values: pa.Array, readers: Iterable[Reader]) -> pa.Array:
    """Reads each cell with the first of `readers` that can read it."""
    result = None
    for read in readers:
        if result is None or result.null_count == len(values):
            result = read(values)
        else:
            result = pc.coalesce(result, read(only(values, pc.is_null(result))))
        if result.null_count == values.null_count:
            break
    return result


@dataclass(frozen=True)
class NumberStyle:
    """Reads numbers that have this decimal mark.

    If `formatted`, they may also have thousands separators, a currency sign or a percent sign.
    """

    mark: str
    formatted: bool = False

    @property
    def _thousands_separator(self) -> str:
        return rf"(?:{',' if self.mark == '.' else '[.]'}|{_SPACE}|['\x{{2019}}])"

    @property
    def pattern(self) -> str:
        mark = re.escape(self.mark)
        whole = r"(?:0|[1-9]\d*)"
        # An exponent with no sign or fraction must be short: 1e5 is a number, but 1234e567 and 89e10234 are hexadecimal
        # IDs.
        bare = rf"(?:{whole}{mark}\d*|{mark}\d+)(?:[eE][-+]?\d+)?|{whole}(?:[eE][-+]\d+)?|[1-9]\d?\d?[eE]\d\d?"
        if not self.formatted:
            return rf"[-+]?(?:{bare}|(?i:inf|infinity))"
        number = rf"(?:{bare}|[1-9]\d?\d?(?:{self._thousands_separator}\d\d\d)+(?:{mark}\d+)?)"
        sign = r"[-+\x{2212}]?"
        amount = rf"{sign}(?:{_CURRENCY}{_SPACE}?{sign})?{number}(?:{_SPACE}?(?:{_CURRENCY}|%))?"
        # Accountants write a negative amount as (5) or 5-, and East Asian keyboards give full-width digits.
        return rf"{amount}|\({amount}\)|{number}-|{_FULL_WIDTH}|[-+]?(?i:inf|infinity)"

    def __call__(self, values: pa.Array) -> pa.Array:
        values = only(values, fits(values, self.pattern))
        if self.formatted:
            values = replaced(values, rf"{self._thousands_separator}|{_CURRENCY}|\)|^\+", "")
            values = replaced(values, r"^[(\x{2212}]+", "-")
            values = replaced(values, "^(.+)-$", r"-\1")
            values = replaced(values, "%", "e-2")
            values = pc.utf8_normalize(values, "NFKC")  # This turns full-width digits into ASCII.
        if self.mark != ".":
            values = pc.replace_substring(values, ",", ".")
        return plain_numbers(values) if self.formatted else values.cast(pa.float64())


def plain_numbers(values: pa.Array) -> pa.Array:
    return only(values, fits(values, ANY_NUMBER)).cast(pa.float64())


POINT = NumberStyle(".")
COMMA = NumberStyle(",")
MARKS = {"point": NumberStyle(".", formatted=True), "comma": NumberStyle(",", formatted=True)}

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<m>(?i:{'|'.join(_MONTHS)}))[A-Za-z]{{0,6}}\.?"
_TIME = (
    r"(?:(?:T|,? +)(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d)(?:[.,](?P<f>\d{1,6})\d*)?)? ?(?P<half>(?i:[ap]m))? ?"
    r"(?:Z|UTC|GMT|(?P<sign>[-+])(?P<zH>\d\d)(?::?(?P<zM>\d\d))?)?)?"
)


def instants(year: np.ndarray, month: np.ndarray, day: np.ndarray, *clock: np.ndarray) -> np.ma.MaskedArray:
    """Returns seconds since 1970, masked where the parts make no real time.

    `clock` holds hours, minutes and seconds, or the first few of these.
    """
    year = np.where(year < 100, year + np.where(year < 70, 2000, 1900), year)
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    seconds = days.astype(np.int64) * 86400
    real = (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    for part, unit, limit in zip(clock, (3600, 60, 1), (24, 60, 60), strict=False):
        seconds = seconds + part * unit
        real = real & (part < limit)
    return np.ma.array(seconds, mask=~real)


@dataclass(frozen=True)
class DateStyle:
    """Reads dates as UTC timestamps. `date` is a pattern with the groups y, m and d, and a time may follow it.

    A time without a zone counts as UTC.
    """

    date: str

    def __call__(self, values: pa.Array) -> pa.Array:
        fitting = fits(values, self.date + _TIME).fill_null(False)
        if not fitting.true_count:
            return pa.nulls(len(values), TIMESTAMP)
        parts = pc.extract_regex(values.filter(fitting), f"^{self.date}{_TIME}$")

        def number(name: str) -> np.ndarray:
            text = pc.ascii_lower(parts.field(name))
            if name == "m" and _MONTH in self.date:
                return pc.index_in(text, pa.array(_MONTHS)).to_numpy() + 1
            digits = pc.ascii_rpad(text, 6, "0") if name == "f" else pc.ascii_lpad(text, 1, "0")
            return digits.cast(pa.int64()).to_numpy()

        am_pm = pc.ascii_lower(parts.field("half")).to_numpy(zero_copy_only=False)
        hour = np.where(am_pm == "", number("H"), number("H") % 12 + np.where(am_pm == "pm", 12, 0))
        seconds = instants(number("y"), number("m"), number("d"), hour, number("M"), number("S"))
        zone_sign = np.where(parts.field("sign").to_numpy(zero_copy_only=False) == "-", -1, 1)
        zone_seconds = zone_sign * (3600 * number("zH") + 60 * number("zM"))
        micros = (seconds - zone_seconds) * 10**6 + number("f")
        return pc.replace_with_mask(pa.nulls(len(values), TIMESTAMP), fitting, pa.array(micros).cast(TIMESTAMP))


ISO_DATE = DateStyle(r"(?P<y>\d{4})-(?P<m>\d\d?)-(?P<d>\d\d?)")
# In these styles the day cannot be mistaken for the month.
UNAMBIGUOUS_DATES = (
    ISO_DATE,
    DateStyle(r"(?P<y>[12]\d\d\d)/(?P<m>\d\d?)/(?P<d>\d\d?)"),
    DateStyle(r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>(?:19|20)\d\d)"),
    DateStyle(rf"(?P<d>\d\d?)[ -]{_MONTH}[ -](?P<y>\d{{4}}|\d\d)"),
    DateStyle(rf"{_MONTH} (?P<d>\d\d?),? (?P<y>\d{{4}})"),
)


def _date_reader(first: str, second: str) -> Reader:
    """Returns a reader of dates such as 01/02/2024, in which the groups `first` and `second` come before the year."""
    long = DateStyle(rf"(?P<{first}>\d\d?)[/-](?P<{second}>\d\d?)[/-](?P<y>[12]\d\d\d)")
    short = DateStyle(rf"(?P<{first}>\d\d?)/(?P<{second}>\d\d?)/(?P<y>\d\d)")
    return lambda values: first_fit(values, (long, short))


ORDERS = {True: _date_reader("d", "m"), False: _date_reader("m", "d")}  # The key says whether the day comes first.

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_BARE = r"""[^\[\]{},"']"""
BRACKETED = rf"\((?:-?[\d.]+, ?)+(?:-?[\d.]+)?\)|\(\)|\[(?:{_QUOTED}|{_BARE}|,)*\]|\{{(?:{_QUOTED}|[^\[\]{{}}:\"'])*\}}"
_ITEM = re.compile(rf"""{_QUOTED}|[^\s,"'][^,"']*""")
# These are the separators of list items, each with a pattern for one item. The patterns refuse spaces next to a
# separator, so that prose is not taken for a list.
ITEM_MARKS = {mark: rf"[^\x{{{ord(mark):x}}}]*" for mark in "\x01\x02\x03\x04\x05\x06\x1c\x1d\x1e\x1f"}
ITEM_MARKS |= {"|": r"[^|\s](?:[^|]*[^|\s])?", "^": r"[^^\s]+", ";": r"[^;=\s](?:[^;=]*[^;=\s])?", ",": r"[^,=\s/]+"}


def unbracketed(values: pa.Array) -> pa.Array:
    """Reads cells that hold lists as JSON, Python, NumPy or SQL write them. Other cells become null."""
    if not pc.match_substring_regex(values, r"^[\[({]").true_count:
        return pa.nulls(len(values), pa.list_(values.type))
    values = only(values, fits(values, BRACKETED))
    values = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(values, 1, -1))
    values = replaced(values, r"np\.\w+\(([^()]*)\)", r"\1")  # A list of NumPy scalars prints as [np.int64(1)].
    quoted = only(values, pc.match_substring_regex(values, "[\"']"))
    spaced = fits(values, r"(?:[-+\d.eE\s]|nan|inf)*")
    lists = split(pc.if_else(spaced, replaced(values, r"\s+", ","), values), ",")
    if quoted.null_count == len(quoted):
        return lists
    items = [cell and [_unquoted(item) for item in _ITEM.findall(cell)] for cell in quoted.to_pylist()]
    return pc.coalesce(pa.array(items, lists.type), lists)


def split(values: pa.Array, separator: str) -> pa.Array:
    values = pc.utf8_rtrim(values, separator)
    lists = pc.utf8_split_whitespace(values) if separator == " " else pc.split_pattern(values, separator)
    lists = pc.if_else(pc.equal(values, ""), pa.scalar([], lists.type), lists)
    return with_values(lists, pc.utf8_trim_whitespace(lists.flatten()))


def _unquoted(item: str) -> str:
    if item[0] not in "\"'":
        return item.strip()
    try:
        return json.loads(item).encode().decode() if "\\" in item else item[1:-1]
    except ValueError:
        return re.sub(r"\\(.)", r"\1", item[1:-1])
