"""Resolves a job on labelled rows. Rank 0 fits the config, and the other ranks help it to profile the rows."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.seen import SeenRows
from jagline.batches.planning.splits import Selection
from jagline.batches.schema.contract import settled_contract
from jagline.batches.schema.explain import summary
from jagline.batches.schema.fit import Fitted, fit
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import pinned, scoped
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.explanation.background import with_background
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Inputs, open_rows
from jagline.trainer.runs.resume import check_same_files, resumed_config
from jagline.trainer.runs.warm_start import describe_changes, for_rows, warm_config, with_optional_additions
from jagline.trainer.storage.locations import shown
from jagline.trainer.training import shared_profile
from jagline.trainer.training.served import guarded_base
from jagline.trainer.workloads.base import Job, ResolvedJob
from jagline.trainer.workloads.records import kept_parent_record
from jagline.trainer.workloads.rows.history import rows_of_parent, rows_of_served

log = logging.getLogger("jagline")


def resolve_rows(job: Job) -> ResolvedJob:
    given = job.given
    in_memory = job.in_memory
    world = job.world
    if given.events.items:
        raise UserError("--items belongs to a log. Name that with --events, --user, --item and --time.")
    inputs: Inputs | None = None
    train = None
    sample: Any = given.data.stream.sample if job.stream else None
    if job.stream and job.warm:
        job.stream.follow(job.warm.progress.stream)
    if job.stream and not sample and not job.resumed:
        sample = job.stream.sample()
    message = {}
    stored = b""
    record = world.broadcast_bytes(_parent_record(job) if world.is_rank_zero else b"")
    parent_rows = SeenRows.from_bytes(record) if record else None
    if world.is_rank_zero:
        if job.resumed:
            config, statistics, inputs = _resume(given, in_memory, job.resumed)
        else:
            config, statistics, inputs = _start(job, sample, parent_rows)
        shared_profile.dismiss(world)
        message = {"config": config_values(config), "files": inputs.files()}
        stored = statistics.to_bytes()
    else:
        train = shared_profile.help_rank_zero(world, in_memory)
    message = world.broadcast(lambda: message)
    stored = world.broadcast_bytes(stored)
    config = load_config(message["config"])
    inputs = inputs or Inputs.open(config, in_memory, train)
    shared_profile.check_same_view(inputs.files(), message["files"], world)
    return ResolvedJob(config, stored, inputs, parent_rows)


def _parent_record(job: Job) -> bytes:
    if job.resumed:
        kept = kept_parent_record(job.resumed)
        return kept.to_bytes() if kept else b""
    if not job.warm:
        return b""
    RunFolder(str(job.given.train.warm_start)).check_head_is_outside(job.warm.config)
    return rows_of_parent(job.warm).to_bytes()


def _resume(
    given: RunConfig, in_memory: Mapping[str, Any], checkpoint: Checkpoint
) -> tuple[RunConfig, Statistics, Inputs]:
    config = pinned(resumed_config(given, checkpoint))
    inputs = Inputs.open(config, in_memory)
    check_same_files(inputs.files(), checkpoint)
    return config, checkpoint.statistics, inputs


def _start(job: Job, sample: Any, parent_rows: SeenRows | None) -> tuple[RunConfig, Statistics, Inputs]:
    """Fits a new run's config and encoders. On a stream, `sample` is its first rows or the paths of some like them."""
    warm = job.warm
    config = warm_config(job.given, warm) if warm else job.given
    if warm:
        RunFolder(str(job.given.train.warm_start)).check_head_is_outside(config)
    config = pinned(config)
    train = Inputs.open_train(config, job.in_memory)
    if sample is None:
        source = train
        fitted = _fit_files(job, config, train, parent_rows)
    elif isinstance(sample, list):
        config = _with_stream_defaults(config)
        source = open_rows(scoped(sample, config.data), config, train, trained_on=True)
        config = for_rows(config, warm, source) if warm else config
        newest = parent_rows.newest if parent_rows else None
        fitted = fit(source, config, warm.statistics if warm else None, trained_until=newest)
    else:
        source, fitted = _fit_first_rows(sample, _with_stream_defaults(config), train, warm)
    contract = settled_contract(source, fitted.config, fitted.statistics)
    if warm:
        contract = with_optional_additions(contract, fitted.config, warm)
    config = fitted.config.replace(data=fitted.config.data.replace(contract=contract))
    inputs = Inputs.open(config, job.in_memory, train)
    for line in summary(fitted):
        log.info("%s", line)
    if warm:
        _describe_warm_start(warm, config, fitted.statistics, source)
    training_rows = inputs.selections(config.data)[0] if sample is None else Selection.everything(source)
    return config, with_background(Encoder(config, fitted.statistics), training_rows), inputs


def _fit_files(job: Job, config: RunConfig, train: Source, parent_rows: SeenRows | None) -> Fitted:
    """Fits the config to the training rows, and holds out rows that the parent and the served model have not seen."""
    warm = job.warm
    config = for_rows(config, warm, train) if warm else config
    served = guarded_base(config)
    if served and config.data.valid_ratio == 0 and not config.data.valid:
        config = _with_rows_to_judge_on(config)
    records = [parent_rows, rows_of_served(served) if served and not served.config.events.enabled else None]
    newest = max((record.newest for record in records if record and record.newest is not None), default=None)
    ranks = shared_profile.invite(job.world, config, train)
    return fit(train, config, warm.statistics if warm else None, ranks=ranks, trained_until=newest)


def _with_stream_defaults(config: RunConfig) -> RunConfig:
    """A stream is trained in one pass, and brings IDs that no sample holds."""
    return config.replace(
        data=config.data.replace(valid_ratio=0.0),
        embedding=config.embedding.replace(encoding=config.embedding.encoding or "dynamic"),
        train=config.train.replace(epochs=config.train.epochs or 1),
    )


def _describe_warm_start(parent: Checkpoint, config: RunConfig, statistics: Statistics, source: Source) -> None:
    known = parent.statistics.vocabulary_rows()
    added = sum(rows - known.get(table, 1) for table, rows in statistics.vocabulary_rows().items())
    log.info("Warm start from %s; the vocabularies gain %s IDs.", parent.path, f"{added:,}")
    describe_changes(config, parent, source)


def _with_rows_to_judge_on(config: RunConfig) -> RunConfig:
    """Holds out some rows for the publishing gate. The final pass then trains on them, as the user wants."""
    served = shown(str(config.publish.to))
    log.info("Some rows are held out at first, to compare this model with the one in %s.", served)
    data = config.data.replace(valid_ratio=None)
    if data.split == "random" and data.split_inferred is not False:  # as a run that split nothing off has stored it
        data = data.replace(split=None)
    return config.replace(data=data, train=config.train.replace(final_pass=True))


def _fit_first_rows(rows: Any, config: RunConfig, like: Source, warm: Checkpoint | None) -> tuple[Source, Fitted]:
    """Fits the config to a stream's first rows.

    A bad value must not end the job yet. So if the rows have one, ever smaller parts of them are tried.
    """
    errors: list[UserError] = []
    for parts in (1, 2, 4, 8, 16):
        size = math.ceil(len(rows) / parts)
        for start in range(0, len(rows), size):
            try:
                source = open_rows(rows.slice(start, size), config, like, trained_on=True)
                fitted = fit(
                    source, for_rows(config, warm, source) if warm else config, warm.statistics if warm else None
                )
            except UserError as error:
                errors.append(error)
                continue
            if errors:
                log.warning("Inferring from %s of the stream's first rows only. %s", f"{source.rows:,}", errors[0])
            return source, fitted
    raise errors[0]
