"""Measures a stored model's lists: on another log, or on the users that a later job has held out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import Examples
from jagline.batches.events.interactions import read_interactions
from jagline.batches.events.opening import LogRules, open_log
from jagline.batches.features.encoder import Encoder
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

if TYPE_CHECKING:
    from jagline.trainer.workloads.stored import StoredModel


def served_scorer(model: LoadedModel, users: Source, config: RunConfig) -> ListScorer:
    assert isinstance(model, ItemModel)
    encoder = model.encoder
    if encoder.config.events.exclude_seen != config.events.exclude_seen or {*encoder.user_columns} - {
        *users.schema.names
    }:
        raise UserError("It has other events.user_features or events.exclude_seen.")
    return _in_this_process(model.pipeline.source, encoder, users)


def popularity_scorer(encoder: Encoder, users: Source) -> ListScorer:
    assert isinstance(encoder, EventEncoder)
    return _in_this_process(Popularity({}, encoder.catalogue, None), encoder, users)


def _in_this_process(source: CandidateSource, encoder: Encoder, users: Source) -> ListScorer:
    world = alone()
    return ListScorer.over(source, scoring_reader(Selection.everything(users), encoder, world, True), world)


@contextmanager
def log_scorer(stored: "StoredModel", data: Data) -> Iterator[tuple[str, ListScorer]]:
    """Each user's last events are held out, and the rest is the history. The ranks share the users out."""
    config = ResolvedConfig.of(stored.config)
    events = config.events
    features = events.user_features or []
    log = open_log(data, config, LogRules.stored_in(stored.trained_config), features)
    world = stored.world()
    model = stored.load(ItemModel, world.device)
    encoder = type(model.encoder)(config, model.encoder.statistics)  # with any other events.exclude_seen
    pipeline = RecommendationPipeline(model.pipeline.source, model.catalogue, bool(events.exclude_seen))
    with shared_scratch(world, None) as scratch, read_interactions([log], scratch, world, events.memory) as read:
        baskets = events.same_time == "basket"
        examples = Examples(
            read.split(1, DataConfig(split="last"), None if baskets else "event"), events.max_length, features, baskets
        )

        def users(most: int) -> Iterator[HeldOutUsers]:
            found = 0
            for histories in read.histories_in_order([f"x{index}" for index in range(len(features))]):
                for rows in examples.by_split(histories)["valid"].combine_chunks().to_batches(most):
                    block = encoder.encode(dict(zip(rows.schema.names, rows.columns, strict=True)), labelled=True)
                    found += len(block)
                    yield HeldOutUsers(block, len(block), block.counts)
            if not sum(world.all_gather(found)):
                raise UserError(f"No user of {log.source.name} has a history, and a later event to measure on.")

        yield log.source.name, ListScorer(pipeline, users, config, world, read.users())
