"""Measures a stored model's lists, on another log or on the users that a later job has held out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jagline.batches.events.encoder import EventEncoder, examples_for
from jagline.batches.events.interactions import read_interactions
from jagline.batches.events.opening import LogRules, open_log
from jagline.batches.events.traits import check_has_order
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.seen import SeenRows
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig
from jagline.configs.resolved import ResolvedConfig
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.model import LoadedModel
from jagline.trainer.evaluation.list_scoring import HeldOutUsers, ListScorer
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.retrieval.pipeline import RecommendationPipeline
from jagline.trainer.runs.inputs import Data
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runtime.single_process import alone
from jagline.trainer.workloads.next_item.history import has_trained_on

if TYPE_CHECKING:
    from jagline.trainer.workloads.stored import StoredModel

logger = logging.getLogger("jagline")


def served_scorer(model: LoadedModel, users: Source, config: RunConfig) -> ListScorer:
    """Returns a scorer of the served model on a later job's held-out users, or says why the two cannot be compared."""
    assert isinstance(model, ItemModel)
    encoder = model.encoder
    if encoder.config.events.exclude_seen != config.events.exclude_seen:
        raise UserError("It has another events.exclude_seen.")
    if {*encoder.columns()} - {*users.schema.names} or encoder.config.events.target != config.events.target:
        raise UserError("It reads other columns of the log, or has another events.target.")
    return _in_this_process(model.pipeline.source, encoder, users)


def popularity_scorer(encoder: Encoder, users: Source) -> ListScorer:
    assert isinstance(encoder, EventEncoder)
    return _in_this_process(Popularity({}, encoder.catalogue, None), encoder, users)


def _in_this_process(source: CandidateSource, encoder: Encoder, users: Source) -> ListScorer:
    """Returns a scorer that measures all the users in this process, without the job's other ranks."""
    world = alone()
    return ListScorer.over(source, scoring_reader(Selection.everything(users), encoder, world, True), world)


@contextmanager
def log_scorer(stored: "StoredModel", data: Data) -> Iterator[tuple[str, ListScorer]]:
    """Yields the log's name, and a scorer of the model on it. The ranks divide the users between them.

    Each user's last events are held out, and the earlier ones are the history. Users whose last events the model has
    trained on are left out, unless that leaves none.
    """
    config = ResolvedConfig.of(stored.config)
    events = config.events
    features = events.user_features or []
    log = open_log(data, config, LogRules.stored_in(stored.trained_config), features)
    world = stored.world()
    model = stored.load(ItemModel, world.device)
    encoder = type(model.encoder)(config, model.encoder.statistics)  # the config may override `events.exclude_seen`
    pipeline = RecommendationPipeline(model.pipeline.source, model.catalogue, bool(events.exclude_seen))
    check_has_order(encoder.traits, log)
    record = stored.seen_rows() or SeenRows()
    with (
        shared_scratch(world, None) as scratch,
        read_interactions([log], scratch, world, events.memory) as interactions,
    ):
        split = interactions.split(1, DataConfig(split="last"), None if events.same_time == "basket" else "event")
        examples = replace(examples_for(config, encoder.traits, features, interactions.clock_rate()), split=split)

        def users(batch_users: int, trained_events: SeenRows = record) -> Iterator[HeldOutUsers]:
            measured = 0
            left_out = 0
            for histories in interactions.histories_in_order([f"x{index}" for index in range(len(features))]):
                table = examples.validation_rows(histories)
                unseen = table.filter(~has_trained_on(trained_events, table))
                measured += len(unseen)
                left_out += len(table) - len(unseen)
                for rows in unseen.combine_chunks().to_batches(batch_users):
                    block = encoder.encode(dict(zip(rows.schema.names, rows.columns, strict=True)), labelled=True)
                    yield HeldOutUsers(block, len(block), block.counts)
            measured, left_out = np.sum(world.all_gather([measured, left_out]), 0)
            if left_out and not measured:
                logger.warning(
                    "The model has trained on the last event of every user of %s, so these figures flatter it. Its "
                    "run's metrics.json has honest ones.",
                    log.source.name,
                )
                yield from users(batch_users, SeenRows())
            elif left_out:
                logger.info("Left out %s users, on whose last events the model has trained.", f"{left_out:,}")
            elif not measured:
                raise UserError(f"No user of {log.source.name} has a history, and a later event to measure on.")

        yield log.source.name, ListScorer(pipeline, users, config, world, interactions.users())
