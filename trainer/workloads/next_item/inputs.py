"""Turns a job's logs into training rows on disk. All ranks do that together."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import is_list
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.encoder import EventEncoder, examples_for
from jagline.batches.events.examples import (
    FINAL,
    HELD_OUT_FOLD,
    RANKER_FOLD,
    SOURCE_FOLD,
    SPLITS,
    TABLES,
    UNTRAINED,
    write_examples,
)
from jagline.batches.events.fit import with_log_defaults
from jagline.batches.events.interactions import Interactions, read_interactions
from jagline.batches.events.item_table import item_attributes
from jagline.batches.events.log import EventLog
from jagline.batches.events.opening import LogRules, open_item_table, open_log
from jagline.batches.events.split import Split
from jagline.batches.events.traits import LogTraits, find_traits
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import open_source, scoped
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.trainer.runs.files import write_json
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Inputs, digest_of, files_of
from jagline.trainer.storage.working import working_folder
from jagline.trainer.workloads.next_item.validation import caveats, validation_split

if TYPE_CHECKING:
    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.training.prepared import Prepared

FORMAT = 3
EVENTS_FOLDER = ".events"  # the rows' folder in a run; it can be made again from the log
_SUMMARY = "summary.json"
_SAMPLED_USERS = 200_000  # schema inference looks at the features of about this many users
# Users are hashed into buckets, whose histories are held in memory one bucket at a time.
_EVENTS_PER_BUCKET = 1 << 20
_FEWEST_BUCKETS = 4
_MOST_BUCKETS = 256


@dataclass
class Logs:
    """The opened logs of a job, with its item table and the rules by which their values are read."""

    train: EventLog
    valid: EventLog | None
    test: EventLog | None
    items: Source | None
    rules: LogRules

    @classmethod
    def open(cls, config: RunConfig, in_memory: Mapping[str, Any], rules: LogRules) -> Self:
        configured = {split: getattr(config.data, split) for split in SPLITS} | {"items": config.events.items}
        locations = {name: in_memory.get(name, paths or None) for name, paths in configured.items()}
        locations = {
            name: None if data is None else scoped(data, config.data, name) for name, data in locations.items()
        }
        if any(name not in in_memory and IN_MEMORY in (paths or ()) for name, paths in configured.items()):
            raise UserError("This config comes from a run on a log in memory. Pass the log again, as --events.")
        if locations["train"] is None:
            raise UserError("No log is set. Name it with --events, or with data.train in the config.")
        train = open_log(locations["train"], config, rules, trained_on=True)
        rules = rules.filled_from(train)
        valid = None if locations["valid"] is None else open_log(locations["valid"], config, rules)
        test = None if locations["test"] is None else open_log(locations["test"], config, rules)
        items = None if locations["items"] is None else open_item_table(locations["items"], config, rules)
        return cls(train, valid, test, items, rules)

    def files(self) -> dict[str, list[Any]]:
        logs = {"train": self.train, "valid": self.valid, "test": self.test}
        return files_of({name: log.source if log else None for name, log in logs.items()} | {"items": self.items})


@dataclass
class EventInputs(Inputs):
    """The rows that were made from `logs`. The run records the logs as its input files, and not these rows."""

    logs: Logs
    folder: Path
    summary: dict[str, Any]  # what `_write_rows` found and decided, with counts of events, users and rows

    def files(self) -> dict[str, list[Any]]:
        return self.logs.files()

    def name_as_before(self, plan: DataPlan, job: Mapping[str, Any]) -> None:
        """Does nothing, since the rows lie in the run's own folder, where their names never change."""

    def selections(self, data: DataConfig) -> tuple[Selection, Selection | None]:
        return Selection.everything(self.train), None

    def catalogue(self, item: str, parent: Catalogue | None, with_held_out: bool = False) -> Catalogue:
        """Returns the log's catalogue. It keeps the items of a `parent` catalogue, even those with no event here."""
        stored = pq.ParquetFile(self.folder / "items.parquet").read()
        items = stored["item"].combine_chunks()
        events = stored["all_events" if with_held_out else "events"].to_numpy()
        attributes = item_attributes(self.logs.items, item, items) if self.logs.items else None
        if parent:
            items, events = parent.followed_by(items, events)
        return Catalogue.of(item, items, events, attributes)

    def final_rows(self) -> Selection | None:
        return self.rows(FINAL)

    def rows(self, table: str) -> Selection | None:
        """Returns one of the tables that `write_examples` wrote, or None if it is empty."""
        return Selection.everything(open_source(self.folder / table)) if self.summary.get(table) else None

    @property
    def traits(self) -> LogTraits:
        return LogTraits(**self.summary["traits"])

    def sampled_users(self) -> pa.Table:
        return pq.ParquetFile(self.folder / "users.parquet").read()


