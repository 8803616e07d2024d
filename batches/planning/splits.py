"""Which rows of a source train and which validate. A split depends on neither the seed nor the world size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, offsets_of, seconds
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.sources.base import RowGroup, Source, UnreadableRowGroupError
from jagline.configs.common.errors import UserError
from jagline.configs.common.hashing import salted, uniform
from jagline.configs.data import DataConfig

_SALT = 7
_CHUNK_ROWS = 1 << 18
_TIME_SAMPLE = 2_000_000

# From the first row's number in the source, a count of rows, and their values of the split's column if it has one.
Rule = Callable[[int, int, pa.Array | None], np.ndarray]


@dataclass(frozen=True)
class Selection:
    """Some rows of a source: those of `row_groups` that `rule` picks, or all of them."""

    source: Source
    row_groups: list[RowGroup]
    rule: Rule | None = None
    column: str | None = None
    skip_unreadable: bool = False

    @staticmethod
    def everything(source: Source) -> "Selection":
        return Selection(source, source.row_groups)

    def first_row_ids(self) -> np.ndarray:
        """Per file, the number of its first row within the source."""
        return offsets_of(np.array([file.rows for file in self.source.files], np.int64))

    def mask(self, first_row_id: int, rows: pa.RecordBatch) -> np.ndarray | None:
        if self.rule is None:
            return None
        try:
            return self.rule(first_row_id, rows.num_rows, rows.column(self.column) if self.column else None)
        except BadValueError as error:
            raise UserError(f"Cannot split {self.source.name} by {self.column!r}: {error.problem}") from None


def split(source: Source, data: DataConfig) -> tuple[Selection, Selection | None]:
    """The training rows, and the validation rows if `data` splits some off."""
    row_groups, skip = source.row_groups, data.on_error == "skip"
    ratio = 0.0 if data.valid else data.valid_ratio or 0.0
    if ratio and data.split == "tail" and len(row_groups) > 1:
        cut = len(row_groups) - max(1, int(len(row_groups) * ratio))
        return Selection(source, _leading(row_groups[:cut], data.train_ratio), None, None, skip), Selection(
            source, row_groups[cut:], None, None, skip
        )
    leading = _leading(row_groups, data.train_ratio)
    if not ratio:
        return Selection(source, leading, None, None, skip), None
    column = _split_column(source, data)
    if data.split == "time":
        validates = _by_time(source, str(column), ratio, skip)
    elif column is not None:  # whole users, or whole requests
        validates = _by_user(ratio)
    else:
        validates = (_by_position if data.split == "tail" else _at_random)(source.rows, ratio)
    training = Selection(source, leading, lambda first, rows, values: ~validates(first, rows, values), column, skip)
    return training, Selection(source, row_groups, validates, column, skip)


def _split_column(source: Source, data: DataConfig) -> str | None:
    if data.split not in ("time", "user"):
        return source.require(data.request) if data.request and data.split != "tail" else None
    key, column = ("time", data.time) if data.split == "time" else ("group", data.group)
    if column is None:
        raise UserError(f"data.split={data.split} needs a column to split by. Set data.{key}.")
    return source.require(column)


def _leading(row_groups: list[RowGroup], ratio: float) -> list[RowGroup]:
    return row_groups[: max(1, int(len(row_groups) * ratio))]


def _held_out(total: int, ratio: float) -> int:
    return min(round(total * ratio), max(total - 1, 0))


def _at_random(total: int, ratio: float) -> Rule:
    """One row from each of as many equal stretches as there are rows to pick: exact in count, and even in spread."""
    picks = _held_out(total, ratio)

    def rule(first: int, rows: int, _: pa.Array | None) -> np.ndarray:
        mask = np.zeros(rows, bool)
        if picks:
            stretches = np.arange(max(first * picks // total - 1, 0), min((first + rows) * picks // total + 2, picks))
            starts, stops = (
                np.minimum(((stretches + end) * (total / picks)).astype(np.int64), total) for end in (0, 1)
            )
            chosen = starts + (salted(stretches, _SALT) % (stops - starts).astype(np.uint64)).astype(np.int64) - first
            mask[chosen[(chosen >= 0) & (chosen < rows)]] = True
        return mask

    return rule


def _by_position(total: int, ratio: float) -> Rule:
    """The tail of a source with a single row group, which cannot give up a whole one."""
    return lambda first, rows, _: np.arange(first, first + rows) >= total - _held_out(total, ratio)


def _by_user(ratio: float) -> Rule:
    def rule(first: int, rows: int, values: pa.Array | None) -> np.ndarray:
        keys, present = canonical_keys(values)
        validates = uniform(keys, _SALT) < ratio
        return validates if present is None else validates & present

    return rule


def _by_time(source: Source, column: str, ratio: float, skip: bool) -> Rule:
    """Rows later than a quantile of the times. Equal times stay on one side, and rows without a time train."""
    stride, sample, seen = -(-source.rows // _TIME_SAMPLE), [np.zeros(0, np.int64)], 0
    for chunk in _readable_chunks(source, column, skip):
        try:
            times, present = seconds(chunk)
        except BadValueError as error:
            raise UserError(f"Cannot split {source.name} by {column!r}: {error.problem}") from None
        picked = slice(-seen % stride, None, stride)
        sample.append(times[picked] if present is None else times[picked][present[picked]])
        seen += len(chunk)
    ordered = np.sort(np.concatenate(sample))
    if not len(ordered) or ordered[0] == ordered[-1]:
        raise UserError(f"Cannot split {source.name} by time: column {column!r} has fewer than two different times.")
    last_training = min(ordered[len(ordered) - max(_held_out(len(ordered), ratio), 1) - 1], ordered[-1] - 1)

    def rule(first: int, rows: int, values: pa.Array | None) -> np.ndarray:
        times, present = seconds(values)
        return np.asarray(times > last_training if present is None else (times > last_training) & present)

    return rule


def _readable_chunks(source: Source, column: str, skip: bool) -> Iterator[pa.Array]:
    for row_group in source.row_groups:
        try:
            for chunk in source.read(row_group, [column], _CHUNK_ROWS):
                yield chunk.column(0)
        except UnreadableRowGroupError:
            if not skip:
                raise
