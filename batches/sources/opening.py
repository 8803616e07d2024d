"""Opens whatever a user gives as data, and returns a `Source`."""

import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from jagline.batches.sources.base import Source
from jagline.batches.sources.connector import ReadOptions
from jagline.batches.sources.files import redact
from jagline.batches.sources.memory import MemorySource
from jagline.batches.sources.registry import connector_for
from jagline.batches.sources.subset import matching_rows
from jagline.configs.contract import Contract
from jagline.configs.data import WHERE_KEYS, DataConfig, Pinned
from jagline.configs.run import RunConfig
from jagline.configs.text import TextConfig

__all__ = ["Scoped", "open_source", "pinned", "pins_for", "redact", "scoped"]

log = logging.getLogger("jagline")


@dataclass(frozen=True)
class Scoped:
    """A location as a run reads it: at the snapshot that the run has pinned, and only the rows that match `where`."""

    location: Any
    pinned: Pinned = field(default_factory=Pinned)
    where: str | None = None
    # the config key that `where` came from, for messages
    key: str = "data.where"


def scoped(location: Any, data: DataConfig, split: str | None = "train") -> Scoped:
    """Returns the location with the run's snapshots, and the condition that applies to `split`.

    `split` is `train`, `valid` or `test`. It is None for a side table, to which no condition applies.
    """
    if split not in WHERE_KEYS:
        return Scoped(location, data.pinned)
    return Scoped(location, data.pinned, getattr(data, WHERE_KEYS[split]), f"data.{WHERE_KEYS[split]}")


def open_source(
    location: Any,
    text: TextConfig | None = None,
    text_columns: Collection[str] = (),
    contract: Contract | None = None,
    every_row: bool = False,
) -> Source:
    """Opens a file, folder, glob or URI, a list of those, a table, Arrow data, a DataFrame or a list of dicts.

    `text_columns` stay strings in text files and folder names, even if every value looks like a number. Text is parsed
    as `contract` says; call `with_contract` on the result to apply the rest of it. With `every_row`, a row of text
    whose cells are all empty counts as a row.
    """
    scope = location if isinstance(location, Scoped) else Scoped(location)
    condition = None
    if scope.where:
        from jagline.batches.sources.condition import Condition  # This import is late because it loads DuckDB.

        condition = Condition(scope.where, scope.key, scope.pinned.now)
    source = scope.location
    if not isinstance(source, Source):
        connector = connector_for(scope.location)
        snapshot = scope.pinned.tables.get(connector.identity) if scope.pinned.tables and connector.newest() else None
        options = ReadOptions(
            snapshot, condition, text or TextConfig(), text_columns, contract or Contract(), every_row
        )
        source = connector.open(options)
        if not isinstance(source, Source):
            source = MemorySource(source, redact(connector.location), contract)
    return matching_rows(source, condition) if condition else source


def pinned(config: RunConfig) -> RunConfig:
    """Returns the config with the current time pinned, and the newest snapshot of each table that has none pinned."""
    data = config.data
    rows = data.stream.sample if data.is_stream else data.train
    locations = [rows, data.valid, data.test, config.events.items, *(join.path for join in data.joins)]
    pins = pins_for(filter(None, locations), any(getattr(data, key) for key in WHERE_KEYS.values()), data.pinned)
    return config if pins == data.pinned else config.replace(data=data.replace(pinned=pins))


def pins_for(locations: Iterable[Any], has_condition: bool, earlier: Pinned | None = None) -> Pinned:
    """Returns the snapshots and the time that all ranks must share, to read the same rows while the tables change."""
    earlier = earlier or Pinned()
    tables = dict(earlier.tables)
    for connector in map(connector_for, locations):
        if (snapshot := connector.newest()) and connector.identity not in tables:
            tables[connector.identity] = snapshot
            state = ", ".join(f"{name} {number}" for name, number in snapshot.items())
            log.info("Reading %s at %s.", redact(connector.location), state)
    return Pinned(now=earlier.now or (int(time.time()) if has_condition else None), tables=tables)
