"""Turns histories into rows on disk: windows to train on, and held-out events with all that came before them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.batches.events.histories import Histories, lists_of
from jagline.batches.events.split import Split, starts_run
from jagline.batches.keys.hashing import mix

HISTORY = "__history"  # item keys, oldest first
MOMENTS = "__moments"  # for each event, a number that events of one time share
TYPES = "__types"  # the keys of the events' types
WEIGHTS = "__weights"  # the events' weights, as the log has them
SECONDS = "__seconds"  # the events' times
TARGETS = "__targets"  # the keys of the held-out items
TARGET_WEIGHTS = "__target_weights"
EXAMPLE = "__example"  # a number that is the same wherever the same user is asked for the same items
FIRST_TIME = "__first_time"  # the time of the first held-out event, in seconds
FIRST_TARGET = "__first_target"  # that event's key
TRAIN, VALID, TEST = range(3)  # the values of a copied log's `part`
SPLITS = ("train", "valid", "test")
# An event of the log trains the sources, or the ranker, or is held out. A held-out log's events come after all those.
SOURCE_FOLD, RANKER_FOLD, HELD_OUT_FOLD, _LATER_LOG = range(4)
EVENTS = "events"  # the log's events with their folds, by user and time
UNTRAINED = "untrained"  # the item key of each event of the log that is held out
REQUESTS = "requests"  # rows like those of validation, with the ranker's fold as their targets
FINAL = "final"  # windows over the events that have not trained, for a model that has been measured to learn from
LAST = "last"  # the `FIRST_TARGET` that each user would be asked for in a split by last events, with its fold
TABLES = (*SPLITS, EVENTS, UNTRAINED, REQUESTS, FINAL, LAST)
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
    event_columns: Sequence[str] = ()  # those of `TYPES`, `WEIGHTS` and `SECONDS` that the model reads
    ranker_split: Split | None = None
    final_fold: int = SOURCE_FOLD  # the last fold that the final model learns from

    def queries(self, users: Histories, lengths: np.ndarray, asking: np.ndarray | None = None) -> dict[str, pa.Array]:
        """Returns a query from the first `lengths` events of each user, or of each of the users `asking`.

        Its features are those of the last of these events that is in the log itself, and not in a held-out log.
        """
        chosen = slice(None) if asking is None else asking
        starts = users.starts[chosen]
        logged = users.count(users.column("part") == TRAIN)[chosen]
        last_logged = starts + np.maximum(np.minimum(lengths, logged) - 1, 0)
        moments = pa.array(np.cumsum(starts_run(users.column("part"), users.column("time"))))
        lists = self._lists(users, starts, lengths) | {MOMENTS: lists_of(moments, starts, lengths)}
        return lists | self._features(users, last_logged)

    def validation_rows(self, users: Histories) -> pa.Table:
        users, folds = self._in_folds(users)
        return self._validation_rows(users, folds)

    def by_split(self, users: Histories) -> dict[str, pa.Table]:
        """Returns the rows of each of `SPLITS`, and of those other `TABLES` that the job needs."""
        last = self._last_targets(users)
        users, folds = self._in_folds(users)
        everyone = np.arange(len(users.starts))
        tables = {
            "train": self._windows(users, folds == SOURCE_FOLD),
            "valid": self._validation_rows(users, folds),
            "test": self._held_out(users, everyone, users.count(users.column("part") != TEST), users.lengths),
            EVENTS: self._events(users, folds),
            UNTRAINED: pa.table({"item_key": users.events["item_key"].filter(folds == HELD_OUT_FOLD)}),
        }
        keys = _event_keys(users)
        is_last = np.isin(keys, last) & (folds < _LATER_LOG)
        tables[LAST] = pa.table({FIRST_TARGET: keys[is_last], "fold": folds[is_last]})
        if self.ranker_split:
            tables[REQUESTS] = self._requests(users, folds, self.ranker_split)
        if self.final_fold > SOURCE_FOLD:
            tables[FINAL] = self._windows(users, folds <= self.final_fold, folds > SOURCE_FOLD)
        return tables

    def _in_folds(self, users: Histories) -> tuple[Histories, np.ndarray]:
        """Returns the users with their events in the order of their folds, and each event's fold."""
        folds = np.where(users.column("part") == TRAIN, SOURCE_FOLD, _LATER_LOG).astype(np.int8)
        is_target = _is_target(users)
        for split, fold in ((self.split, HELD_OUT_FOLD), (self.ranker_split, RANKER_FOLD)):
            if split:
                training = np.flatnonzero(folds == SOURCE_FOLD)
                order = (users.column(name)[training] for name in _ORDER)
                is_held_out = split.folds(*order, is_target=None if is_target is None else is_target[training]) > 0
                folds[training[is_held_out]] = fold
        if is_target is None:
            return users, folds
        # Where there is no order, the held-out targets lie anywhere among the other types' events.
        moved = np.lexsort((folds, np.repeat(np.arange(len(users.starts)), users.lengths)))
        return replace(users, events=users.events.take(moved)), folds[moved]

    def _validation_rows(self, users: Histories, folds: np.ndarray) -> pa.Table:
        before = users.count(folds < HELD_OUT_FOLD)
        if self.split and self.split.cuts:
            logged = users.count(folds < _LATER_LOG)
            if self.baskets:
                before = np.where(before > 0, before, _before_last_unit(users, self.split, folds < _LATER_LOG))
            before = np.where(self.split.measures(users.column("user_key")[users.starts]), before, logged)
        return self._held_out(users, np.arange(len(before)), before, users.count(users.column("part") != TEST))

    def _requests(self, users: Histories, folds: np.ndarray, split: Split) -> pa.Table:
        """Returns the ranker's requests: one for each of the last units in its fold, with all before it as the history.

        After a cut by time, a user is also asked for the whole fold, as in validation.
        """
        before = users.count(folds == SOURCE_FOLD)
        until = users.count(folds <= RANKER_FOLD)
        measured = split.measures(users.column("user_key")[users.starts]) & (until > before)
        if split.unit == "item":
            before = np.where(before > 0, before, _before_last_unit(users, split, folds <= RANKER_FOLD))
            asking = np.flatnonzero(measured & (before > 0))
            return self._held_out(users, asking, before[asking], until[asking])
        order = [users.column(name) for name in _ORDER]
        owners = np.repeat(np.arange(len(before)), users.lengths)
        asked = split.starts_asked_unit(*order, is_target=_is_target(users)) & (folds == RANKER_FOLD) & measured[owners]
        starts = np.flatnonzero(asked)
        later_units = np.searchsorted(owners[starts], owners[starts], "right") - np.arange(len(starts)) - 1
        starts = starts[later_units < split.most_units]
        bounds = np.append(np.flatnonzero(split.starts_unit(*order) | starts_run(folds)), len(folds))
        stops = bounds[np.searchsorted(bounds, starts, "right")]
        asking = owners[starts]
        has_several_units = (before > 0) & (users.count(asked) > 1)
        asking_whole_fold = np.flatnonzero(has_several_units) if split.cuts else np.zeros(0, np.int64)
        before = np.concatenate([starts - users.starts[asking], before[asking_whole_fold]])
        until = np.concatenate([stops - users.starts[asking], until[asking_whole_fold]])
        asking = np.concatenate([asking, asking_whole_fold])
        by_user = np.argsort(asking, kind="stable")
        return self._held_out(users, asking[by_user], before[by_user], until[by_user])

    def _windows(self, users: Histories, trains: np.ndarray, wanted: np.ndarray | None = None) -> pa.Table:
        """Cuts the events marked in `trains` into windows, from the newest backwards.

        Windows overlap by one event, so that each event but a user's first is a target once. With `wanted`, only the
        windows that end in such an event are made.
        """
        trains = trains & self._is_first_copy(users)
        users = users.filtered(trains)
        windows = -(-(users.lengths - 1) // self.max_length)
        steps_back = ranges(np.zeros_like(windows), windows) * self.max_length
        stops = np.repeat(users.starts + users.lengths, windows) - steps_back
        starts = np.maximum(stops - self.max_length - 1, np.repeat(users.starts, windows))
        if wanted is not None:
            chosen = wanted[trains][stops - 1]
            starts = starts[chosen]
            stops = stops[chosen]
        return pa.table(self._lists(users, starts, stops - starts) | self._features(users, starts))

    def _is_first_copy(self, users: Histories) -> np.ndarray:
        """Marks the events that are not a duplicate. Duplicates would teach that items follow themselves."""
        return starts_run(*map(users.column, _ORDER)) if self.baskets else np.ones(len(users.events), bool)

    def _events(self, users: Histories, folds: np.ndarray) -> pa.Table:
        names = [
            name for name in ("user_key", "item_key", "time", "type_key", "weight") if name in users.events.column_names
        ]
        table = pa.table(users.events.select(names)).append_column("fold", pa.array(folds))
        return table.filter((folds < _LATER_LOG) & self._is_first_copy(users))

    def _last_targets(self, users: Histories) -> np.ndarray:
        """Returns the key of the first target event in each user's last unit of the log."""
        logged = users.filtered(users.column("part") == TRAIN)
        if not len(logged.starts):
            return np.zeros(0, np.int64)
        split = Split(1, unit=(self.split or self.ranker_split or Split(1)).unit)
        is_target = _is_target(logged)
        held_out = split.folds(*map(logged.column, _ORDER), is_target=is_target) > 0
        events = np.flatnonzero(held_out if is_target is None else held_out & is_target)
        return np.asarray(_event_keys(logged)[events[starts_run(logged.column("user_key")[events])]])

    def _held_out(self, users: Histories, asking: np.ndarray, before: np.ndarray, until: np.ndarray) -> pa.Table:
        """Returns a row for each of the users `asking`, unless they have no target to be asked for.

        The first `before` events are its history, and its targets are among the later ones of the first `until`.
        """
        is_target = _is_target(users)
        targets = np.arange(len(users.events)) if is_target is None else np.flatnonzero(is_target)
        firsts = np.searchsorted(targets, users.starts[asking] + before)
        stops = np.searchsorted(targets, users.starts[asking] + until)
        asked = stops > firsts
        before = before[asked]
        lengths = (stops - firsts)[asked]
        first_targets = targets[firsts[asked]]
        chosen = targets[ranges(firsts[asked], lengths)]
        examples = mix(users.column("tie")[first_targets] + (before << 32 | lengths).astype(np.uint64))
        columns = self.queries(users, before, asking[asked]) | {
            TARGETS: _lists(users.events["item_key"].view(pa.int64()).take(chosen), lengths),
            EXAMPLE: examples.view(np.int64),
            FIRST_TIME: (users.column("time")[first_targets] // (self.clock_rate or 1)).astype(np.int64),
            FIRST_TARGET: _event_keys(users)[first_targets],
        }
        if WEIGHTS in self.event_columns:
            columns[TARGET_WEIGHTS] = _lists(users.events["weight"].take(chosen), lengths)
        return pa.table(columns)

    def _lists(self, users: Histories, starts: np.ndarray, lengths: np.ndarray) -> dict[str, pa.Array]:
        """Returns these runs of events as the lists that the model reads."""
        lists = {HISTORY: users.items(starts, lengths)}
        for name in self.event_columns:
            if name == SECONDS:
                values = pa.array(users.column("time") / (self.clock_rate or 1))
            else:
                values = users.events["type_key" if name == TYPES else "weight"]
            lists[name] = lists_of(values, starts, lengths)
        return lists

    def _features(self, users: Histories, events: np.ndarray) -> dict[str, pa.Array]:
        return {name: users.events[f"x{index}"].take(events) for index, name in enumerate(self.features)}


def _is_target(users: Histories) -> np.ndarray | None:
    """Marks the target events, or returns None if every event is one."""
    return users.column("is_target") if "is_target" in users.events.column_names else None


def _event_keys(users: Histories) -> np.ndarray:
    """Returns a key for each event, made from its user, item and time."""
    return mix(users.column("tie") + users.column("time").astype(np.int64).view(np.uint64)).view(np.int64)


def _lists(values: pa.Array, lengths: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values)


def _before_last_unit(users: Histories, split: Split, among: np.ndarray) -> np.ndarray:
    """Returns how many of each user's events precede the last unit that they can be asked for, or 0 if there is none.

    Only the events marked in `among` count. A user who first comes after a cut, as every session does, is asked for
    that unit.
    """
    asked = split.starts_asked_unit(*map(users.column, _ORDER), is_target=_is_target(users)) & among
    last_starts = np.maximum.reduceat(np.where(asked, np.arange(len(among)), 0), users.starts)
    return np.asarray(np.maximum(last_starts - users.starts, 0))


def write_examples(chunks: Iterable[Histories], folder: Path, examples: Examples) -> Counter[str]:
    """Writes `TABLE/BUCKET.parquet`, the same whichever rank does it. Returns counts of users, rows and targets."""
    counts: Counter[str] = Counter()
    for bucket, in_bucket in groupby(chunks, lambda users: users.bucket):
        files = {name: _EvenWriter(folder / name / f"{bucket:03d}.parquet") for name in TABLES}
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
    """Writes row groups of one size however the rows arrive, since the order of training follows from them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        rows = sum(map(len, self._waiting))
        if rows >= _ROW_GROUP_ROWS:
            self._flush(rows - rows % _ROW_GROUP_ROWS)

    def close(self) -> None:
        if rows := sum(map(len, self._waiting)):
            self._flush(rows)
        if self._writer is not None:
            self._writer.close()

    def _flush(self, rows: int) -> None:
        table = pa.concat_tables(self._waiting)
        self._path.parent.mkdir(exist_ok=True)
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._path, table.schema, write_page_checksum=True)
        self._writer.write_table(table[:rows].combine_chunks(), _ROW_GROUP_ROWS)
        self._waiting = [table[rows:]]
