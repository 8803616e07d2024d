"""`jagline prepare`: turns a raw log into a folder of ranking rows, with the config that trains on them."""

import json
import logging
import math
import os
import shutil
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from jagline.batches.events.database import DEFAULT_MEMORY, view
from jagline.batches.events.examples import SPLITS
from jagline.batches.events.interactions import read_interactions, unix_clock_rate
from jagline.batches.events.item_table import item_attributes
from jagline.batches.events.opening import LogRules, open_item_table, open_log
from jagline.batches.events.ranking.building import PART_ROWS, RowBuilder
from jagline.batches.events.ranking.items import write_timeline
from jagline.batches.events.ranking.log import RankingLog
from jagline.batches.events.ranking.negatives import ItemsByAge
from jagline.batches.events.ranking.opening import ranking_settings, renamed_attributes
from jagline.batches.events.ranking.settings import ITEMS, overlaid, training_config
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import Scoped
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.configs.common.versions import check_format
from jagline.configs.loading import ConfigLike, Overrides
from jagline.configs.prepare import FORMAT, PrepareConfig
from jagline.configs.run import RunConfig
from jagline.configs.yaml_text import dump_yaml
from jagline.trainer.runs.config_file import read_config
from jagline.trainer.runs.inputs import Data, PathLike, on_all_ranks
from jagline.trainer.runs.outputs import check_file, check_folder
from jagline.trainer.runs.sealed_folder import SealedFolder, appearing, on_the_same_disk, unfinished_upload
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runtime.alone import Alone
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.slurm import take_rank_from_slurm
from jagline.trainer.storage.locations import address_of, location

if TYPE_CHECKING:
    from jagline.trainer.runtime.distributed import World

logger = logging.getLogger("jagline")

MANIFEST = "prepared.json"
CONFIG = "config.yaml"
# The keys of `data` that describe the log. The user's other keys are copied into the folder's config.
_LOG_KEYS = {"train", "valid", "test", "label", "split", "valid_ratio", "text", "contract", "pinned", "where"}
_SMALLEST_DATABASE_BYTES = 128 << 20


def prepare(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: PathLike,
    events: Data = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    label: str | None = None,
    items: Data = None,
) -> dict[str, Any]:
    """Turns a log of events into labelled rows for a ranker, with history and count features.

    Without `label`, each event becomes a positive row with sampled negatives. With it, the rows are the log's own
    impressions. Every feature of a row comes from strictly earlier events.

    Args:
        config: A YAML file, a dict or a `RunConfig`. The keys under `prepare` and `events` steer this function, and
            most others are copied into the config that it writes.
        overrides: Settings that override `config`, such as `["prepare.negatives=4"]`.
        out: The folder or URI to write `train`, `valid`, `test` and `config.yaml` to. It must be new, empty or an
            earlier output of this function.
        events: The log: a file, folder, glob or URI, a list of those, a DataFrame or an Arrow table.
        user: The log's user column.
        item: The log's item column.
        time: The log's time column.
        label: A column of the log to predict, such as a click or a rating.
        items: A table of item attributes, which is copied into the folder and joined on the item.

    Returns:
        The counts of `events`, `users` and `events_without_rows`, and under `rows` the rows of each split.

    Raises:
        UserError: If a column is missing, if the log leaves no rows to train or test on, or if `out` holds something
            else.

    Example:
        ```python
        import pandas as pd

        from jagline.trainer import prepare

        events = [(user, (user + step) % 20, step) for user in range(100) for step in range(8)]
        log = pd.DataFrame(events, columns=["user", "item", "time"])
        counts = prepare(events=log, user="user", item="item", time="time", out="rows")
        print(counts["rows"])  # train on them with train("rows/config.yaml", out="runs/ranker")
        ```
    """
    take_rank_from_slurm()
    configure_logging()
    given = read_config(config, overrides)
    path = location(out).resolve()
    check_folder(location(out), lambda folder: bool(_manifest(folder) or unfinished_upload(folder)))
    columns = {role: name for role, name in {"user": user, "item": item, "time": time}.items() if name is not None}
    with_columns = given.replace(events=given.events.replace(**columns))
    _check_split(with_columns)
    if events is None:
        events = given.data.train or None
    if events is None:
        raise UserError("No log is set. Name it with --events.")
    if items is None:
        items = given.events.items or None

    events = on_all_ranks(events, given, [items])
    plain_log = open_log(events, with_columns, LogRules())
    log, settings, task = ranking_settings(plain_log, with_columns, label)
    item_source = None
    if items is not None:
        item_source = open_item_table(Scoped(items, events.pinned), with_columns, LogRules().filled_from(plain_log))
    inputs = [log.source, item_source, config if isinstance(config, str | os.PathLike) else None]
    replaced = _replaced_files(path, [source for source in inputs if source is not None], item_source is not None)
    if not settings.parts:
        rows = log.source.rows * (1 + (settings.negatives or 0))
        settings = settings.replace(parts=math.ceil(rows / PART_ROWS))

    world = _world(given)
    with ExitStack() as stack:
        folder = stack.enter_context(appearing(path, replaced)) if world.rank == 0 else None
        # The working folder lies on the draft's disk, so that the rows can be moved there without a copy.
        work = stack.enter_context(shared_scratch(world, on_the_same_disk(path)))
        (work / "rows").mkdir(exist_ok=True)
        counts, latest_time = _write_rows(log, item_source, settings, given, world, work / "rows", work)
        if folder is not None:
            for entry in (work / "rows").iterdir():
                entry.rename(folder.path / entry.name)
            settings = settings.replace(clock_rate=None if settings.timestamps else unix_clock_rate(latest_time))
            unused = [name for name in log.extras if name not in (log.label, *(settings.context or []))]
            values = training_config(settings, task, Path(), [entry.name for entry in folder.path.iterdir()], unused)
            _set_locations(values["data"], path, out)
            values = overlaid(values, _keys_to_copy(given, isinstance(config, RunConfig)))
            (folder.path / CONFIG).write_text(dump_yaml(values), encoding="utf-8")
            _seal(folder, counts)
    world.barrier()
    return counts


