"""Samples a topic's first rows, to infer the features from. Training reads these rows again."""

import json
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from jagline.batches.sources.plain import plain_table
from jagline.batches.stream.kafka.inlet import bad_message
from jagline.batches.stream.kafka.messages import Rows, read_message
from jagline.batches.stream.kafka.offsets import Position
from jagline.batches.stream.kafka.topic import Topic
from jagline.batches.stream.reader import SAMPLING_SECONDS
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig

# With this many rows, a pause in the topic ends the sampling.
_ENOUGH_ROWS = 1000
_PAUSE_SECONDS = 3.0
_ODD_SHARE = 0.05


class JsonLines:
    """JSON objects whose types are to be inferred as a file's are.

    `slice` writes some of them to a file in `folder`.
    """

    def __init__(self, rows: list[dict[str, Any]], folder: Path) -> None:
        self._rows = rows
        self._folder = folder

    def __len__(self) -> int:
        return len(self._rows)

    def slice(self, start: int, rows: int) -> Path:
        path = self._folder / f"the-topics-rows-{start}-to-{start + rows}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in self._rows[start : start + rows]), "ascii")
        return path


def first_rows(
    topic: Topic, positions: Mapping[int, Position], ends: Mapping[int, int], data: DataConfig, folder: Path
) -> pa.Table | JsonLines:
    """Returns the topic's first rows that are in its most common form, so that no stray message decides a type."""
    contents = _first_messages(topic, positions, ends, data)
    objects = [row for rows in contents if isinstance(rows, list) for row in rows]
    batches = [rows for rows in contents if not isinstance(rows, list)]
    if len(objects) >= sum(map(len, batches)):
        return JsonLines(_without_odd_kinds(objects), folder)
    by_schema: dict[pa.Schema, list[pa.RecordBatch]] = {}
    for batch in map(plain_table, batches):
        by_schema.setdefault(batch.schema, []).append(batch)
    return pa.Table.from_batches(max(by_schema.values(), key=lambda alike: sum(map(len, alike))))


def _first_messages(
    topic: Topic, positions: Mapping[int, Position], ends: Mapping[int, int], data: DataConfig
) -> list[Rows]:
    config = data.stream
    topic.assign({partition: position.offset for partition, position in positions.items()}, ends)
    contents: list[Rows] = []
    errors: list[UserError] = []
    rows = 0
    first_row_at = None
    active_at = time.monotonic()
    while rows < config.sample_rows and len(errors) < max(config.sample_rows, _ENOUGH_ROWS):
        for partition, polled in topic.poll().items():
            active_at = time.monotonic()
            for offset, value in zip(polled.offsets, polled.values, strict=True):
                try:
                    contents.append([] if value is None else read_message(value, config.max_batch_bytes))
                    rows += len(contents[-1])
                except UserError as error:
                    errors.append(bad_message(topic, partition, offset, str(error)))
        if errors and data.on_error == "fail":
            raise errors[0]
        now = time.monotonic()
        first_row_at = first_row_at or (now if rows else None)
        patience = min(config.idle_timeout or float("inf"), _PAUSE_SECONDS if rows >= _ENOUGH_ROWS else float("inf"))
        is_quiet = now - active_at > patience
        if (topic.is_caught_up and (ends or is_quiet)) or (first_row_at and now - first_row_at > SAMPLING_SECONDS):
            break
        if is_quiet:
            topic.describe()  # This raises if the broker is down.
            active_at = now
    if not rows:
        cause = f"None of its {len(errors):,} first messages can be read. {errors[0]}" if errors else ""
        raise UserError(f"The stream ended without a row: {topic.address} has none to train on. {cause}".rstrip())
    return contents


def _without_odd_kinds(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leaves out the few rows with, say, a word where the others have a number."""

    def kinds(row: dict[str, Any]) -> list[tuple[str, type]]:
        return [(key, float if type(value) is int else type(value)) for key, value in row.items() if value is not None]

    counts = Counter(pair for row in rows for pair in kinds(row))
    totals: Counter[str] = Counter()
    for (key, _), count in counts.items():
        totals[key] += count
    odd = {pair for pair, count in counts.items() if count < _ODD_SHARE * totals[pair[0]]}
    # A message of another kind altogether would bring columns that no other row has.
    usual = {key for key, count in totals.items() if count >= _ODD_SHARE * len(rows)}
    kept = [row for row in rows if odd.isdisjoint(kinds(row)) and not usual.isdisjoint(row)]
    return kept if 2 * len(kept) > len(rows) else rows
