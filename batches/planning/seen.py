"""Which rows a model has trained on, so that it is never measured on them, whatever files they come in later."""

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
_MOST_SETS = 4
_NO_LIMIT = 2**64 - 1
_NEGLIGIBLE_SHARE = 0.01
_FEWEST_TO_JUDGE = 100


@dataclass(frozen=True)
class KeySet:
    """The hashes of rows' values in `columns`, sorted. Of many rows, it keeps only the hashes up to `limit`."""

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
    """A record of training rows. It holds hashes, and no value but the newest time.

    A record that is not `complete` may lack rows, as those of a model that an earlier release stored. It then vouches
    only for rows later than `newest`.
    """

    sets: tuple[KeySet, ...] = ()  # more than one if the columns have changed from one warm start to the next
    time: str | None = None
    newest: int | None = None  # in seconds
    complete: bool = True

    @classmethod
    def of(cls, rows: Selection, columns: Sequence[str], time: str | None) -> Self:
        """`columns` tell the rows apart. With none, rows are alike by chance, and there is nothing to memorise."""
        found = KeySet(tuple(columns), np.zeros(0, np.uint64))
        waiting = [np.zeros(0, np.uint64)]
        newest = NO_TIME
        for _, chunk in _chunks(rows, [*columns, *filter(None, [time])]):
            if time:
                newest = max(newest, int(row_times(rows.source, chunk, rows.source.require(time)).max(initial=NO_TIME)))
            if columns:
                keys = _keys(rows.source, chunk, columns, time)
                waiting.append(keys[keys <= np.uint64(found.limit)])
            if sum(map(len, waiting)) > _MOST_KEYS:
                found = found.joined(KeySet(found.columns, np.concatenate(waiting)))
                waiting = waiting[:1]
        found = found.joined(KeySet(found.columns, np.concatenate(waiting)))
        return cls((found,) if columns else (), time, None if newest == NO_TIME else newest)

    def joined(self, later: "SeenRows") -> "SeenRows":
        """Returns the record of a model that has trained on these rows and on those of `later`."""
        sets = {found.columns: found for found in self.sets}
        for found in later.sets:
            sets[found.columns] = sets.pop(found.columns).joined(found) if found.columns in sets else found
        times = [record.newest for record in (self, later) if record.newest is not None and record.time == later.time]
        # The oldest rows are the least likely to come again, so a gap there does not make every later record unsure.
        return SeenRows(tuple(sets.values())[-_MOST_SETS:], later.time, max(times, default=None), later.complete)

    def unseen(self, rows: Selection) -> tuple[Selection, bool]:
        """Returns those of `rows` that the model has not trained on, and whether the record could tell.

        If it could not, they are all the rows that it does not know to be seen.
        """
        source = rows.source
        sets = [found for found in self.sets if all(map(source.find, found.columns))]
        time = self.time if self.time and self.newest is not None and source.find(self.time) else None
        whole = self.complete and (not self.sets or all(map(source.find, self.sets[-1].columns)))
        if not sets and (whole or not time):
            return rows, whole
        kept = np.zeros(source.rows, bool)
        certain = np.zeros(source.rows, bool)
        sampled = sampled_seen = 0
        columns = [*(name for found in sets for name in found.columns), *filter(None, [time])]
        for numbers, chunk in _chunks(rows, columns):
            later = np.zeros(len(chunk), bool)
            if time:
                later = row_times(source, chunk, source.require(time)) > self.newest
            seen = np.zeros(len(chunk), bool)
            covered = np.full(len(chunk), whole)
            for found in sets:
                keys = _keys(source, chunk, found.columns, self.time)
                seen |= found.holds(keys)
                covered &= keys <= np.uint64(found.limit)
            kept[numbers] = ~seen
            certain[numbers] = ~seen & (covered | later)
            sampled += int(np.count_nonzero(covered & ~later))
            sampled_seen += int(np.count_nonzero(covered & ~later & seen))
        # The covered rows are an even sample. If hardly any of them was seen, the same holds for the others.
        if sampled >= _FEWEST_TO_JUDGE and sampled_seen <= _NEGLIGIBLE_SHARE * sampled:
            return _only(rows, kept), True
        if whole or certain.sum() >= min(_FEWEST_TO_JUDGE, kept.sum()):
            return _only(rows, certain), True
        return _only(rows, kept), False

    def enough_unseen(self, rows: Selection) -> tuple[Selection, bool]:
        """As `unseen`. Where too few rows would be left to judge a model on, it returns all of them, and False."""
        found, certain = self.unseen(rows)
        if found is rows or _count(found) >= max(min(_FEWEST_TO_JUDGE, _count(rows) // 2), 1):
            return found, certain
        return rows, False

    def to_bytes(self) -> bytes:
        """One safetensors file."""
        sets = [{"columns": found.columns, "limit": found.limit} for found in self.sets]
        header = {"format": FORMAT, "sets": sets, "time": self.time, "newest": self.newest, "complete": self.complete}
        arrays = {f"keys/{number}": np.ascontiguousarray(found.keys) for number, found in enumerate(self.sets)}
        return safetensors.numpy.save(arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        header = json.loads(arrays["header"].tobytes())
        check_format(header["format"], FORMAT, "This record of training rows")
        sets = tuple(
            KeySet(tuple(found["columns"]), arrays[f"keys/{number}"], found["limit"])
            for number, found in enumerate(header["sets"])
        )
        return cls(sets, header["time"], header["newest"], header["complete"])


UNKNOWN_ROWS = SeenRows(complete=False)


def _only(rows: Selection, marks: np.ndarray) -> Selection:
    return replace(rows, rule=marked_rows(marks), column=None)


def _count(rows: Selection) -> int:
    return DataPlan(rows, 1 << 20).rows


def _chunks(rows: Selection, columns: Iterable[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    names = [rows.source.require(name) for name in columns]
    return selected_chunks(rows, names) if names else iter(())


def _keys(source: Source, chunk: pa.RecordBatch, columns: Sequence[str], time: str | None) -> np.ndarray:
    """A time counts in seconds, as another day's file may store it in another unit."""
    return combined(
        row_times(source, chunk, source.require(name)).view(np.uint64)
        if name == time
        else value_keys(chunk[source.require(name)])
        for name in columns
    )
