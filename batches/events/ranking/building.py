"""One rank's share of the rows. Users fall into parts by their hash, and only one part is in memory at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.events.log import chunks, view
from jagline.batches.events.ranking.items import item_states
from jagline.batches.events.ranking.log import RankingLog
from jagline.batches.events.ranking.negatives import Catalogue, with_negatives
from jagline.batches.events.ranking.rows import Candidates, column_names, features
from jagline.batches.events.ranking.splits import SPLITS, by_last_events
from jagline.batches.events.ranking.users import UserEvents, runs
from jagline.configs.prepare import PrepareConfig

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PART_ROWS = 500_000
_ROW_GROUP_ROWS, _ROW_GROUP_ENTRIES = 1 << 15, 1 << 21


class RowBuilder:
    """Call `choose_rows`, then `write_rows`. The files depend on `settings.parts`, but not on who writes them."""

    def __init__(
        self, database: "DuckDBPyConnection", log: RankingLog, settings: PrepareConfig, scratch: Path, parts: range
    ) -> None:
        self._database, self._log, self._settings, self._scratch, self._parts = database, log, settings, scratch, parts
        self._catalogue = Catalogue(database)
        self._filled: list[int] = []

    def choose_rows(self, seed: int, cuts: np.ndarray | None) -> Counter[str]:
        """Settles each row's event, item and split. Counts the rows by split, and the events and users."""
        counts, numbered, negatives = Counter[str](), 0, self._settings.negatives
        (self._scratch / "questions").mkdir(parents=True)
        for part, table in self._events_by_part():
            events = UserEvents(table)
            if negatives:
                positions, items = with_negatives(events, self._catalogue, negatives, seed)
            else:
                positions, items = np.arange(len(events)), self._catalogue.numbers(events.item_keys)
            splits = by_last_events(events, bool(negatives)) if cuts is None else np.searchsorted(cuts, events.times)
            counts.update(dict(zip(SPLITS, np.bincount(splits[positions], minlength=3).tolist(), strict=True)))
            counts["users"] += int(np.count_nonzero(events.user_starts == np.arange(len(events))))
            counts["events"] += len(events)
            counts["events_without_rows"] += int(np.count_nonzero(np.bincount(positions, minlength=len(events)) == 0))
            if not len(positions):
                continue
            questions = {
                "number": np.arange(numbered, numbered := numbered + len(positions)),
                "item_key": self._catalogue.keys[items],
                "time": events.times[positions],
                "position": positions,
                "item": items,
                "split": splits[positions].astype(np.int8),
            }
            pq.write_table(table, self._events_file(part), use_dictionary=False)
            pq.write_table(pa.table(questions), self._questions_file(part), use_dictionary=False)
            self._filled.append(part)
        return counts

    def write_rows(self, folder: Path) -> None:
        """The database must have the view `timeline` by now."""
        if not self._filled:
            return
        database, answered = self._database, self._scratch / "answers.parquet"
        view(database, "questions", list(map(self._questions_file, self._filled)))
        database.sql(item_states("questions")).write_parquet(str(answered))  # a join and a sort at once need twice
        view(database, "answers", [answered])
        answers = chunks(database, "SELECT * EXCLUDE (number) FROM answers ORDER BY number")
        waiting: list[pa.RecordBatch] = []
        for part in self._filled:
            questions = _read(self._questions_file(part))
            while sum(len(chunk) for chunk in waiting) < len(questions):
                waiting.append(next(answers))
            states = pa.Table.from_batches(waiting).combine_chunks()
            waiting = states.slice(len(questions)).to_batches()
            self._write_part(folder, part, questions, states)

    def _write_part(self, folder: Path, part: int, questions: pa.Table, states: pa.Table) -> None:
        log, settings, names = self._log, self._settings, column_names(self._settings)
        events = UserEvents(_read(self._events_file(part)))
        requests = events.requests(by_event=bool(settings.negatives)).view(np.int64)
        positions, items, splits = (questions[name].to_numpy() for name in ("position", "item", "split"))

        def row_group(rows: np.ndarray) -> pa.Table:
            at, keys = positions[rows], self._catalogue.keys[items[rows]]
            columns = {
                names["request"]: pa.array(requests[at]),
                log.user: events.columns["user"].take(at),
                log.item: self._catalogue.items.take(items[rows]),
                log.time: pa.array(events.times[at], log.time_type),
            }
            if settings.negatives:
                columns[names["label"]] = pa.array((keys == events.item_keys[at]).astype(np.int8))
            columns |= {name: events.columns[f"x{index}"].take(at) for index, name in enumerate(log.extras)}
            earlier = events.user_starts[at], events.moment_starts[at]
            candidates = Candidates(*earlier, events.times[at], keys, states.take(rows))
            return pa.table(columns | features(events, candidates, settings))

        longest = min(int((events.moment_starts - events.user_starts).max()), settings.history or 1)
        size = max(min(_ROW_GROUP_ROWS, _ROW_GROUP_ENTRIES // max(longest, 1)), 1)
        for index, split in enumerate(SPLITS):
            if len(rows := np.flatnonzero(splits == index)):
                (folder / split).mkdir(exist_ok=True)
                path = folder / split / f"part-{part:07}.parquet"
                with pq.ParquetWriter(path, row_group(rows[:0]).schema) as writer:
                    for start in range(0, len(rows), size):
                        writer.write_table(row_group(rows[start : start + size]))

    def _events_by_part(self) -> Iterator[tuple[int, pa.Table]]:
        count = self._settings.parts or 1
        ours = f"((user_hash >> 32) * {count}) >> 32 BETWEEN {self._parts.start} AND {self._parts.stop - 1}"

        def pieces() -> Iterator[tuple[int, pa.RecordBatch]]:
            for chunk in chunks(self._database, self._log.sorted_events(ours)):
                parts = (chunk["user_hash"].to_numpy() >> 32) * count >> 32
                for start, stop in zip(*map(np.unique, runs(parts)), strict=True):
                    yield int(parts[start]), chunk[start:stop]

        for part, own in groupby(pieces(), lambda piece: piece[0]):
            yield part, pa.Table.from_batches([piece for _, piece in own])

    def _events_file(self, part: int) -> Path:
        return self._scratch / f"events-{part}.parquet"

    def _questions_file(self, part: int) -> Path:
        return self._scratch / "questions" / f"{part}.parquet"


def _read(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)
