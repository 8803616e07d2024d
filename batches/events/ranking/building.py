"""Builds one rank's share of the rows. Users are hashed into parts, and only one part is in memory at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import is_list, is_text
from jagline.batches.events.database import chunks
from jagline.batches.events.examples import SPLITS
from jagline.batches.events.ranking.items import ItemTimeline
from jagline.batches.events.ranking.log import RankingLog
from jagline.batches.events.ranking.negatives import ItemsByAge, with_negatives
from jagline.batches.events.ranking.rows import Candidates, column_names, features
from jagline.batches.events.ranking.users import UserEvents, runs
from jagline.batches.events.split import Split
from jagline.batches.keys import compiled
from jagline.configs.prepare import PrepareConfig

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PART_ROWS = 500_000
_VALUES_PER_ROW = 8  # The searches for one row cost NumPy about as much as encoding this many values.
_ROW_GROUP_ROWS = 1 << 15
_ROW_GROUP_ENTRIES = 1 << 21


class RowBuilder:
    """Writes the rows of some parts. Call `choose_rows`, and then `write_rows`.

    The files depend on `settings.parts`, but not on which rank writes them.
    """

    def __init__(
        self,
        database: "DuckDBPyConnection",
        log: RankingLog,
        items: ItemsByAge,
        settings: PrepareConfig,
        scratch: Path,
        parts: range,
    ) -> None:
        self._database = database
        self._log = log
        self._settings = settings
        self._scratch = scratch
        self._parts = parts
        self._items = items
        self._filled: list[int] = []  # the parts that have rows

    def choose_rows(self, seed: int, split: Split) -> Counter[str]:
        """Decides each row's event, item and split. Returns counts of the rows by split, and of events and users."""
        counts = Counter[str]()
        negatives = self._settings.negatives
        for part, table in self._events_by_part():
            events = UserEvents(table)
            if negatives:
                positions, items = with_negatives(events, self._items, negatives, seed)
            else:
                positions = np.arange(len(events))
                items = self._items.numbers(events.item_keys)
            splits = split.folds(events.hashes, events.times, events.columns["tie"].to_numpy())
            counts.update(dict(zip(SPLITS, np.bincount(splits[positions], minlength=3).tolist(), strict=True)))
            counts["users"] += int(np.count_nonzero(events.user_starts == np.arange(len(events))))
            counts["events"] += len(events)
            counts["events_without_rows"] += int(np.count_nonzero(np.bincount(positions, minlength=len(events)) == 0))
            if not len(positions):
                continue
            pq.write_table(table, self._events_file(part), use_dictionary=False, write_statistics=False)
            np.savez(self._rows_file(part), positions=_narrow(positions), items=_narrow(items), splits=_narrow(splits))
            compiled.count_work(_VALUES_PER_ROW * len(positions))
            self._filled.append(part)
        return counts

    def write_rows(self, folder: Path) -> None:
        """Computes the rows' features, and writes them. The database must have the view `timeline` by now."""
        if not self._filled:
            return
        timeline = ItemTimeline(self._database, self._scratch)
        item_ranges = timeline.ranges(self._items.keys)
        for part in self._filled:
            self._write_part(folder, part, timeline, *item_ranges)

    def _write_part(
        self, folder: Path, part: int, timeline: ItemTimeline, item_starts: np.ndarray, item_stops: np.ndarray
    ) -> None:
        log = self._log
        settings = self._settings
        names = column_names(settings)
        events = UserEvents(_read(self._events_file(part)))
        requests = events.requests(by_event=bool(settings.negatives)).view(np.int64)
        with np.load(self._rows_file(part)) as stored:
            positions = stored["positions"].astype(np.int64)
            items = stored["items"].astype(np.int64)
            splits = stored["splits"][positions]

        def row_group(rows: np.ndarray) -> pa.Table:
            row_events = positions[rows]
            row_items = items[rows]
            keys = self._items.keys[row_items]
            times = events.times[row_events]
            columns = {
                names["request"]: pa.array(requests[row_events]),
                log.user: events.columns["user"].take(row_events),
                log.item: self._items.items.take(row_items),
                log.time: pa.array(times, log.time_type),
            }
            if settings.negatives:
                columns[names["label"]] = pa.array((keys == events.item_keys[row_events]).astype(np.int8))
            columns |= {name: events.columns[f"x{index}"].take(row_events) for index, name in enumerate(log.extras)}
            states = timeline.before(item_starts[row_items], item_stops[row_items], times)
            candidates = Candidates(
                events.user_starts[row_events], events.moment_starts[row_events], times, keys, states
            )
            return pa.table(columns | features(events, candidates, settings))

        longest = min(int((events.moment_starts - events.user_starts).max()), settings.history or 1)
        size = max(min(_ROW_GROUP_ROWS, _ROW_GROUP_ENTRIES // max(longest, 1)), 1)
        for index, split in enumerate(SPLITS):
            rows = np.flatnonzero(splits == index)
            if len(rows):
                (folder / split).mkdir(exist_ok=True)
                path = folder / split / f"part-{part:07}.parquet"
                with _writer(path, row_group(rows[:0]).schema) as writer:
                    for start in range(0, len(rows), size):
                        writer.write_table(row_group(rows[start : start + size]))

    def _events_by_part(self) -> Iterator[tuple[int, pa.Table]]:
        count = self._settings.parts or 1
        in_our_parts = f"((user_hash >> 32) * {count}) >> 32 BETWEEN {self._parts.start} AND {self._parts.stop - 1}"

        def pieces() -> Iterator[tuple[int, pa.RecordBatch]]:
            for chunk in chunks(self._database, self._log.sorted_events(in_our_parts)):
                parts = (chunk["user_hash"].to_numpy() >> 32) * count >> 32
                for start, stop in zip(*map(np.unique, runs(parts)), strict=True):
                    yield int(parts[start]), chunk[start:stop]

        for part, part_pieces in groupby(pieces(), lambda piece: piece[0]):
            yield part, pa.Table.from_batches([piece for _, piece in part_pieces])

    def _events_file(self, part: int) -> Path:
        return self._scratch / f"events-{part}.parquet"

    def _rows_file(self, part: int) -> Path:
        return self._scratch / f"rows-{part}.npz"


def _writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Opens a writer without statistics, or dictionaries of numbers, which would double its time and save no space."""
    texts = [field.name for field in schema if is_text(field.type)]
    texts += [
        f"{field.name}.list.element" for field in schema if is_list(field.type) and is_text(field.type.value_type)
    ]
    return pq.ParquetWriter(path, schema, use_dictionary=texts, write_statistics=False)


def _narrow(numbers: np.ndarray) -> np.ndarray:
    """Returns non-negative integers in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max()))


def _read(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)
