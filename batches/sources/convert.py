"""Converts values from any file, frame or request by their column's rule. No value affects how another is read."""

import datetime
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import BadValueError, is_binary, is_list, is_text, row_of_entry, seconds
from jagline.batches.sources import cells
from jagline.batches.sources.cells import Reader, first_fit, fits, only, replaced
from jagline.batches.sources.plain import TIMESTAMP, with_values
from jagline.configs.contract import ColumnRule, Packing

PACKINGS: tuple[Packing, ...] = get_args(Packing)
# Up to this many cells, checking them in Python is faster than starting Arrow's kernels.
_FEW_CELLS = 32


def convert(values: pa.Array, rule: ColumnRule) -> pa.Array:
    """Converts plain values to what the encoders need. The result's type depends only on their type and the rule.

    Integer IDs that come as text stay text, spelled as the integer would be, so a word among them is just another ID.
    """
    if isinstance(values, pa.DictionaryArray):
        return _from_dictionary(values, rule)
    if rule.listed and not is_list(values.type):
        values = as_lists(values, rule)
    if not is_list(values.type):
        values = _convert_scalars(values, rule)
        return values.fill_null(0) if rule.absent == "zero" and values.null_count else values
    entries = values.flatten()
    try:
        items = convert(entries, rule.replace(listed=None, decimal="point"))
    except BadValueError as error:
        error.row = row_of_entry(error.row, values.value_lengths().fill_null(0).to_numpy())
        raise
    return values if items is entries else with_values(values, items)


def cleaned(text: pa.Array, rule: ColumnRule) -> pa.Array:
    """Returns the cells trimmed, with null for those that spell a missing value."""
    nulls: Sequence[str] = cells.NULLS if rule.nulls is None else rule.nulls
    if rule.type != "text" or rule.use != "id":
        nulls = (*nulls, *cells.NULLS, *cells.TYPED_NULLS)
    if len(text) <= _FEW_CELLS and all(
        cell and cell == cell.strip() and cell not in nulls for cell in text.to_pylist()
    ):
        return text
    return cells.masked(text if rule.padded else pc.utf8_trim_whitespace(text), nulls)


def numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Reads numbers in any style. `decimal` is the mark to assume for a cell that can be read in two ways."""
    readers: list[Reader] = [_two_way_reader(cells.MARKS, decimal), cells.plain_numbers]
    if decimal != "comma":
        readers.insert(0, cells.POINT)
    return first_fit(text, readers)


def dates(text: pa.Array, day_first: bool | None) -> pa.Array:
    return first_fit(text, [*cells.UNAMBIGUOUS_DATES, _two_way_reader(cells.ORDERS, day_first)])


def unpacked(values: np.ndarray, packing: str) -> np.ma.MaskedArray:
    """Returns seconds since 1970 for integers such as 25031114, masked where they spell no time in this packing."""
    fitting = (values < 10 ** len(packing)) & (values >= 10 ** (len(packing) - 2))
    rest = np.where(fitting, values, 0).astype(np.int64)
    parts: list[np.ndarray] = []
    for _ in range(len(packing.lstrip("Y")) // 2):
        rest, part = np.divmod(rest, 100)
        parts.insert(0, part)
    if packing.startswith("YYYY"):
        fitting &= (rest >= 1900) & (rest < 2100)
    return np.ma.masked_where(~fitting, cells.instants(rest, *parts))


def _two_way_reader(readers: Mapping[Any, Reader], preferred: Any) -> Reader:
    """Combines two readers. A cell that both can read goes to the `preferred` one.

    With no preference, such a cell is read only if both agree on it.
    """

    def read(text: pa.Array) -> pa.Array:
        if preferred is not None:
            return first_fit(text, [readers[key] for key in sorted(readers, key=lambda key: key != preferred)])
        first, second = (reader(text) for reader in readers.values())
        return only(pc.coalesce(first, second), pc.equal(first, second).fill_null(True))

    return read


def _from_dictionary(values: pa.DictionaryArray, rule: ColumnRule) -> pa.Array:
    if rule.type != "text" or rule.use != "id" or rule.listed:
        return convert(values.dictionary_decode(), rule)
    distinct = convert(values.dictionary, rule)
    indices = only(values.indices, distinct.is_valid().take(values.indices)) if distinct.null_count else values.indices
    return pa.DictionaryArray.from_arrays(indices, distinct.fill_null(""), safe=False)


def _convert_scalars(values: pa.Array, rule: ColumnRule) -> pa.Array:
    timed = rule.use == "time" or rule.type == "time"
    if not is_text(values.type):
        if rule.type == "text" and rule.use == "id":
            return _text_ids(values)
        if rule.use == "time" and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            return _from_packed(values, rule)
        return _rounded(values, rule)
    if is_binary(values.type):
        if rule.type == "text" and rule.use == "id" and not rule.listed:
            return _binary_ids(values, rule)
        values = _as_text(values)
    text = cleaned(values, rule)
    if timed:
        return _checked(text, _times(text, rule), "a time. Write ISO 8601, or seconds since 1970", "day_first", rule)
    if rule.use == "number":
        return _rounded(_checked(text, _floats(text, rule), "a number", "decimal", rule), rule)
    if rule.type == "text":
        return text
    return _float_ids(text, rule) if rule.type == "float" else _integer_ids(text, rule)


def _text_ids(values: pa.Array) -> pa.Array:
    """Converts typed values to IDs as a text file would spell them.

    A library may have parsed a few cells of a column of words as numbers, booleans or dates.
    """
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    if pa.types.is_timestamp(values.type):
        return replaced(values.cast(pa.string()), r"( 00:00:00)?\.0+$", "")
    if not pa.types.is_floating(values.type):
        return values
    return pc.coalesce(
        _whole_numbers(values).cast(pa.string()), only(values, pc.invert(pc.is_nan(values))).cast(pa.string())
    )


def _whole_numbers(values: pa.Array) -> pa.Array:
    """Returns floats as integers, with null for those that have a fraction or are too large to be exact."""
    whole = pc.and_(pc.equal(pc.trunc(values), values), pc.less(pc.abs(values), 2.0**53))
    return only(values, whole).cast(pa.int64())


def _as_text(values: pa.Array) -> pa.Array:
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell and cell.decode(errors="replace") for cell in values.to_pylist()], pa.string())


def _binary_ids(values: pa.Array, rule: ColumnRule) -> pa.Array:
    """Cleans the cells that are valid UTF-8. Other bytes, such as those of a UUID, stay as they are."""
    text = _as_text(values)
    intact = pc.equal(text.cast(values.type), values)
    return pc.if_else(intact, cleaned(text, rule).cast(values.type), values)


def _rounded(values: pa.Array, rule: ColumnRule) -> pa.Array:
    return values.cast(pa.float32(), safe=False) if rule.float32 and values.type in ("int64", "double") else values


def _checked(text: pa.Array, parsed: pa.Array, meaning: str, key: str, rule: ColumnRule) -> pa.Array:
    """Returns `parsed`, or raises for the first cell that it has left null.

    `key` is the setting, `day_first` or `decimal`, that would decide a cell which can be read in two ways.
    """
    if parsed.null_count == text.null_count:
        return parsed
    row = pc.index(pc.and_(text.is_valid(), parsed.is_null()), True).as_py()
    cell = text[row : row + 1]
    with_setting = dates(cell, True) if key == "day_first" else numbers(cell, "point")
    if with_setting.null_count or getattr(rule, key):
        raise BadValueError(f"{cell[0].as_py()!r:.60} is not {meaning}.", row)
    raise BadValueError(
        f"{cell[0].as_py()!r} can be read in two ways, and training met neither. Write it as "
        f"{'ISO 8601' if key == 'day_first' else 'a plain number'}, or set data.text.{key}.",
        row,
    )


def _booleans(text: pa.Array) -> pa.Array:
    return pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"], text.type)).cast(pa.float64())


def _probed_cast(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts the cells. A cast that fails is slow, so it is tried on a few of them first."""
    text[:_FEW_CELLS].cast(kind)
    return text.cast(kind)


def _floats(text: pa.Array, rule: ColumnRule) -> pa.Array:
    if rule.decimal != "comma":
        with suppress(pa.ArrowInvalid):
            return _probed_cast(text, pa.float64())
    return first_fit(text, [lambda rest: numbers(rest, rule.decimal), _booleans])


def _integer_ids(text: pa.Array, rule: ColumnRule) -> pa.Array:
    """Respells each whole number as a plain integer, such as `7.0` as `7`. Other cells stay as they are."""
    with suppress(pa.ArrowInvalid):
        if all(part.cast(pa.int64()).cast(text.type).equals(part) for part in (text[:_FEW_CELLS], text)):
            return text

    def exact(rest: pa.Array) -> pa.Array:
        rest = only(rest, fits(rest, r"[-+]?\d+(?:[.,]0{1,2}|[.,]0{4,})?|[-+]?(?:0|\d{4,})[.,]000"))
        return replaced(replaced(rest, r"^\+|[.,]0+$", ""), r"^(-?)0+(\d)", r"\1\2")

    def through_floats(rest: pa.Array) -> pa.Array:
        plain = cells.COMMA if rule.decimal == "comma" else cells.POINT
        values = first_fit(rest, [_booleans, plain, _two_way_reader(cells.MARKS, rule.decimal)])
        return _whole_numbers(values).cast(text.type)

    return first_fit(text, [exact, through_floats, lambda rest: rest])


def _float_ids(text: pa.Array, rule: ColumnRule) -> pa.Array:
    def words(rest: pa.Array) -> pa.Array:
        """Hashes each word to a large negative fraction, which no real ID is likely to equal."""
        hashes = [cell and -(2.0**33) - zlib.crc32(cell.encode()) - 0.3125 for cell in rest.to_pylist()]
        return pa.array(hashes, pa.float64())

    def finite(rest: pa.Array) -> pa.Array:
        values = first_fit(rest, [lambda cell: numbers(cell, rule.decimal), _booleans])
        return only(values, pc.is_finite(values))

    return _rounded(first_fit(text, [finite, words]), rule)


