"""Decides which rows of a source train and which validate. A split depends on neither the seed nor the world size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list, offsets_of, seconds
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.keys.grouping import run_starts
from jagline.batches.keys.hashing import salted, uniform
from jagline.batches.planning.row_keys import row_keys
from jagline.batches.sources.base import RowGroup, Source, UnreadableRowGroupError
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig

_SALT = 7
_CHUNK_ROWS = 1 << 18
_CHUNK_BYTES = 32 << 20
_TIME_SAMPLE = 2_000_000
_EXACT_COUNT_ROWS = 2_000_000
# Finding the earliest time of each row's session, or of its copies, takes about 40 bytes a row.
MOST_TIED_ROWS = 20_000_000
NO_TIME = np.iinfo(np.int64).min

# A rule returns a mask over consecutive rows. It is given the first row's number in the source, the number of rows, and
# their values in the split's column if there is one.
Rule = Callable[[int, int, pa.Array | None], np.ndarray]

# A split that hashes columns reads them once for each open source, and keeps one bit a row.
_CACHED_RULES: WeakKeyDictionary[Source, dict[tuple[object, ...], Rule]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Selection:
    """Some rows of a source: those of `row_groups` that `rule` picks, or all of them."""

    source: Source
    row_groups: list[RowGroup]
    rule: Rule | None = None
    # the column whose values `rule` needs
    column: str | None = None
    skip_unreadable: bool = False

    @staticmethod
    def everything(source: Source) -> "Selection":
        return Selection(source, source.row_groups)

    def first_row_ids(self) -> np.ndarray:
        """Returns the number within the source of each file's first row."""
        return offsets_of(np.array([file.rows for file in self.source.files], np.int64))

    def mask(self, first_row_id: int, rows: pa.RecordBatch) -> np.ndarray | None:
        """Returns which of these consecutive rows are selected, or None if all are."""
        if self.rule is None:
            return None
        try:
            return self.rule(first_row_id, rows.num_rows, rows.column(self.column) if self.column else None)
        except BadValueError as error:
            raise UserError(f"Cannot split {self.source.name} by {self.column!r}: {error.problem}") from None


def split(source: Source, data: DataConfig) -> tuple[Selection, Selection | None]:
    """Returns the training rows, and the validation rows if `data` splits some off."""
    row_groups = source.row_groups
    skip_unreadable = data.on_error == "skip"
    ratio = 0.0 if data.valid else data.valid_ratio or 0.0
    if ratio and data.split == "tail" and len(row_groups) > 1:
        cut = len(row_groups) - max(1, int(len(row_groups) * ratio))
        training = Selection(
            source, _leading_share(row_groups[:cut], data.train_ratio), skip_unreadable=skip_unreadable
        )
        return training, Selection(source, row_groups[cut:], skip_unreadable=skip_unreadable)
    leading = _leading_share(row_groups, data.train_ratio)
    if not ratio:
        return Selection(source, leading, skip_unreadable=skip_unreadable), None
    column = None if data.split in ("group", "content") else _split_column(source, data)
    if data.split in ("group", "content") or (data.split == "time" and data.split_by):
        validates = _by_keys(source, data, column, ratio)
        column = None
    elif data.split == "time":
        validates = _later_than(_last_training_time(source, data, str(column), ratio))
    elif column is not None:  # This keeps each user, or each request, on one side.
        validates = _by_hash_of_value(ratio)
    elif data.split == "tail":
        validates = _by_position(source.rows, ratio)
    else:
        validates = _at_random(source.rows, ratio)
    training = Selection(
        source, leading, lambda first, rows, values: ~validates(first, rows, values), column, skip_unreadable
    )
    return training, Selection(source, row_groups, validates, column, skip_unreadable)


def _split_column(source: Source, data: DataConfig) -> str | None:
    if data.split not in ("time", "user"):
        return source.require(data.request) if data.request and data.split != "tail" else None
    key, column = ("time", data.time) if data.split == "time" else ("group", data.group)
    if column is None:
        raise UserError(f"data.split={data.split} needs a column to split by. Set data.{key}.")
    return source.require(column)


def _leading_share(row_groups: list[RowGroup], ratio: float) -> list[RowGroup]:
    return row_groups[: max(1, int(len(row_groups) * ratio))]