def _keys_to_copy(given: RunConfig, is_config_object: bool) -> dict[str, Any]:
    """Returns the user's settings that go into the folder's config, which are all that do not describe the log."""
    # A config object may no longer know which of its keys were set on purpose.
    values = given.model_dump(exclude_defaults=True) if is_config_object else given.model_dump(exclude_unset=True)
    values["data"] = {key: value for key, value in values.get("data", {}).items() if key not in _LOG_KEYS}
    return {key: value for key, value in values.items() if key not in ("events", "prepare")}


def _set_locations(data: dict[str, Any], path: Location, out: PathLike) -> None:
    """Points the `data` section's splits and side tables at where they will be once the folder is committed."""
    data |= {split: [address_of(path / split, out)] for split in SPLITS if split in data}
    for join in data.get("joins", ()):
        join["path"] = address_of(path / join["path"], out)


def _world(config: RunConfig) -> "World | Alone":
    """Returns the job's ranks. A single process gets a stand-in, so that it need not import torch."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed is not None and distributed.is_initialized()
    if not joined and os.environ.get("WORLD_SIZE", "1") == "1":
        return Alone()
    from jagline.trainer.runtime.distributed import join

    return join(config.train)


def _write_rows(
    log: RankingLog,
    items: Source | None,
    settings: PrepareConfig,
    config: RunConfig,
    world: "World | Alone",
    folder: Path,
    work: Path,
) -> tuple[dict[str, Any], float]:
    """Writes this rank's share of the rows to `folder`.

    Returns the counts of events and rows, and the log's latest time.
    """
    parts = settings.parts or 1
    rank_parts = range(parts * world.rank // world.size, parts * (world.rank + 1) // world.size)
    timelines = [work / "timelines" / f"{rank}.parquet" for rank in range(world.size)]
    rank_scratch = work / f"rank-{world.rank}"
    rank_scratch.mkdir()
    (work / "timelines").mkdir(exist_ok=True)
    # DuckDB gets half of the memory. The rest is for the part of the rows that is being built.
    memory = config.events.memory or DEFAULT_MEMORY
    database_memory = max(memory // 2, min(memory, _SMALLEST_DATABASE_BYTES))
    with read_interactions([log], work, world, database_memory) as interactions:
        connection = interactions.connection
        connection.execute("SET preserve_insertion_order = false")
        # Impressions of one time are one request, which is never split.
        unit: Any = None if settings.negatives else "time"
        if settings.negatives and config.events.same_time == "hash":
            unit = "event"
        split = interactions.split(2, config.data, unit)
        logger.info("%s", split.describe(chosen=config.data.split is None))
        logged = interactions.items()
        latest = interactions.latest_time()
        if items is not None and world.rank == 0:
            # Refuses a table that training would refuse.
            item_attributes(items, log.item, logged["item"].combine_chunks())
            pq.write_table(renamed_attributes(items, log, settings), folder / ITEMS)
        builder = RowBuilder(connection, log, ItemsByAge(logged), settings, rank_scratch, rank_parts)
        counts = sum(map(Counter, world.all_gather(builder.choose_rows(config.train.seed, split))), Counter[str]())
        _check_counts(counts, log, bool(split.cuts))
        write_timeline(connection, timelines[world.rank], settings.task is not None, world.rank, world.size)
        world.share(work / "timelines")
        view(connection, "timeline", timelines)
        builder.write_rows(folder)
    shutil.rmtree(rank_scratch)
    world.share(folder)
    totals = {name: counts[name] for name in ("events", "users", "events_without_rows")}
    return totals | {"rows": {split: counts[split] for split in SPLITS}}, latest


def _check_split(config: RunConfig) -> None:
    data = config.data
    if data.valid_ratio is not None and (data.split == "last" or not 0 < data.valid_ratio < 0.5):
        raise UserError("For a log, data.valid_ratio needs a split by time, and must lie between 0 and 0.5.")
    if data.valid or data.test:
        raise UserError(
            "prepare splits the log itself. Remove data.valid and data.test, and give all events as one log."
        )


def _check_counts(counts: Counter[str], log: RankingLog, by_time: bool) -> None:
    """Refuses a log that leaves nothing to train or test on."""
    name = log.source.name
    if counts["users"] == counts["events"] and not by_time:
        raise UserError(
            f"Every user of {name} has only one event, so there is no history to learn from and no last event to hold "
            f"out. Check that {log.user!r} is the user column, or set data.split=time."
        )
    if not counts["train"] and log.label is None:
        raise UserError(
            f"No event of {name} is left to train on: each is held out, is its item's first, or has no earlier item to "
            f"serve as a negative. Check that {log.item!r} holds items that recur, and {log.time!r} times that differ."
        )
    if not counts["test"] and log.label is not None:
        raise UserError(
            f"No user of {name} has events at two different times, so there is no last request to hold out. "
            f"Check the columns {log.user!r} and {log.time!r}, or set data.split=time."
        )
    if skipped := counts["events_without_rows"]:
        logger.info("%s events count only as history, as their item was new or had no rival.", f"{skipped:,}")


def _manifest(folder: Location) -> dict[str, Any] | None:
    """Returns the list of files of an earlier output in this folder, or None if there is none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format"])
        files = dict(manifest["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return None
    check_format(version, FORMAT, folder)
    return {"files": files}


def _replaced_files(path: Location, inputs: list[Source | PathLike], writes_items: bool) -> list[str]:
    """Returns the files of an earlier output, once it has checked that no input or file of the user's is in the way."""
    if (manifest := _manifest(path)) is None:
        return []
    earlier_files = {path / name for name in (*manifest["files"], MANIFEST)}
    for entry in (path / name for name in (*SPLITS, CONFIG, ITEMS, MANIFEST)):
        if entry.name != ITEMS or writes_items or entry in earlier_files:
            for file in entry.iterdir() if entry.is_dir() else [entry]:
                check_file(file, inputs, lambda existing: existing in earlier_files, "a file of prepared rows")
    return [*manifest["files"], MANIFEST]


def _seal(folder: SealedFolder[Path], counts: dict[str, Any]) -> None:
    for file in sorted(folder.path.rglob("*.*")):
        folder.add(file.relative_to(folder.path).as_posix())
    manifest = {"format": FORMAT, **counts, "files": dict(folder.checksums)}
    folder.seal(folder.path / MANIFEST, manifest)
