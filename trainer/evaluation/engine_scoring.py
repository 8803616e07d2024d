"""Scores with the Engine's sharded tables, on all ranks: rows directly, and users' lists as a candidate source."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jagline.batches.encode.block import Block
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.events.training_batch import EventBatchMaker
from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.loading.windows import WindowReader
from jagline.batches.schema.splitting import cuts_groups
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.kept_inputs import KeptInputs
from jagline.trainer.evaluation.reading import scoring_steps
from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.retrieval.candidates.neural import NeuralSource
from jagline.trainer.retrieval.item_index import ItemIndex

_CATALOGUE_ROWS = 1 << 15


class EngineScorer(Scorer):
    """Scores a reader's rows with the Engine's model as it is now. The batches stay on the device."""

    def __init__(self, engine: Engine, reader: WindowReader) -> None:
        super().__init__(engine.config, engine.dense.tasks, engine.world, reader.plan.rows)
        self._engine = engine
        self._reader = reader
        data = engine.config.data
        self.calibration = engine.dense.calibration
        self.has_weights = bool(data.weight and reader.plan.selection.source.find(data.weight))
        self.has_groups = bool(data.group)
        self.cuts_groups = reader.plan.selection.rule is not None and cuts_groups(engine.config)
        self.kept_inputs = KeptInputs.if_needed(reader.plan.selection.source, reader.encoder)

    def batches(self, counts: dict[str, IdCounts]) -> Iterator[ScoredBatch]:
        steps = scoring_steps(self._reader, self.world)
        with closing(self._engine.maker.prefetched(steps, self.config.data.prefetch, self.world.cores)) as batches:
            for batch, outputs in self._engine.score(batches):
                add_counts(counts, batch.position.counts)
                rows = len(outputs)
                row_ids = batch.row_ids[:rows]
                groups = torch.full_like(row_ids, NO_GROUP) if batch.groups is None else batch.groups[:rows]
                if batch.labels is None:
                    labels = outputs.new_full((rows, len(self.tasks)), torch.nan)
                    yield ScoredBatch(outputs, labels, outputs.new_ones(rows), row_ids, groups)
                else:
                    yield ScoredBatch(outputs, batch.labels[:rows], batch.weights[:rows], row_ids, groups)


def engine_source(engine: Engine) -> NeuralSource:
    """Returns the Engine's head, as it is now, as a candidate source.

    Each rank holds all item vectors, and all ranks must ask the source equally often.
    """
    maker = engine.maker
    assert isinstance(maker, EventBatchMaker)

    def embed_users(users: Block) -> Tensor:
        ((_, vectors),) = engine.score([maker.of_users(users)])
        return vectors

    return NeuralSource(ItemIndex(_item_vectors(engine, maker), exact=True), embed_users)


def _item_vectors(engine: Engine, maker: EventBatchMaker) -> Tensor:
    """Returns [items, dim] on every rank's device. Each rank looks up its share of the items."""
    world = engine.world
    count = len(maker.encoder.catalogue)
    share = -(-count // world.size)
    rows = np.minimum(np.arange(share) + world.rank * share, count - 1)
    batches = (maker.of_items(rows[start : start + _CATALOGUE_ROWS]) for start in range(0, share, _CATALOGUE_ROWS))
    local_vectors = torch.cat([vectors for _, vectors in engine.score(batches)])
    parts = [local_vectors]
    if world.size > 1:
        parts = [torch.empty_like(local_vectors) for _ in range(world.size)]
        dist.all_gather(parts, local_vectors)
    return torch.cat(parts)[:count]
