"""A job's log, turned into rows on disk by all ranks together."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import is_list
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import SPLITS, TARGETS, HoldOut, write_examples
from jagline.batches.events.histories import histories
from jagline.batches.events.log import EventLog, database, view
from jagline.batches.planning.splits import Selection
from jagline.batches.side.files import ParquetStorage
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig
from jagline.configs.resolved import ResolvedEvents
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.trainer.runs.files import write_json
from jagline.trainer.runs.inputs import IN_MEMORY, Inputs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from jagline.trainer.runtime.distributed import World

FORMAT = 1
EVENTS_FOLDER = ".events"  # of a run. It can be made again from the log
_SUMMARY = "summary.json"
_SAMPLED_EVENTS, _SAMPLED_USERS = 1_000_000, 200_000
_EVENTS_PER_BUCKET, _FEWEST_BUCKETS, _MOST_BUCKETS = 1 << 20, 4, 256


def open_log(location: Any, config: RunConfig) -> Source:
    if isinstance(location, list) and IN_MEMORY in location:
        raise UserError("This config comes from a run on a log in memory. Pass the log again, as --events.")
    texts = [column for column, feature in config.features.items() if feature.text]
    return open_source(location, config.data.text, texts)


@dataclass
class Logs(Inputs):
    items: Source | None = None

    def files(self) -> dict[str, list[Any]]:
        return super().files() | {"items": [list(astuple(file)) for file in self.items.files] if self.items else []}


def open_logs(config: RunConfig, in_memory: Mapping[str, Any]) -> Logs:
    given = {split: getattr(config.data, split) for split in SPLITS} | {"items": config.events.items}
    locations = [in_memory.get(name, location or None) for name, location in given.items()]
    train, valid, test, items = (None if location is None else open_log(location, config) for location in locations)
    if train is None:
        raise UserError("No log is set. Name it with --events, or with data.train in the config.")
    for log in filter(None, (train, valid, test)):
        EventLog(log, config.events)
    if items:
        items.require(str(config.events.item))
    return Logs(train, valid, test, items)


@dataclass
class EventInputs(Inputs):
    """The rows that were made of `logs`. A run knows its data by the logs."""

    logs: Logs
    folder: Path
    summary: dict[str, Any]  # `user_features`, and counts of `users`, `targets` and each split's rows

    def files(self) -> dict[str, list[Any]]:
        return self.logs.files()

    def selections(self, data: DataConfig) -> tuple[Selection, Selection | None]:
        return Selection.everything(self.train), None

    def catalogue(self, item: str) -> Catalogue:
        items = pq.ParquetFile(self.folder / "items.parquet").read()
        attributes = ParquetStorage(self.logs.items, item, on=item) if self.logs.items else None
        return Catalogue.of(item, items["item"].combine_chunks(), items["events"].to_numpy(), attributes)

    def sampled_users(self) -> pa.Table:
        return pq.ParquetFile(self.folder / "users.parquet").read()


def event_inputs(logs: Logs, config: RunConfig, folder: Path, world: "World", reuse: bool = False) -> EventInputs:
    """With `reuse`, the rows in `folder` stay if they were made of these very logs."""
    summary = world.broadcast(lambda: stored_summary(folder) if reuse else None)
    if summary is None or summary["logs"] != logs.digest():
        summary = _write_rows(logs, config, folder, world)
    train, valid, test = (open_source(folder / split) if summary.get(split) else None for split in SPLITS)
    return EventInputs(train or logs.train, valid, test, logs, folder, summary)


def stored_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = dict(json.loads((folder / _SUMMARY).read_bytes()))
    except (OSError, ValueError):
        return None
    return summary if summary.get("format") == FORMAT else None


def _write_rows(logs: Inputs, config: RunConfig, folder: Path, world: "World") -> dict[str, Any]:
    events, source = ResolvedEvents.of(config), logs.train
    if not source.rows:
        raise UserError(f"{source.name} has no events.")
    extras = events.user_features
    if extras is None:
        others = [name for name in EventLog(source, events).other_columns if not matching(config.data.ignore, name)]
        extras = [name for name in others if not is_list(source.schema.field(name).type)]
    sources = (source, logs.valid, logs.test)
    parts = [EventLog(own, events, extras * (own is source)) if own else None for own in sources]
    if world.is_rank_zero:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "copy").mkdir(parents=True)
    world.barrier()
    for part, log in enumerate(parts):
        if log is not None:
            log.copy_to(folder / "copy" / f"{part}-{world.rank}.parquet", part, world.rank, world.size)
    world.barrier()
    copies = [
        folder / "copy" / f"{n}-{rank}.parquet" for n, log in enumerate(parts) if log for rank in range(world.size)
    ]
    with database(copies, folder / "copy" / f"spill-{world.rank}", events.memory, world.cores) as connection:
        view(connection, "logged", copies[: world.size])
        share, cut, kept = world.broadcast(lambda: _decide(connection, config, logs, len(extras)))
        columns = ["part", "time", *(f"x{old} AS x{new}" for new, old in enumerate(kept))]
        buckets = min(max(source.rows // _EVENTS_PER_BUCKET, _FEWEST_BUCKETS), _MOST_BUCKETS)
        features, users = (
            [extras[index] for index in kept],
            histories(connection, columns, buckets, world.rank, world.size),
        )
        ours = write_examples(users, folder, HoldOut(share, cut), events.max_length, features)
        counts = sum(map(Counter, world.all_gather(ours)), Counter[str]())
        summary = {"format": FORMAT, "logs": logs.digest(), "user_features": features, **counts}
        if world.is_rank_zero:
            kind = source.schema.field(source.require(str(events.item))).type
            _write_items(connection, folder, kind, held_out=logs.valid is None)
            _write_users(connection, folder, dict(zip(features, kept, strict=True)), counts["users"])
    if world.is_rank_zero:
        shutil.rmtree(folder / "copy")
        write_json(folder / _SUMMARY, summary)
    world.barrier()
    return summary


def _decide(connection: "DuckDBPyConnection", config: RunConfig, logs: Inputs, extras: int) -> list[Any]:
    """The share of users that validate, the time after which events do, and the extra columns that are kept."""
    data, share, cut, stride = config.data, 0.0, None, -(-logs.train.rows // _SAMPLED_EVENTS)
    if data.split not in (None, "random", "time"):
        raise UserError(f"A log cannot be split by {data.split}. Leave data.split unset, or set it to time.")
    if logs.valid is None and data.valid_ratio != 0 and data.split == "time":
        times = np.sort(connection.sql(f"SELECT time FROM logged WHERE tie % {stride} = 0").fetchnumpy()["time"])
        earlier = times[: int(len(times) * (1 - (data.valid_ratio or 0.1)))]
        if not len(earlier := earlier[earlier < times[-1]]):
            raise UserError(f"Cannot split {logs.train.name} by time: nearly all its events have the same one.")
        cut = earlier[-1].item()
    elif logs.valid is None and data.valid_ratio != 0:
        users = connection.sql("SELECT count(DISTINCT user_key) FROM logged").fetchall()[0][0]
        share = min(data.valid_ratio or 1.0, ResolvedEvents.of(config).valid_users / users)
    kept = list(range(extras))
    if config.events.user_features is None:
        varying = "SELECT 1 FROM logged WHERE hash(user_key) % {} = 0 GROUP BY user_key HAVING min(x{}) <> max(x{})"
        kept = [n for n in kept if not connection.sql(varying.format(stride, n, n)).limit(1).fetchall()]
    return [share, cut, kept]


def _write_items(connection: "DuckDBPyConnection", folder: Path, kind: pa.DataType, held_out: bool) -> None:
    """Each item as the log writes it, with its events less those held out."""
    query = "SELECT item_key, any_value(item) AS item, count(*) AS events FROM logged GROUP BY 1 ORDER BY 1"
    items = connection.sql(query).to_arrow_table()
    keys, events = items["item_key"].to_numpy(), items["events"].to_numpy().copy()
    for path in (folder / "valid").glob("*.parquet") if held_out else ():
        for rows in pq.ParquetFile(path).iter_batches(columns=[TARGETS]):
            np.subtract.at(events, np.searchsorted(keys, rows.column(0).flatten().to_numpy().view(np.uint64)), 1)
    pq.write_table(pa.table({"item": items["item"].cast(kind), "events": events}), folder / "items.parquet")


def _write_users(connection: "DuckDBPyConnection", folder: Path, columns: Mapping[str, int], users: int) -> None:
    """A sample with a row per user, for schema inference."""
    table = pa.table({})
    if columns:
        firsts = ", ".join(f"arg_min_null(x{index}, (time, tie))" for index in columns.values())
        sampled = f"hash(user_key) % {-(-users // _SAMPLED_USERS)} = 0"
        table = connection.sql(
            f"SELECT {firsts} FROM logged WHERE {sampled} GROUP BY user_key ORDER BY user_key"
        ).to_arrow_table()
    pq.write_table(table.rename_columns(list(columns)), folder / "users.parquet")