class Past(NamedTuple):
    """What a job must respect of the jobs before it."""

    resumes: bool = False
    traits: LogTraits | None = None  # those of the model whose weights the job starts from
    trained_until: int | None = None  # the last second that a parent or the served model has trained on


def inputs_of(prepared: "Prepared") -> EventInputs:
    return cast(EventInputs, prepared.inputs)


def event_encoder(encoder: Encoder) -> EventEncoder:
    """Narrows the type of an encoder that shared code hands to this workload."""
    assert isinstance(encoder, EventEncoder)
    return encoder


def event_inputs(logs: Logs, config: RunConfig, run: RunFolder, world: "World", past: Past) -> EventInputs:
    """Writes the job's rows, and opens them. All ranks must call it.

    A job that resumes reuses the rows in the run's folder, if they are complete and were made from these very logs.
    """
    folder = working_folder(run.path) / EVENTS_FOLDER
    summary = world.broadcast(lambda: stored_summary(folder) if past.resumes else None)
    if summary is None or summary["logs"] != digest_of(logs.files()):
        world.on_each_disk(folder, lambda: _clear(folder, run))
        summary = _write_rows(logs, config, folder, world, past)
    train, valid, test = (open_source(folder / split) if summary.get(split) else None for split in SPLITS)
    return EventInputs(train or logs.train.source, valid, test, logs, folder, summary)


