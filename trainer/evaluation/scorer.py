"""What the evaluator runs: any model over any examples. Imports no torchrec."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.configs.common.errors import UserError
from jagline.configs.resolved import ResolvedConfig
from jagline.trainer.evaluation.kept_inputs import KeptInputs
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.network.calibration import Calibration
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.registry import Tasks


class ScoredBatch(NamedTuple):
    """One entry per example, on the host or on a device."""

    outputs: Tensor  # [examples, width]
    labels: Tensor  # [examples, tasks]
    weights: Tensor
    row_ids: Tensor
    groups: Tensor


class Scorer(ABC):
    """A model with examples to score. All ranks go through `batches` together, and each gets its share, in order."""

    calibration: Calibration | None = None  # of a model that is still training, which validation fits anew
    has_weights = False  # whether the examples have the column `data.weight`
    has_groups = False  # whether they have the column `data.group`
    cuts_groups = False  # whether they are a few rows drawn at random from each such group
    kept_inputs: KeptInputs | None = None  # what a run is to store of them, if they cannot be read again

    def __init__(self, config: ResolvedConfig, tasks: Tasks, world: World, examples: int) -> None:
        """`examples` is the most that there can be, over all ranks."""
        self.config = config
        self.tasks = tasks
        self.world = world
        self.examples = examples

    @abstractmethod
    def batches(self, counts: dict[str, IdCounts]) -> Iterator[ScoredBatch]:
        """Yields this rank's scored examples. `counts` gains its tallies of IDs and missing values, by column."""

    def no_outputs(self) -> Tensor:
        """Returns the outputs for no example, which have the shape and type of all others."""
        return torch.zeros(0, self.tasks.width)

    def scored(self, batch: ScoredBatch) -> Scored:
        """Returns the scores of a batch that is on the host."""
        scores = self.tasks.scores(batch.outputs)
        if not np.isfinite(scores).all():
            raise UserError(
                "The model's scores are not finite. Train again with a lower learning rate, or with scaled inputs."
            )
        outputs, labels, weights, row_ids, groups = (column.numpy() for column in batch)
        return Scored(row_ids, labels, scores, self.tasks, outputs, weights, groups, inputs=self.kept_inputs)

    def joined(self, batches: Iterable[ScoredBatch]) -> ScoredBatch:
        """Returns these batches as one, on the host and in the same types on every rank."""
        no_ids = torch.zeros(0, dtype=torch.long)
        no_numbers = torch.zeros(0, dtype=torch.float64)
        empty = ScoredBatch(self.no_outputs(), no_numbers.view(0, len(self.tasks)), no_numbers, no_ids, no_ids)
        columns = [torch.cat(parts).cpu() for parts in zip(*batches, strict=True)] or empty
        return ScoredBatch(*(column.to(like.dtype) for column, like in zip(columns, empty, strict=True)))

    def gathered(self, batches: Iterable[ScoredBatch]) -> ScoredBatch:
        """Returns every rank's batches as one on rank 0, and an empty batch elsewhere."""
        columns = [self.world.gather(column) for column in self.joined(batches)]
        return ScoredBatch(*map(torch.cat, columns)) if self.world.is_rank_zero else self.joined([])


def total_counts(world: World, counts: dict[str, IdCounts]) -> dict[str, IdCounts]:
    """Returns the sum of all ranks' tallies. All ranks call it."""
    total: dict[str, IdCounts] = {}
    for part in world.all_gather({column: asdict(tally) for column, tally in counts.items()}):
        add_counts(total, {column: IdCounts(**tally) for column, tally in part.items()})
    return total
