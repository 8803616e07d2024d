"""Opens a job's data, from the locations in its config or from memory. It imports no torch."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import pyarrow as pa

from jagline.batches.features.labels.profile import label_value
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection, split
from jagline.batches.schema.contract import with_drafted_rules
from jagline.batches.side.joined import with_joins
from jagline.batches.side.table import SideTable
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import with_contract, with_names
from jagline.batches.sources.memory import MemorySource
from jagline.batches.sources.objects import is_table, materialised
from jagline.batches.sources.opening import Scoped, open_source, pins_for, redact, scoped
from jagline.batches.sources.registry import connector_for
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.data import DataConfig, Pinned
from jagline.configs.loading import ConfigLike, Overrides
from jagline.configs.run import RunConfig
from jagline.trainer.models.registry import check_head_name
from jagline.trainer.runs.config_file import read_config
from jagline.trainer.runs.files import checksum

# Stands in a config for the location of data that was passed as an object.
IN_MEMORY = "<in memory>"

PathLike = str | os.PathLike[str]
# A file, folder, glob or URI, a list of those, Arrow data, a DataFrame, a query's result or a list of dicts.
Data = Any


def job_config(
    config: ConfigLike, overrides: Overrides = (), label: str | Sequence[str] | None = None, **splits: Data
) -> tuple[RunConfig, dict[str, Data]]:
    """Returns the config with the labels and each split's location written into it, and the splits given in memory."""
    job = read_config(config, overrides)
    in_memory = {}
    changes: dict[str, Any] = {}
    if label:
        changes["label"] = [label] if isinstance(label, str) else list(label)
    for name, data in splits.items():
        if isinstance(data, str | os.PathLike | list | tuple) and not is_table(data):
            changes[name] = [os.fspath(item) for item in (data if isinstance(data, list | tuple) else [data])]
        elif data is not None:
            changes[name] = [IN_MEMORY]
            in_memory[name] = materialised(data) if is_table(data) else data
    check_head_name(job.model.name)
    if "items" in changes:
        job = job.replace(events=job.events.replace(items=changes.pop("items")))
    # A run's config.yaml may be reused for a new job, which must read today's snapshots and not the pinned ones. A job
    # that resumes takes its pins from its checkpoint.
    if job.data.pinned != Pinned():
        changes["pinned"] = Pinned()
    return job.replace(data=job.data.replace(**changes)), in_memory


def training_config(
    config: ConfigLike,
    overrides: Overrides,
    label: str | Sequence[str] | None,
    data: Data,
    events: Data,
    roles: Mapping[str, Any],
    **splits: Data,
) -> tuple[RunConfig, dict[str, Data]]:
    """Returns `job_config` for labelled rows (`data`) or for a log (`events`).

    `roles` holds the log's settings by key of `events`, such as the names of its `user` and `item` columns.
    """
    if events is not None and data is not None:
        raise UserError("Give either --data, for labelled rows, or --events, for a log.")
    job, in_memory = job_config(config, overrides, label, train=data if events is None else events, **splits)
    if role_columns := {role: name for role, name in roles.items() if name is not None}:
        if "target" in role_columns:
            targets = (
                role_columns["target"] if isinstance(role_columns["target"], list | tuple) else [role_columns["target"]]
            )
            role_columns["target"] = [
                str(target).lower() if isinstance(target, bool) else str(target) for target in targets
            ]
        job = job.replace(events=job.events.replace(**role_columns))
    if events is not None and not (job.events.user or job.events.item or job.train.warm_start):
        raise UserError("Name the log's columns, with --user and --item, and --time if it has times.")
    if not job.events.enabled and not job.train.warm_start and {"type", "target", "weight"} & role_columns.keys():
        raise UserError("--type, --target and --weight describe a log. For labelled rows, see --label and data.weight.")
    return job, in_memory


def on_all_ranks(location: Data, config: RunConfig, others: Sequence[Data] = ()) -> Scoped:
    """Returns `location` filtered by `data.where`, and pinned to the table snapshots that rank 0 sees.

    It is for commands that store no run, and all ranks must call it. The config's side tables and the locations in
    `others` are pinned too.
    """
    locations = [location, *others, *(join.path for join in config.data.joins)]
    pins = pins_for((path for path in locations if path is not None), bool(config.data.where))
    if pins != Pinned() and os.environ.get("WORLD_SIZE", "1") != "1":
        from jagline.trainer.runtime.distributed import join

        pins = Pinned(**join(config.train).broadcast(pins.model_dump))
    return Scoped(location, pins, config.data.where)


def open_rows(
    location: Any, config: RunConfig, like: Source | None = None, every_row: bool = False, trained_on: bool = False
) -> Source:
    """Opens the rows at `location` as `config` says, with its side tables joined on.

    With `like`, the side tables that this source has read already are reused. `every_row` keeps rows whose cells are
    all empty, which have no label but still need a score. `trained_on` says that these are the training rows.
    """
    scope = location if isinstance(location, Scoped) else Scoped(location)
    if isinstance(scope.location, list) and IN_MEMORY in scope.location:
        raise UserError(
            "This config comes from a run on data in memory. Pass the data again, as --data, --valid or --test."
        )
    text = config.data.text
    contract = _contract(config)
    source = open_source(location, text, _text_columns(config), contract, every_row)
    joins = getattr(like, "side_tables", None) or config.data.joins
    if contract is None:
        if labels := _fractional_classes(source, config):
            as_text = open_source(location, text, [*_text_columns(config), *labels], every_row=every_row)
            if any(_spells_a_fraction_twice(as_text, label) for label in labels):
                source = as_text
        return with_drafted_rules(with_joins(source, joins, text, _text_columns(config), None, scope.pinned), config)
    source = with_contract(source, contract, trained_on)
    source = with_joins(source, joins, text, _text_columns(config), contract, scope.pinned)
    return with_names(source, [*config.features, *contract.columns]) if trained_on else source