def _from_packed(values: pa.Array, rule: ColumnRule) -> pa.Array:
    """Reads integers such as 20250311 as dates, and any others as a count of some unit since 1970.

    If training saw plain integers in this column, they are returned unchanged.
    """
    if rule.packed is None and rule.type != "time":
        return values
    integers = values.fill_null(0).to_numpy()
    times = np.ma.masked_all(len(integers), np.int64)
    for packing in dict.fromkeys([rule.packed or "YYYYMMDD", "YYYYMMDD", "YYMMDDHH"]):
        times = np.ma.where(np.ma.getmaskarray(times), unpacked(integers, packing), times)
    not_packed = np.ma.getmaskarray(times)
    # As seconds, these would lie before 1974, so they are more likely faulty dates.
    too_early = not_packed & (integers > 0) & (integers < 10**8)
    if rule.packed and too_early.any():
        row = int(too_early.argmax())
        raise BadValueError(f"{integers[row]} is no time in the form {rule.packed}.", row)
    like_days = not_packed & (integers >= 10**4) & (integers < 10**5)
    if like_days.any():
        row = int(like_days.argmax())
        problem = f"{integers[row]} looks like a spreadsheet's count of days. Format the column as dates."
        raise BadValueError(problem, row)
    absent = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    since_1970, _ = seconds(pa.array(np.where(absent, 0, integers)))
    return pa.array(np.where(not_packed, since_1970, times.filled(0)) * 10**6, TIMESTAMP, mask=absent)


def _times(text: pa.Array, rule: ColumnRule) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return _probed_cast(text, TIMESTAMP)

    def from_integers(rest: pa.Array) -> pa.Array:
        digits = replaced(only(rest, fits(rest, r"-?\d{1,18}(?:\.\d*(?:e0)?)?|[1-8]\d{18}")), r"\..*", "")
        values = seconds(_from_packed(digits.cast(pa.int64()), rule))[0]
        return pa.array(values * 10**6, TIMESTAMP, mask=digits.is_null().to_numpy(zero_copy_only=False))

    def from_rare_iso_forms(rest: pa.Array) -> pa.Array:
        return pa.array(map(_from_iso, rest.to_pylist()), pa.timestamp("us", "UTC"), size=len(rest)).cast(TIMESTAMP)

    return first_fit(text, [from_integers, lambda rest: dates(rest, rule.day_first), from_rare_iso_forms])


def _from_iso(cell: str | None) -> datetime.datetime | None:
    try:
        return datetime.datetime.fromisoformat(cell) if cell else None
    except ValueError:
        return None


def as_lists(values: pa.Array, rule: ColumnRule) -> pa.Array:
    """Converts cells to lists. Text is split into its items, and any other value becomes a list of one."""
    if not is_text(values.type):
        absent = values.is_null(nan_is_null=True)
        offsets = np.concatenate([[0], np.cumsum(~absent.to_numpy(zero_copy_only=False))]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values.filter(pc.invert(absent)), mask=absent)
    text = cleaned(_as_text(values), rule.replace(type="text", use="id", padded=None))

    def splitting_at(mark: str) -> Reader:
        word = cells.ITEM_MARKS[mark]
        between = rf"\x{{{ord(mark):x}}}"
        return lambda rest: cells.split(only(rest, fits(rest, f"{word}(?:{between}{word})+")), mark)

    if rule.separator is None and rule.type == "text":
        # A cell that no separator fits is split at NUL, which makes it a list of one.
        readers = [*map(splitting_at, cells.ITEM_MARKS), lambda rest: cells.split(rest, "\0")]
    elif rule.type in ("text", "time") and rule.separator is not None:
        readers = [lambda rest: cells.split(rest, str(rule.separator))]
    else:
        readers = [lambda rest: _split_numbers(rest, rule)]
    return first_fit(text, [cells.unbracketed, *readers])


def _split_numbers(text: pa.Array, rule: ColumnRule) -> pa.Array:
    """Splits lists of numbers at any of the usual separators, since no number contains one.

    Spaces split a cell only if it holds nothing but numbers, since a date may contain a space.
    """
    if rule.separator and rule.separator not in (" ", *cells.ITEM_MARKS):
        return cells.split(text, rule.separator)
    mark = rule.separator if rule.separator not in (None, " ") else "|"
    others = "".join(other for other in cells.ITEM_MARKS if other != mark).replace("^", r"\^")
    if not pc.match_substring_regex(text, rf"[{others}\s]").true_count:
        return cells.split(text, str(mark))
    text = replaced(text, f"[{others}]", str(mark))
    spaced = fits(text, rf"(?:{cells.ANY_NUMBER}|nan|NaN)(?:\s+(?:{cells.ANY_NUMBER}|nan|NaN))+")
    return cells.split(pc.if_else(spaced, replaced(text, r"\s+", str(mark)), text), str(mark))
