"""Asks a recommendation pipeline for held-out users' lists, and marks the hits."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.block import Block
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.loading.windows import WindowReader
from jagline.configs.resolved import ResolvedConfig
from jagline.trainer.evaluation.reading import scoring_steps
from jagline.trainer.evaluation.scored import ScoredLists
from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.lists import ItemLists, Queries
from jagline.trainer.retrieval.pipeline import RecommendationPipeline, users_at_once
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics.registry import metric_specs
from jagline.trainer.tasks.registry import Tasks


class HeldOutUsers(NamedTuple):
    """Encoded users with their targets. Any after the first `real` ones are padding."""

    block: Block
    real: int
    counts: dict[str, IdCounts]


class Answered(NamedTuple):
    """Some users with their held-out items and their lists. Only those `asked` are measured."""

    queries: Queries
    asked: np.ndarray
    targets: ItemLists
    lists: np.ndarray


class ListScorer(Scorer):
    """Scores users by their lists. A user's output is the list of k items, followed by k flags that mark the hits.

    `users` takes the largest batch size, and yields the held-out users in such batches.
    """

    def __init__(
        self,
        pipeline: RecommendationPipeline,
        users: Callable[[int], Iterable[HeldOutUsers]],
        config: ResolvedConfig,
        world: World,
        examples: int,
    ) -> None:
        super().__init__(config, Tasks(config), world, examples)
        self._pipeline = pipeline
        self.observers: list[Callable[[Answered], None]] = []
        self._users = users
        (specs,) = metric_specs(config, self.tasks)
        self._k = min(max(spec.k or 1 for spec in specs), len(pipeline.catalogue))

    @classmethod
    def over(cls, source: CandidateSource, reader: WindowReader, world: World) -> "ListScorer":
        """Returns a scorer of one source's lists for the reader's users, under the rules of the reader's config."""
        encoder = reader.encoder
        assert isinstance(encoder, EventEncoder)
        pipeline = RecommendationPipeline(source, encoder.catalogue, bool(encoder.config.events.exclude_seen))

        def users(most: int) -> Iterator[HeldOutUsers]:
            return (HeldOutUsers(step.block, step.rows, step.counts) for step in scoring_steps(reader, world, most))

        return cls(pipeline, users, reader.encoder.config, world, reader.plan.rows)

    def batches(self, counts: dict[str, IdCounts]) -> Iterator[ScoredBatch]:
        for users in self._users(users_at_once(self._k)):
            add_counts(counts, users.counts)
            queries = Queries(users.block)
            lists = self._pipeline.recommend(queries, self._k).items
            targets = ItemLists.of(users.block.sequences[1])
            # A user whose held-out items are all repeats that the rules leave out has nothing to find.
            asked = np.flatnonzero(targets.lengths[: users.real])
            for observe in self.observers:
                observe(Answered(queries, asked, targets, lists))
            hits = targets.holds(asked[:, None], lists[asked])
            yield ScoredBatch(
                torch.from_numpy(np.concatenate([lists[asked], hits], 1).astype(np.int32)),
                torch.from_numpy(targets.lengths[asked, None]),
                torch.ones(len(asked)),
                torch.from_numpy(users.block.columns["row_ids"][asked]),
                torch.full((len(asked),), NO_GROUP),
            )

    def no_outputs(self) -> Tensor:
        return torch.zeros(0, 2 * self._k, dtype=torch.int32)

    def scored(self, batch: ScoredBatch) -> ScoredLists:
        outputs, labels, weights, row_ids, groups = (column.numpy() for column in batch)
        items, hits = np.split(outputs.astype(np.float64), 2, axis=1)
        return ScoredLists(row_ids, labels, hits, self.tasks, items, weights, groups, len(self._pipeline.catalogue))
