"""From histories to rows on disk: windows to train on, and held-out events with all that came before them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import ranges
from jagline.batches.events.histories import Histories, lists_of
from jagline.batches.events.split import Split, starts_run
from jagline.configs.common.hashing import mix

HISTORY = "__history"  # item keys, oldest first
MOMENTS = "__moments"  # beside each of those a number, which events of one time share
TARGETS = "__targets"  # the keys of the held-out items
EXAMPLE = "__example"  # the same number wherever the same user is asked for the same items
FIRST_TIME = "__first_time"  # when the first held-out event was, in seconds
TRAIN, VALID, TEST = range(3)  # the values of a copied log's `part`
SPLITS = ("train", "valid", "test")
UNTRAINED = "untrained"  # the item key of each event of the log that does not train
FINAL = "final"  # windows over all events, for a model that has been measured to learn from
_ORDER = ("user_key", "time", "tie")
_ROW_GROUP_ROWS = 1 << 15


@dataclass(frozen=True)
class Examples:
    """Makes the rows of a few users at a time. `features` name the columns `x0`, `x1` and so on of their events."""

    split: Split | None
    max_length: int
    features: Sequence[str]
    baskets: bool  # whether `events.same_time` is `basket`
    clock_rate: int | None = None  # the ticks in a second
    final: Literal["held_out", "all"] | None = None  # the `FINAL` windows: those with a held-out event, or all

    def queries(self, users: Histories, lengths: np.ndarray) -> dict[str, pa.Array]:
        """Each user's first `lengths` events, with the features of the last of them that the log itself has."""
        logged = users.count(users.column("part") == TRAIN)
        last_logged = users.starts + np.maximum(np.minimum(lengths, logged) - 1, 0)
        moments = pa.array(np.cumsum(starts_run(users.column("part"), users.column("time"))))
        lists = {HISTORY: users.items(users.starts, lengths), MOMENTS: lists_of(moments, users.starts, lengths)}
        return lists | self._features(users, last_logged)

    def by_split(self, users: Histories) -> dict[str, pa.Table]:
        """The rows of each of `SPLITS`, the `UNTRAINED` events, and any `FINAL` windows."""
        parts = users.column("part")
        trains = self._trains(users)
        logged = users.count(parts == TRAIN)
        before_test = users.count(parts != TEST)
        before_valid = self._before_validation(users, users.count(trains), logged)
        final = (
            self._windows(users, parts == TRAIN, ~trains if self.final == "held_out" else None) if self.final else None
        )
        return {
            **({} if final is None else {FINAL: final}),
            "train": self._windows(users, trains),
            "valid": self._held_out(users, before_valid, before_test),
            "test": self._held_out(users, before_test, users.lengths),
            UNTRAINED: pa.table({"item_key": users.events["item_key"].filter((parts == TRAIN) & ~trains)}),
        }

    def _trains(self, users: Histories) -> np.ndarray:
        logged = users.column("part") == TRAIN
        trains = logged.copy()
        if self.split:
            trains[logged] = self.split.folds(*(users.column(name)[logged] for name in _ORDER)) == 0
        return trains

    def _before_validation(self, users: Histories, trained: np.ndarray, logged: np.ndarray) -> np.ndarray:
        """How many of each user's events are history, and not targets, in validation."""
        if not (self.split and self.split.cuts):
            return trained
        if self.baskets:
            # A user who first comes after the cut, as every session does, is asked for the last of those events.
            in_log = users.column("part") == TRAIN
            unit_starts = self.split.starts_unit(*map(users.column, _ORDER)) & in_log
            last_unit = np.maximum.reduceat(np.arange(len(in_log)) * unit_starts, users.starts) - users.starts
            trained = np.where(trained > 0, trained, np.maximum(last_unit, 0))
        return np.where(self.split.measures(users.column("user_key")[users.starts]), trained, logged)

    def _windows(self, users: Histories, trains: np.ndarray, wanted: np.ndarray | None = None) -> pa.Table:
        """Windows overlap by one event, so that each event but a user's first is a target once. The newest is whole.

        With `wanted`, only the windows that end in such an event are made.
        """
        if self.baskets:  # an event that was logged twice would teach that items follow themselves
            trains = trains & starts_run(*map(users.column, _ORDER))
        users = users.filtered(trains)
        windows = -(-(users.lengths - 1) // self.max_length)
        steps_back = ranges(np.zeros_like(windows), windows) * self.max_length
        stops = np.repeat(users.starts + users.lengths, windows) - steps_back
        starts = np.maximum(stops - self.max_length - 1, np.repeat(users.starts, windows))
        if wanted is not None:
            chosen = wanted[trains][stops - 1]
            starts = starts[chosen]
            stops = stops[chosen]
        return pa.table({HISTORY: users.items(starts, stops - starts), **self._features(users, starts)})

    def _held_out(self, users: Histories, before: np.ndarray, until: np.ndarray) -> pa.Table:
        """A row for each user who has events after the first `before`, and within the first `until`."""
        asked = until > before
        rows = pa.table(self.queries(users, np.where(asked, before, 0))).filter(asked)
        starts = (users.starts + before)[asked]
        lengths = (until - before)[asked]
        first_targets = users.column("tie")[starts]
        examples = mix(first_targets + (before[asked] << 32 | lengths).astype(np.uint64)).view(np.int64)
        seconds = (users.column("time")[starts] // (self.clock_rate or 1)).astype(np.int64)
        added = {TARGETS: users.items(starts, lengths), EXAMPLE: examples, FIRST_TIME: seconds}
        return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | added)

    def _features(self, users: Histories, events: np.ndarray) -> dict[str, pa.Array]:
        return {name: users.events[f"x{index}"].take(events) for index, name in enumerate(self.features)}


def write_examples(chunks: Iterable[Histories], folder: Path, examples: Examples) -> Counter[str]:
    """Writes `SPLIT/BUCKET.parquet`, the same whichever rank does it. Returns counts of users, rows and targets."""
    counts: Counter[str] = Counter()
    for bucket, in_bucket in groupby(chunks, lambda users: users.bucket):
        files = {name: _EvenWriter(folder / name / f"{bucket:03d}.parquet") for name in (*SPLITS, UNTRAINED, FINAL)}
        for users in in_bucket:
            tables = examples.by_split(users)
            for name, table in tables.items():
                files[name].write(table)
                counts[name] += len(table)
            counts["users"] += len(users.starts)
            counts["targets"] += len(tables["train"][HISTORY].combine_chunks().values) - len(tables["train"])
        for file in files.values():
            file.close()
    return counts


class _EvenWriter:
    """Row groups of one size, however the rows arrive: the order of training follows from them."""

    def __init__(self, path: Path) -> None:
        self._path, self._writer, self._waiting = path, None, list[pa.Table]()

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        if (rows := sum(map(len, self._waiting))) >= _ROW_GROUP_ROWS:
            self._flush(rows - rows % _ROW_GROUP_ROWS)

    def close(self) -> None:
        if rows := sum(map(len, self._waiting)):
            self._flush(rows)
        if self._writer is not None:
            self._writer.close()

    def _flush(self, rows: int) -> None:
        table = pa.concat_tables(self._waiting)
        self._path.parent.mkdir(exist_ok=True)
        writer = self._writer = self._writer or pq.ParquetWriter(self._path, table.schema, write_page_checksum=True)
        writer.write_table(table[:rows].combine_chunks(), _ROW_GROUP_ROWS)
        self._waiting = [table[rows:]]