def stored_summary(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's summary, or None unless the folder is complete and in the current format."""
    try:
        summary = dict(json.loads((folder / _SUMMARY).read_bytes()))
    except (OSError, ValueError):
        return None
    return summary if summary.get("format") == FORMAT and summary.get("files") == _file_sizes(folder) else None


def _file_sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*.parquet")}


def _clear(folder: Path, run: RunFolder) -> None:
    """Empties the folder, which must lie in a run or hold our summary.

    An empty summary is written first, so that a later job knows the folder as ours even if this one is killed.
    """
    if folder.exists():
        if not (run.exists or (folder / _SUMMARY).is_file()):
            raise UserError(f"{folder} was not written by jagline, so it stays as it is. Choose another --out.")
        shutil.rmtree(folder)
    write_json(folder / _SUMMARY, {})
    (folder / "copy").mkdir()


class _Folds(NamedTuple):
    """How a log's events are divided between the sources, the ranker and validation."""

    split: Split | None  # holds out the validation events
    ranker_split: Split | None  # holds out the events that a pipeline's ranker learns from
    data: DataConfig  # the config section with the keys that give the same split again
    final_pass: bool | None
    final_fold: int  # the last fold that the finished model has trained on


def _write_rows(logs: Logs, config: RunConfig, folder: Path, world: "World", past: Past) -> dict[str, Any]:
    """Writes the rows of every split, the items and a sample of users into `folder`, and returns its summary."""
    events = config.events
    source = logs.train.source
    if not source.rows:
        raise UserError(f"{source.name} has no events.")
    extras = _possible_user_features(logs.train, config)
    parts = [EventLog(source, events, extras), logs.valid, logs.test]
    with read_interactions(parts, folder / "copy", world, events.memory) as interactions:
        traits = _traits(interactions, config, past.traits)
        config = with_log_defaults(config, traits, interactions.events)
        folds = _choose_folds(interactions, config, traits, past, has_valid_log=logs.valid is not None)
        features = world.broadcast(lambda: _user_features(interactions, extras, events.user_features is not None))
        examples = replace(
            examples_for(config, traits, list(features), traits.clock_rate),
            split=folds.split,
            ranker_split=folds.ranker_split,
            final_fold=folds.final_fold,
        )
        columns = [f"{column} AS x{index}" for index, column in enumerate(features.values())]
        buckets = min(max(source.rows // _EVENTS_PER_BUCKET, _FEWEST_BUCKETS), _MOST_BUCKETS)
        rank_counts = write_examples(interactions.histories(columns, buckets), folder, examples)
        for table in TABLES:
            world.share(folder / table)
        counts = sum(map(Counter, world.all_gather(rank_counts)), Counter[str]())
        if world.is_rank_zero:
            _write_items(interactions, folder)
            _write_users(interactions, folder, features, counts["users"])
        held_out_parts = [number for number, part in enumerate(parts) if number > 0 and part]
        findings = _describe_folds(interactions, config, folds, traits, held_out_parts, world)
    summary = findings | {"format": FORMAT, "logs": digest_of(logs.files()), "user_features": list(features)}
    summary |= {"events": interactions.events, **counts}
    world.on_each_disk(folder, lambda: shutil.rmtree(folder / "copy"))
    world.share(folder)  # the items and users, which rank 0 has written
    world.on_each_disk(folder, lambda: write_json(folder / _SUMMARY, summary | {"files": _file_sizes(folder)}))
    world.barrier()
    return summary


def _possible_user_features(log: EventLog, config: RunConfig) -> list[str]:
    """Returns `events.user_features` if it is set, and otherwise the log's other columns that hold single values."""
    if config.events.user_features is not None:
        return config.events.user_features
    others = [name for name in log.other_columns if not matching(config.data.ignore, name)]
    return [name for name in others if not is_list(log.source.schema.field(name).type)]


def _choose_folds(
    interactions: Interactions, config: RunConfig, traits: LogTraits, past: Past, has_valid_log: bool
) -> _Folds:
    split, data = (None, config.data) if has_valid_log else validation_split(interactions, config, past.trained_until)
    ranker_split = None
    if config.events.sources:
        ranker_split = interactions.ranker_split(split, data, traits.mean_history / traits.basket_size)
    final_pass = True if config.train.final_pass == "tallies" else config.train.final_pass
    # By default, a pipeline and a model that was validated by time go on to train on the held-out events.
    if final_pass is None and not past.resumes and split and (split.cuts or config.events.sources):
        final_pass = True
    if split and final_pass:
        final_fold = HELD_OUT_FOLD
    elif ranker_split:
        final_fold = RANKER_FOLD
    else:
        final_fold = SOURCE_FOLD
    return _Folds(split, ranker_split, data, final_pass, final_fold)


def _describe_folds(
    interactions: Interactions,
    config: RunConfig,
    folds: _Folds,
    traits: LogTraits,
    held_out_parts: list[int],
    world: "World",
) -> dict[str, Any]:
    """Returns the part of the summary that says how the log was read and split. All ranks must call it."""
    split = folds.split
    was_chosen_for_user = config.data.split is None or bool(folds.data.split_inferred)
    return {
        "data": folds.data.model_dump(include={"split", "split_inferred", "split_after"}),
        "final_pass": folds.final_pass,
        "final_fold": folds.final_fold,
        "traits": asdict(traits),
        "split": split and split.describe(chosen=was_chosen_for_user),
        "caveats": world.broadcast(lambda: caveats(interactions, split, held_out_parts)),
        "seconds": world.broadcast(lambda: _last_seconds(interactions, [folds.ranker_split, split], traits.clock_rate)),
    }


def _traits(interactions: Interactions, config: RunConfig, earlier: LogTraits | None) -> LogTraits:
    """Returns the log's traits. A job that starts from an `earlier` model reads the log as that model did."""
    traits = find_traits(interactions)
    if earlier:
        return traits.read_as(earlier)
    return replace(traits, reads_times=config.model.name == "hstu" and traits.ordered and bool(traits.clock_rate))


def _last_seconds(interactions: Interactions, splits: list[Split | None], rate: int | None) -> list[int] | None:
    """Returns the last second that each fold reaches, or None for a log without clock times.

    `splits` are those that end each fold but the last. A fold that is not cut by time reaches as far as the next.
    """
    if rate is None:
        return None
    times = [interactions.latest_time()]
    for split in reversed(splits):
        times.insert(0, split.cuts[0] if split and split.cuts else times[0])
    return [int(time // rate) for time in times]


def _user_features(interactions: Interactions, extras: list[str], named: bool) -> dict[str, str]:
    """Maps each user feature to its column in DuckDB's copy of the log.

    Unless the user has `named` them, the features are those of the `extras` that are constant for each user.
    """
    columns = {name: f"x{index}" for index, name in enumerate(extras)}
    return {name: column for name, column in columns.items() if named or interactions.is_constant_for_users(column)}


def _write_items(interactions: Interactions, folder: Path) -> None:
    """Writes each item as the log has it, with its count of training events and its count of all events."""
    items = interactions.items()
    keys = items["item_key"].to_numpy()
    events = items["events"].to_numpy().copy()
    for path in (folder / UNTRAINED).glob("*.parquet"):
        for rows in pq.ParquetFile(path).iter_batches():
            np.subtract.at(events, np.searchsorted(keys, rows["item_key"].to_numpy()), 1)
    item_type = interactions.log.source.schema.field(interactions.log.item).type
    pq.write_table(
        pa.table({"item": items["item"].cast(item_type), "events": events, "all_events": items["events"]}),
        folder / "items.parquet",
    )


def _write_users(interactions: Interactions, folder: Path, features: Mapping[str, str], users: int) -> None:
    """Writes a sample of users for schema inference, with the features of each one's first event."""
    table = pa.table({})
    if features:
        firsts = ", ".join(f"arg_min_null({column}, (time, tie))" for column in features.values())
        sampled = f"hash(user_key) % {-(-users // _SAMPLED_USERS)} = 0"
        query = f"SELECT {firsts} FROM logged WHERE {sampled} GROUP BY user_key ORDER BY user_key"
        table = interactions.connection.sql(query).to_arrow_table()
    pq.write_table(table.rename_columns(list(features)), folder / "users.parquet")
