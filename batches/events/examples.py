"""From histories to rows on disk: windows to train on, and held-out events with all that came before them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import ranges
from jagline.batches.events.histories import Histories
from jagline.configs.common.hashing import uniform

HISTORY, TARGETS = "__history", "__targets"
TRAIN, VALID, TEST = range(3)  # the values of a copied log's `part`
SPLITS = ("train", "valid", "test")
_USER_SALT = 19
_ROW_GROUP_ROWS = 1 << 15


@dataclass(frozen=True)
class HoldOut:
    """Which of the training log's events validate: those after `cut`, or else the last of `share` of the users."""

    share: float = 0.0
    cut: float | None = None

    def counts(self, users: Histories, logged: np.ndarray) -> np.ndarray:
        """Per user. `logged` marks the events of the training log."""
        if self.cut is not None:
            return users.count(logged & (users.events["time"].to_numpy() > self.cut))
        chosen = uniform(users.events["user_key"].to_numpy()[users.starts], _USER_SALT) < self.share
        return (chosen & (users.count(logged) > 1)).astype(np.int64)


def examples(users: Histories, hold_out: HoldOut, max_length: int, features: Sequence[str]) -> dict[str, pa.Table]:
    """By split. `features` name the log's extra columns, which a row takes from an event that it has as input."""
    parts = users.events["part"].to_numpy()
    logged, given_valid = users.count(parts == TRAIN), users.count(parts == VALID)
    trained = logged - hold_out.counts(users, parts == TRAIN)

    def rows(starts: np.ndarray, lengths: np.ndarray, known_at: np.ndarray) -> dict[str, pa.Array]:
        own = {name: users.events[f"x{index}"].take(known_at) for index, name in enumerate(features)}
        return {HISTORY: users.items(starts, lengths), **own}

    def held_out(before: np.ndarray, until: np.ndarray) -> pa.Table:
        last_logged = users.starts + np.maximum(np.minimum(before, logged) - 1, 0)
        starts, known_at, before, until = (own[until > before] for own in (users.starts, last_logged, before, until))
        columns = rows(starts, before, known_at)
        return pa.table(columns | {TARGETS: users.items(starts + before, until - before)})

    # Windows overlap by one event, so that each event but a user's first is a target once. The newest is whole.
    windows = np.maximum(-(-(trained - 1) // max_length), 0)
    stops = np.repeat(users.starts + trained, windows) - ranges(np.zeros_like(windows), windows) * max_length
    starts = np.maximum(stops - max_length - 1, np.repeat(users.starts, windows))
    return {
        "train": pa.table(rows(starts, stops - starts, starts)),
        "valid": held_out(trained, logged + given_valid),
        "test": held_out(logged + given_valid, users.lengths),
    }


def write_examples(
    chunks: Iterable[Histories], folder: Path, hold_out: HoldOut, max_length: int, features: Sequence[str]
) -> Counter[str]:
    """Writes `SPLIT/BUCKET.parquet`, the same whichever rank does it. Returns counts of users, rows and targets."""
    counts: Counter[str] = Counter()
    for bucket, own in groupby(chunks, lambda users: users.bucket):
        files = {split: _EvenWriter(folder / split / f"{bucket:03d}.parquet") for split in SPLITS}
        for users in own:
            counts["users"] += len(users.starts)
            for split, table in examples(users, hold_out, max_length, features).items():
                files[split].write(table)
                counts[split] += len(table)
                counts["targets"] += (split == "train") * (len(table[HISTORY].combine_chunks().values) - len(table))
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
