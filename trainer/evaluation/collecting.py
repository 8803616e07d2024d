"""What both ways of evaluating share: scored batches, kept on the device until they are measured."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.loading.training_batch import TrainingBatch
from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.registry import Figures, MetricSpec, outcomes_of
from jagline.trainer.tasks.registry import Tasks

log = logging.getLogger("jagline")


@dataclass
class TaskRows:
    """One task's labelled rows."""

    row_ids: np.ndarray
    plain: Outcomes
    weighted: Outcomes

    def seen_by(self, spec: MetricSpec) -> Outcomes:
        return self.weighted if spec.weighted else self.plain


class Collector(ABC):
    scores: pa.Table | None = None

    def __init__(self, tasks: Tasks, specs: list[list[MetricSpec]], world: World) -> None:
        self._tasks, self._specs, self._world = tasks, specs, world
        self._batches: list[list[Tensor]] = []
        self._waiting_rows = 0

    def add(self, batch: TrainingBatch, outputs: Tensor) -> None:
        groups = torch.full_like(batch.row_ids, NO_GROUP) if batch.groups is None else batch.groups
        columns = batch.labels, batch.weights, batch.row_ids, groups
        self._batches.append([outputs, *(column[: len(outputs)] for column in columns)])
        self._waiting_rows += len(outputs)

    def adjust_outputs(self, adjustment: Callable[[Tensor], Tensor]) -> None:
        """Those that are not measured yet."""
        self._batches = [[adjustment(outputs), *others] for outputs, *others in self._batches]

    @abstractmethod
    def finish(self) -> list[Figures]:
        """Each task's metrics, on all ranks."""

    def _take(self) -> list[Tensor]:
        """The outputs, labels, weights, row numbers and groups so far, on the host."""
        batches, self._batches, self._waiting_rows = self._batches, [], 0
        none = torch.zeros(0, dtype=torch.long)
        empty = [torch.zeros(0, self._tasks.width), torch.zeros(0, len(self._tasks)), torch.zeros(0), none, none]
        return [torch.cat(parts).cpu() for parts in zip(*batches, strict=True)] or empty

    def _by_task(self, columns: list[Tensor], scores: np.ndarray) -> Iterator[TaskRows]:
        outputs, labels, weights, row_ids, groups = (column.numpy() for column in columns)
        if not np.isfinite(scores).all():
            raise UserError(
                "The model's scores are not finite. Train again with a lower learning rate, or with scaled inputs."
            )
        for known, rows in outcomes_of(self._tasks, labels, outputs, scores, groups):
            yield TaskRows(row_ids[known], rows, replace(rows, weights=weights[known].astype(np.float64), shared={}))


def figures(rows: int, values: dict[str, float | None], unweighable: bool) -> Figures:
    if unweighable:
        log.warning("Some of these rows have a missing or negative data.weight, so weighted metrics are left out.")
    return {"rows": rows} | {key: None if value is None else float(value) for key, value in values.items()}
