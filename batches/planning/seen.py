"""Records which rows a model has trained on, so that it is never measured on them, whatever files they
come in later.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.row_keys import combined, distinct, value_keys
from jagline.batches.planning.splits import NO_TIME, Selection, marked_rows, row_times, selected_chunks
from jagline.batches.sources.base import Source
from jagline.configs.common.versions import check_format

FORMAT = 1
_MOST_KEYS = 1 << 19  # 4 MB
_MOST_KEY_SETS = 4
_NO_LIMIT = 2**64 - 1
_NEGLIGIBLE_SHARE = 0.01
_MIN_ROWS_TO_JUDGE = 100


@dataclass(frozen=True)
class KeySet:
    """The sorted hashes of the rows' values in `columns`.

    If there are too many rows, only the hashes up to `limit` are kept, which makes an even sample.
    """

    columns: tuple[str, ...]
    keys: np.ndarray
    limit: int = _NO_LIMIT

    def joined(self, other: "KeySet") -> "KeySet":
        limit = min(self.limit, other.limit)
        keys = distinct(np.concatenate([self.keys, other.keys]))
        keys = keys[keys <= np.uint64(limit)]
        if len(keys) > _MOST_KEYS:
            keys = keys[:_MOST_KEYS]
            limit = int(keys[-1])
        return KeySet(self.columns, keys, limit)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        return np.asarray(self.keys[np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)] == keys)


@dataclass(frozen=True)
class SeenRows:
    """A record of training rows. It holds hashes, and no raw value except the newest time.

    A record that is not `complete` may lack rows, as when an earlier release stored the model. It can then only be sure
    that rows later than `newest` are unseen.
    """

    sets: tuple[KeySet, ...] = ()  # more than one if the columns have changed from one warm start to the next
    time: str | None = None
    newest: int | None = None  # in seconds
    complete: bool = True

    @classmethod
    def of(cls, rows: Selection, columns: Sequence[str], time: str | None) -> Self:
        """Records these rows, identified by their values in `columns`.

        With no columns, only the newest time is recorded. That suits rows that are equal by chance, which a model
        cannot memorise.
        """
        key_set = KeySet(tuple(columns), np.zeros(0, np.uint64))
        pending_keys = [np.zeros(0, np.uint64)]
        newest = NO_TIME
        for _, chunk in _chunks(rows, [*columns, *filter(None, [time])]):
            if time:
                newest = max(newest, int(row_times(rows.source, chunk, rows.source.require(time)).max(initial=NO_TIME)))
            if columns:
                keys = _keys(rows.source, chunk, columns, time)
                pending_keys.append(keys[keys <= np.uint64(key_set.limit)])
            if sum(map(len, pending_keys)) > _MOST_KEYS:
                key_set = key_set.joined(KeySet(key_set.columns, np.concatenate(pending_keys)))
                pending_keys = pending_keys[:1]
        key_set = key_set.joined(KeySet(key_set.columns, np.concatenate(pending_keys)))
        return cls((key_set,) if columns else (), time, None if newest == NO_TIME else newest)

    def joined(self, later: "SeenRows") -> "SeenRows":
        """Returns the record of a model that has trained on these rows and on those of `later`."""
        sets = {key_set.columns: key_set for key_set in self.sets}
        for key_set in later.sets:
            sets[key_set.columns] = sets.pop(key_set.columns).joined(key_set) if key_set.columns in sets else key_set
        times = [record.newest for record in (self, later) if record.newest is not None and record.time == later.time]
        # Dropping the oldest key sets does not make the record incomplete, since the oldest rows are the least likely
        # to come again.
        return SeenRows(tuple(sets.values())[-_MOST_KEY_SETS:], later.time, max(times, default=None), later.complete)

    def unseen(self, rows: Selection) -> tuple[Selection, bool]:
        """Returns those of `rows` that the model has not trained on, and whether the record is sure of that.

        If it is not sure, the result holds all the rows that it does not know to be seen.
        """
        source = rows.source
        sets = [key_set for key_set in self.sets if all(map(source.find, key_set.columns))]
        time = self.time if self.time and self.newest is not None and source.find(self.time) else None
        is_complete = self.complete and (not self.sets or all(map(source.find, self.sets[-1].columns)))
        if not sets and (is_complete or not time):
            return rows, is_complete
        not_recorded = np.zeros(source.rows, bool)
        surely_unseen = np.zeros(source.rows, bool)
        sampled = 0
        sampled_seen = 0
        columns = [*(name for key_set in sets for name in key_set.columns), *filter(None, [time])]
        for row_ids, chunk in _chunks(rows, columns):
            later = np.zeros(len(chunk), bool)
            if time:
                later = row_times(source, chunk, source.require(time)) > self.newest
            seen = np.zeros(len(chunk), bool)
            # A row is covered if the record would hold its key, had the model seen it.
            covered = np.full(len(chunk), is_complete)
            for key_set in sets:
                keys = _keys(source, chunk, key_set.columns, self.time)
                seen |= key_set.holds(keys)
                covered &= keys <= np.uint64(key_set.limit)
            not_recorded[row_ids] = ~seen
            surely_unseen[row_ids] = ~seen & (covered | later)
            sampled += int(np.count_nonzero(covered & ~later))
            sampled_seen += int(np.count_nonzero(covered & ~later & seen))
        # The covered rows are an even sample. If hardly any of them was seen, the same holds for the others.
        if sampled >= _MIN_ROWS_TO_JUDGE and sampled_seen <= _NEGLIGIBLE_SHARE * sampled:
            return _restricted(rows, not_recorded), True
        if is_complete or surely_unseen.sum() >= min(_MIN_ROWS_TO_JUDGE, not_recorded.sum()):
            return _restricted(rows, surely_unseen), True
        return _restricted(rows, not_recorded), False

    def enough_unseen(self, rows: Selection) -> tuple[Selection, bool]:
        """Works like `unseen`, but returns all the rows and False if too few would be left to judge a model on."""
        unseen_rows, certain = self.unseen(rows)
        if unseen_rows is rows or _count_rows(unseen_rows) >= max(min(_MIN_ROWS_TO_JUDGE, _count_rows(rows) // 2), 1):
            return unseen_rows, certain
        return rows, False

    def to_bytes(self) -> bytes:
        """Returns the record as the content of a safetensors file."""
        sets = [{"columns": key_set.columns, "limit": key_set.limit} for key_set in self.sets]
        header = {"format": FORMAT, "sets": sets, "time": self.time, "newest": self.newest, "complete": self.complete}
        arrays = {f"keys/{number}": np.ascontiguousarray(key_set.keys) for number, key_set in enumerate(self.sets)}
        return safetensors.numpy.save(arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        header = json.loads(arrays["header"].tobytes())
        check_format(header["format"], FORMAT, "This record of training rows")
        sets = tuple(
            KeySet(tuple(key_set["columns"]), arrays[f"keys/{number}"], key_set["limit"])
            for number, key_set in enumerate(header["sets"])
        )
        return cls(sets, header["time"], header["newest"], header["complete"])


UNKNOWN_ROWS = SeenRows(complete=False)


def _restricted(rows: Selection, marks: np.ndarray) -> Selection:
    return replace(rows, rule=marked_rows(marks), column=None)


def _count_rows(rows: Selection) -> int:
    return DataPlan(rows, 1 << 20).rows


def _chunks(rows: Selection, columns: Iterable[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    names = [rows.source.require(name) for name in columns]
    return selected_chunks(rows, names) if names else iter(())


def _keys(source: Source, chunk: pa.RecordBatch, columns: Sequence[str], time: str | None) -> np.ndarray:
    """Returns each row's key. Times are hashed as seconds, since another day's file may store them in another unit."""
    return combined(
        row_times(source, chunk, source.require(name)).view(np.uint64)
        if name == time
        else value_keys(chunk[source.require(name)])
        for name in columns
    )