def _held_out_count(total: int, ratio: float) -> int:
    return min(round(total * ratio), max(total - 1, 0))


def _at_random(total: int, ratio: float) -> Rule:
    """Cuts the source into as many equal stretches as there are rows to hold out, and picks one row from each.

    The count is therefore exact, and the rows are spread evenly.
    """
    picks = _held_out_count(total, ratio)

    def rule(first: int, rows: int, _: pa.Array | None) -> np.ndarray:
        mask = np.zeros(rows, bool)
        if picks:
            stretches = np.arange(max(first * picks // total - 1, 0), min((first + rows) * picks // total + 2, picks))
            starts = np.minimum((stretches * (total / picks)).astype(np.int64), total)
            stops = np.minimum(((stretches + 1) * (total / picks)).astype(np.int64), total)
            chosen = starts + (salted(stretches, _SALT) % (stops - starts).astype(np.uint64)).astype(np.int64) - first
            mask[chosen[(chosen >= 0) & (chosen < rows)]] = True
        return mask

    return rule


def _by_position(total: int, ratio: float) -> Rule:
    """Picks the last rows. This is the tail split for a source with a single row group."""
    return lambda first, rows, _: np.arange(first, first + rows) >= total - _held_out_count(total, ratio)


def _by_hash_of_value(ratio: float) -> Rule:
    def rule(first: int, rows: int, values: pa.Array | None) -> np.ndarray:
        keys, present = canonical_keys(values)
        validates = uniform(keys, _SALT) < ratio
        return validates if present is None else validates & present

    return rule


def _later_than(last_training: int) -> Rule:
    """Picks the rows after this time. Equal times stay on one side, and rows without a time train."""

    def rule(first: int, rows: int, values: pa.Array | None) -> np.ndarray:
        times, present = seconds(values)
        return np.asarray(times > last_training if present is None else (times > last_training) & present)

    return rule


def _last_training_time(source: Source, data: DataConfig, column: str, ratio: float) -> int:
    if data.split_after is not None:
        return data.split_after
    ordered = ordered_times(source, column, data.split_by, data.on_error == "skip")
    if not len(ordered) or ordered[0] == ordered[-1]:
        raise UserError(f"Cannot split {source.name} by time: column {column!r} has fewer than two different times.")
    return int(min(ordered[len(ordered) - max(_held_out_count(len(ordered), ratio), 1) - 1], ordered[-1] - 1))


def ordered_times(source: Source, column: str, tied: Sequence[str] | None, skip_unreadable: bool) -> np.ndarray:
    """Returns an even sample of the rows' times, sorted.

    Rows that agree in the `tied` columns all count as having the earliest time among them.
    """
    stride = -(-source.rows // _TIME_SAMPLE)
    if tied:
        times = _first_times(source, column, tied, skip_unreadable)[::stride]
    else:
        parts = [np.zeros(0, np.int64)]
        rows_read = 0
        for _, chunk in readable_chunks(source, [column], skip_unreadable):
            parts.append(row_times(source, chunk, column)[-rows_read % stride :: stride].copy())
            rows_read += len(chunk)
        times = np.concatenate(parts)
    return np.sort(times[times != NO_TIME])


def row_times(source: Source, chunk: pa.RecordBatch, column: str) -> np.ndarray:
    """Returns the rows' times in seconds, with NO_TIME where one is missing."""
    try:
        times, present = seconds(chunk[column])
    except BadValueError as error:
        raise UserError(f"Cannot split {source.name} by {column!r}: {error.problem}") from None
    return times if present is None else np.where(present, times, NO_TIME)


def _first_times(source: Source, column: str, tied: Sequence[str], skip_unreadable: bool) -> np.ndarray:
    """Returns, for each row, the earliest time among the rows that agree with it in the `tied` columns."""
    columns = [source.require(name) for name in tied]
    keys = np.arange(source.rows, dtype=np.uint64)
    times = np.full(source.rows, NO_TIME)
    for first, chunk in readable_chunks(source, [*columns, column], skip_unreadable):
        keys[first : first + len(chunk)] = _group_keys(first, chunk, columns)
        times[first : first + len(chunk)] = row_times(source, chunk, column)
    order = np.argsort(keys)
    starts = run_starts(keys[order])
    times[order] = np.repeat(np.minimum.reduceat(times[order], starts), np.diff(starts, append=len(order)))
    return times


def _group_keys(first: int, chunk: pa.RecordBatch, columns: Sequence[str]) -> np.ndarray:
    """Returns equal keys for rows that agree in `columns`.

    With a single column, each row that lacks a value gets its own key: rows without a session are not one session.
    """
    keys = row_keys(chunk, columns)
    if len(columns) > 1 or is_list(chunk[columns[0]].type):
        return keys
    present = canonical_keys(chunk[columns[0]])[1]
    return keys if present is None else np.where(present, keys, salted(np.arange(first, first + len(chunk)), _SALT))


def _by_keys(source: Source, data: DataConfig, time: str | None, ratio: float) -> Rule:
    """Keeps the rows that agree in `data.split_by` on one side."""
    skip_unreadable = data.on_error == "skip"
    columns = [source.require(name) for name in data.split_by or ()]
    if not columns:
        raise UserError(f"data.split={data.split} needs columns to split by. Set data.split_by.")
    rules = _CACHED_RULES.setdefault(source, {})
    key = (*columns, time, ratio, data.split_after, skip_unreadable)
    if key not in rules:
        if time:
            validates = _first_times(source, time, columns, skip_unreadable) > _last_training_time(
                source, data, time, ratio
            )
        else:
            validates = _lowest_hashes(source, columns, ratio, skip_unreadable)
        rules[key] = marked_rows(validates)
    return rules[key]


def _lowest_hashes(source: Source, columns: Sequence[str], ratio: float, skip_unreadable: bool) -> np.ndarray:
    """Marks the rows whose `columns` hash to the lowest values.

    When other rows are added or removed, a row stays on its side, unless it is among the few nearest to the threshold.
    """
    exact = source.rows <= _EXACT_COUNT_ROWS
    draws = np.ones(source.rows if exact else 0)
    validates = np.zeros(source.rows, bool)
    for first, chunk in readable_chunks(source, columns, skip_unreadable):
        drawn = uniform(_group_keys(first, chunk, columns), _SALT)
        if exact:
            draws[first : first + len(chunk)] = drawn
        else:
            validates[first : first + len(chunk)] = drawn < ratio
    picks = _held_out_count(source.rows, ratio)
    if not exact or not picks:
        return validates
    # In a small table the threshold is a quantile of the hashes, so that chance cannot skew the share. The rows with
    # the highest hash always train.
    return np.asarray((draws <= np.partition(draws, picks - 1)[picks - 1]) & (draws < draws.max()))


def marked_rows(marks: np.ndarray) -> Rule:
    """Returns the rule that picks the rows of a source for which `marks` is true."""
    bits = np.packbits(marks)

    def rule(first: int, rows: int, _: pa.Array | None) -> np.ndarray:
        covering = np.unpackbits(bits[first // 8 : (first + rows + 7) // 8])
        return covering[first % 8 :][:rows].view(bool)

    return rule


def readable_chunks(
    source: Source, columns: Sequence[str], skip_unreadable: bool
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields the rows of `source`, each chunk with the number of its first row."""
    return _chunks(Selection(source, source.row_groups, skip_unreadable=skip_unreadable), columns)


def selected_chunks(selection: Selection, columns: Sequence[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """Yields the selected rows, each chunk with its rows' numbers in the source."""
    for first_row_id, chunk in _chunks(selection, [*columns, *filter(None, [selection.column])]):
        row_ids = np.arange(first_row_id, first_row_id + len(chunk))
        mask = selection.mask(first_row_id, chunk)
        yield (row_ids, chunk) if mask is None else (row_ids[mask], chunk.filter(mask))


def _chunks(selection: Selection, columns: Sequence[str]) -> Iterator[tuple[int, pa.RecordBatch]]:
    source = selection.source
    starts = selection.first_row_ids()
    columns = list(dict.fromkeys(columns))
    chunk_rows = min(max(int(_CHUNK_BYTES / max(source.row_bytes(columns), 1)), 16), _CHUNK_ROWS)
    for row_group in selection.row_groups:
        first = int(starts[row_group.file]) + row_group.first_row
        try:
            for chunk in source.read(row_group, columns, chunk_rows):
                yield first, chunk
                first += len(chunk)
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise
