"""What both ways of evaluating share: scored batches, kept on the device until they are measured."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.registry import Figures, MetricSpec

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
    """Takes a scorer's batches, and measures the metrics in `specs`, which has a list for each task."""

    scored: Scored | None = None  # on rank 0 after `finish`, if every row was kept

    def __init__(self, scorer: Scorer, specs: list[list[MetricSpec]]) -> None:
        self._scorer = scorer
        self._specs = specs
        self._batches: list[ScoredBatch] = []

    def add(self, batch: ScoredBatch) -> None:
        self._batches.append(batch)

    def adjust_outputs(self, adjustment: Callable[[Tensor], Tensor]) -> None:
        """Changes the outputs that are not measured yet."""
        self._batches = [batch._replace(outputs=adjustment(batch.outputs)) for batch in self._batches]

    @abstractmethod
    def finish(self) -> list[Figures]:
        """Returns each task's metrics, on all ranks."""


def by_task(scored: Scored) -> Iterator[TaskRows]:
    """Yields each task's labelled rows, both unweighted and weighted."""
    assert scored.weights is not None
    for index in range(len(scored.tasks)):
        known = scored.known(index)
        rows = scored.task(index)
        yield TaskRows(scored.rows[known], rows, replace(rows, weights=scored.weights[known], shared={}))


def figures(rows: int, values: dict[str, float | None], warn_of_weights: bool) -> Figures:
    """Returns one task's entry in `metrics.json`."""
    if warn_of_weights:
        log.warning("Some of these rows have a missing or negative data.weight, so weighted metrics are left out.")
    return {"rows": rows} | {key: None if value is None else float(value) for key, value in values.items()}