def _fractional_classes(source: Source, config: RunConfig) -> list[str]:
    """Returns the label columns of multiclass tasks that were read from a text file as floats."""
    labels = (task.label or name for name, task in config.tasks.items() if task.type == "multiclass" or task.classes)
    return [label for label in labels if (rule := source.reading.rule(label)) and rule.type == "float"]


def _spells_a_fraction_twice(source: Source, label: str) -> bool:
    """Returns whether two different texts in the column are the same fractional number.

    `4.1` and `4.10` name two classes, so such a column must stay text. `4` and `4.0` do not count, as they are how two
    programs write one class.
    """
    chunks = (chunk for group in source.row_groups for chunk in source.read(group, [label], group.rows))
    values = map(label_value, {cell for chunk in chunks for cell in chunk[0].unique().to_pylist()})
    fractions = [value for value in values if isinstance(value, float)]
    return len(set(fractions)) < len(fractions)


def _contract(config: RunConfig) -> Contract | None:
    """Returns the input contract, or None if training has not fitted one yet."""
    contract = config.data.contract
    return None if contract.version is None else contract.under(config.data.text)


def _text_columns(config: RunConfig) -> list[str]:
    return [column for column, feature in config.features.items() if feature.text]


def streams(config: RunConfig) -> bool:
    """Returns whether the job trains on a stream."""
    return config.data.is_stream


def open_side_tables(config: RunConfig) -> list[SideTable]:
    from jagline.batches.side.files import open_side_table

    return [
        open_side_table(join, config.data.text, _text_columns(config), _contract(config), config.data.pinned)
        for join in config.data.joins
    ]


def _side_tables_alone(config: RunConfig) -> Source:
    """Returns a source with no rows but with the config's side tables, which stands in for a stream's files."""
    tables = open_side_tables(config)
    keys = {table.on for table in tables} - {name for table in tables for name in table.schema.names}
    return with_joins(MemorySource(pa.table({key: pa.nulls(0) for key in sorted(keys)}), "the stream"), tables)


@dataclass
class Inputs:
    """The opened training, validation and test rows of a job."""

    train: Source
    valid: Source | None
    test: Source | None

    @staticmethod
    def open(config: RunConfig, in_memory: Mapping[str, Any], train: Source | None = None) -> "Inputs":
        """Opens all three splits. Pass `train` if `open_train` has opened it already."""
        train = train or Inputs.open_train(config, in_memory)

        def open_split(name: str) -> Source | None:
            location = in_memory.get(name, getattr(config.data, name) or None)
            return None if location is None else open_rows(scoped(location, config.data, name), config, train)

        return Inputs(train, open_split("valid"), open_split("test"))

    @staticmethod
    def open_train(config: RunConfig, in_memory: Mapping[str, Any]) -> Source:
        """Opens the training rows.

        The other splits can be opened only once the input contract is fitted, but a wrong path to them is refused now.
        """
        if (location := in_memory.get("train", config.data.train or None)) is None:
            raise UserError("No training data is set. Name it with --data, or with data.train in the config.")
        for other in {*config.data.valid, *config.data.test} - {IN_MEMORY}:
            connector_for(other).check_exists()
        if streams(config):
            return _side_tables_alone(config)
        return open_rows(scoped(location, config.data), config, trained_on=True)

    def selections(self, data: DataConfig) -> tuple[Selection, Selection | None]:
        """Returns the rows of `train` that are trained on, and those that are held out."""
        return split(self.train, data)

    def name_as_before(self, plan: DataPlan, job: Mapping[str, Any]) -> None:
        """Gives the plan's files the names that they had when `job` began.

        The files may have moved since, but the receipts hold the first names.
        """
        plan.files = [name for name, *_ in job["inputs"]["train"]]

    def files(self) -> dict[str, list[Any]]:
        """Returns the name, row count and fingerprint of each file, by split."""
        return files_of({"train": self.train, "valid": self.valid, "test": self.test})

    def digest(self) -> dict[str, str | None]:
        return digest_of(self.files())


def files_of(sources: Mapping[str, Source | None]) -> dict[str, list[Any]]:
    return {name: [list(astuple(file)) for file in source.files] if source else [] for name, source in sources.items()}


def digest_of(files: Mapping[str, list[Any]]) -> dict[str, str | None]:
    """Returns a checksum for each split, which depends on its files' content and not on their names."""
    contents = {name: [file[1:] for file in split_files] for name, split_files in files.items()}
    return {name: checksum(json.dumps(content).encode()) if content else None for name, content in contents.items()}


def without_credentials(config: RunConfig) -> RunConfig:
    """Returns the config with the secrets removed from every URI in it, so that it can be stored."""
    data = config.data
    locations: dict[str, Any] = {name: list(map(redact, getattr(data, name))) for name in ("train", "valid", "test")}
    locations["stream"] = data.stream.replace(sample=list(map(redact, data.stream.sample)))
    callbacks = [
        callback
        if isinstance(callback, str)
        else {key: redact(value) if isinstance(value, str) else value for key, value in callback.items()}
        for callback in config.train.callbacks
    ]
    parent = config.train.warm_start
    config = config.replace(train=config.train.replace(callbacks=callbacks, warm_start=parent and redact(parent)))
    if target := config.publish.to:
        config = config.replace(publish=config.publish.replace(to=redact(target)))
    if items := config.events.items:
        config = config.replace(events=config.events.replace(items=list(map(redact, items))))
    return config.replace(
        data=data.replace(**locations, joins=[join.replace(path=redact(join.path)) for join in data.joins])
    )
