"""The spellings of values in text cells, and how each becomes a typed Arrow array."""

import json
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.plain import TIMESTAMP, with_values

NULLS = ("NULL", "null", "Null", "(null)", "\\N", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "?")
# Missing among numbers and dates, but a value like any other among words.
_DASHES = ("-", "--", "\u2013", "\u2014", ".")
TYPED_NULLS = (*_DASHES, "na", "none", "NONE", "nil", "NAN", "-nan", "missing", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!")

WHOLE = r"[-+]?(?:0|[1-9]\d*)(?:\.0+)?"
HEX_ID = re.compile(r"(?=.*\d)[0-9a-fA-F]{8,}")
BOOLEAN = r"(?i:true|false)"
_CURRENCY = r"[$€£¥₹]"
_FULL_WIDTH = r"\x{ff0d}?[\x{ff10}-\x{ff19}]+(?:\x{ff0e}[\x{ff10}-\x{ff19}]+)?"
_SPACE = r"[ \x{a0}\x{202f}\x{2009}]"


def fits(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def replaced(values: pa.Array, pattern: str, replacement: str) -> pa.Array:
    found = pc.any(pc.match_substring_regex(values, pattern)).as_py()
    return pc.replace_substring_regex(values, pattern, replacement) if found else values


def masked(values: pa.Array, nulls: pa.Array) -> pa.Array:
    missing = pc.is_in(values, nulls)
    return pc.if_else(missing, pa.scalar(None, values.type), values) if missing.true_count else values


def integers(values: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        return replaced(values, r"^\+|\.0+$", "").cast(kind)


def booleans(values: pa.Array) -> pa.Array:
    return pc.equal(pc.ascii_lower(values), "true")


@dataclass(frozen=True)
class NumberStyle:
    """Numbers with this decimal mark. If `dressed`, also with thousands marks, a currency sign or a percent sign."""

    mark: str
    dressed: bool = False

    @property
    def _group(self) -> str:
        return rf"(?:{',' if self.mark == '.' else '[.]'}|{_SPACE}|['\x{{2019}}])"

    @property
    def pattern(self) -> str:
        mark, whole = re.escape(self.mark), r"(?:0|[1-9]\d*)"
        # A bare exponent is short: 1e5 is a number, but 1234e567 and 89e10234 are hexadecimal IDs.
        bare = rf"(?:{whole}{mark}\d*|{mark}\d+)(?:[eE][-+]?\d+)?|{whole}(?:[eE][-+]\d+)?|[1-9]\d?\d?[eE]\d\d?"
        if not self.dressed:
            return rf"[-+]?(?:{bare}|(?i:inf|infinity))"
        number = rf"(?:{bare}|[1-9]\d?\d?(?:{self._group}\d\d\d)+(?:{mark}\d+)?)"
        sign = r"[-+\x{2212}]?"
        amount = rf"{sign}(?:{_CURRENCY}{_SPACE}?{sign})?{number}(?:{_SPACE}?(?:{_CURRENCY}|%))?"
        # Accountants write a negative amount as (5) or 5-, and East Asian keyboards give full-width digits.
        return rf"{amount}|\({amount}\)|{number}-|{_FULL_WIDTH}"

    def __call__(self, values: pa.Array) -> pa.Array:
        if self.dressed:
            values = replaced(values, rf"{self._group}|{_CURRENCY}|[)+]", "")
            values = replaced(replaced(values, r"^[(\x{2212}]+", "-"), "^(.+)-$", r"-\1")
            values = pc.utf8_normalize(replaced(values, "%", "e-2"), "NFKC")
        return (values if self.mark == "." else pc.replace_substring(values, ",", ".")).cast(pa.float64())


_TIME = r"(?:(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?i:[ap]m)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?i:{'|'.join(_MONTHS)})[A-Za-z]{{0,6}}\.?"


@dataclass(frozen=True)
class DateStyle:
    """Dates whose three parts are the groups of `date`. `order` puts those as year, month and day."""

    date: str
    order: str

    @property
    def pattern(self) -> str:
        return self.date + _TIME

    def __call__(self, values: pa.Array) -> pa.Array:
        """UTC instants. A time without a zone counts as UTC."""
        try:
            return values.cast(TIMESTAMP)
        except pa.ArrowInvalid:
            pass
        values = replaced(values, "^" + self.date, self.order)
        if _MONTH in self.date:
            for number, month in enumerate(_MONTHS, 1):
                values = replaced(values, rf"-(?i:{month})[A-Za-z]*\.?-", f"-{number}-")
        afternoon, morning = (pc.match_substring_regex(values, rf"(?i){half}m") for half in "pa")
        twelve = pc.match_substring_regex(values, r"[T ]12:")
        for pattern, replacement in _TOWARDS_ISO:
            values = replaced(values, pattern, replacement)
        instants = values.cast(pa.timestamp("us", "UTC")).cast(pa.int64())
        later, earlier = pc.and_not(afternoon, twelve).cast(pa.int64()), pc.and_(morning, twelve).cast(pa.int64())
        return pc.add(instants, pc.multiply(pc.subtract(later, earlier), 12 * 3600 * 10**6)).cast(TIMESTAMP)


_TOWARDS_ISO = (
    (r"^([0-6]\d)-", r"20\1-"),
    (r"^(\d\d)-", r"19\1-"),
    (r"^(\d+)-(\d)-", r"\1-0\2-"),
    (r"^(\d+-\d+)-(\d)(\D|$)", r"\1-0\2\3"),
    (r"^(.{10})$", r"\1T00:00"),
    (r"^(.{10}),? +", r"\1T"),
    (r"T(\d):", r"T0\1:"),
    (r"(?i) |[ap]m|UTC|GMT", ""),
    (r"[.,](\d{1,6})\d*", r".\1"),
    (r"(T[\d:.]+)$", r"\1Z"),
)
_NUMERIC_DATE = r"(\d\d?)[/-](\d\d?)[/-]([12]\d\d\d)"
_SHORT_DATE = r"(\d\d?)/(\d\d?)/(\d\d)"
EVIDENT_DATES = (
    DateStyle(r"(\d\d\d\d)-(\d\d?)-(\d\d?)", r"\1-\2-\3"),
    DateStyle(r"([12]\d\d\d)/(\d\d?)/(\d\d?)", r"\1-\2-\3"),
    DateStyle(r"(\d\d?)\.(\d\d?)\.((?:19|20)\d\d)", r"\3-\2-\1"),
    DateStyle(rf"(\d\d?)[ -]({_MONTH})[ -](\d\d\d\d|\d\d)", r"\3-\2-\1"),
    DateStyle(rf"({_MONTH}) (\d\d?),? (\d\d\d\d)", r"\3-\1-\2"),
)
# Each pair reads the same cells day first and month first.
TWO_WAY_DATES = tuple(
    (DateStyle(date, r"\3-\2-\1"), DateStyle(date, r"\3-\1-\2")) for date in (_NUMERIC_DATE, _SHORT_DATE)
)

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_BARE = r"""[^\[\]{},"']"""
BRACKETED = rf"\((?:-?[\d.]+, ?)+(?:-?[\d.]+)?\)|\(\)|\[(?:{_QUOTED}|{_BARE}|,)*\]|\{{(?:{_QUOTED}|[^\[\]{{}}:\"'])*\}}"
_ITEM = re.compile(rf"""{_QUOTED}|[^\s,"'][^,"']*""")


def split_lists(values: pa.Array, separator: str | None) -> pa.Array:
    """Lists of trimmed strings. With no separator the cells are bracketed, as in JSON, Python, NumPy and SQL."""
    if separator is None:
        values = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(values, 1, -1))
        values = replaced(values, r"np\.\w+\(([^()]*)\)", r"\1")  # a list of NumPy scalars prints as [np.int64(1)]
        if pc.any(pc.match_substring_regex(values, "[\"']")).as_py():
            return pa.array([_quoted_items(cell) for cell in values.to_pylist()], pa.list_(pa.string()))
        spaced = fits(values, r"[-+\d.eE\s]*|(?:[-+\d.eE\s]|nan|inf)*")
        values = pc.if_else(spaced, replaced(values, r"\s+", ","), values)
    values = pc.utf8_rtrim(values, separator or ",")
    lists = pc.utf8_split_whitespace(values) if separator == " " else pc.split_pattern(values, separator or ",")
    lists = pc.if_else(pc.equal(values, ""), pa.scalar([], lists.type), lists)
    return with_values(lists, pc.utf8_trim_whitespace(lists.flatten()))


def _quoted_items(cell: str | None) -> list[str] | None:
    return None if cell is None else [_unquoted(item) for item in _ITEM.findall(cell)]


def _unquoted(item: str) -> str:
    if item[0] not in "\"'":
        return item.strip()
    if "\\" not in item:
        return item[1:-1]
    try:
        return json.loads(item).encode().decode()
    except ValueError:
        return re.sub(r"\\(.)", r"\1", item[1:-1])
